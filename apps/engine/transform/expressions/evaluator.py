"""Evaluates expressions over batches. A row for which one fails is rejected."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind, find_name
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.transform.expressions.compiler import COLUMN_SIZE, Compiler
from apps.engine.transform.expressions.exact import DOUBLE, INTEGERS, MAX_DIGITS, TEXT, ZONED, Value, convert
from apps.engine.transform.expressions.parser import Node, list_uses, open_duckdb
from apps.engine.values.arrays import keep, positions
from apps.engine.values.casts import Problem, cast
from apps.engine.values.numbers import are_finite, measure_decimals
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.rules import POSTGRESQL
from apps.engine.values.typed import to_arrow

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

BATCH_SECONDS = 60
MAX_SCALE = 24
TYPES = {
    Kind.INTEGER: "BIGINT",
    Kind.FLOAT: DOUBLE,
    Kind.BOOLEAN: "BOOLEAN",
    Kind.DATE: "DATE",
    Kind.TIME: "TIME",
    Kind.TIMESTAMP: "TIMESTAMP",
    Kind.TIMESTAMPTZ: ZONED,
}
KINDS = {name: kind for kind, name in TYPES.items()} | dict.fromkeys(INTEGERS, Kind.INTEGER)
FAILED = Problem(
    "expression_failed",
    "The expression has no exact result for this row: a value does not convert, overflows, is divided by "
    "zero or would be rounded. Use round() where rounding is meant.",
)


class Evaluator:
    def __init__(self, columns: Mapping[str, Column], job: Job) -> None:
        self.columns = columns
        self.job = job
        self.compiled: dict[tuple[str, Node, tuple[Column, ...]], Value] = {}

    @cached_property
    def connection(self) -> "DuckDBPyConnection":
        connection = open_duckdb()
        connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET lock_configuration = true")
        return connection

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.connection, self.job.parameters)

    def close(self) -> None:
        if "connection" in vars(self):
            self.connection.close()

    def describe(self, name: str, node: Node) -> Column:
        """Return an expression's result column. Raise StepError if it does not suit the source's columns."""
        if node.action == "column":
            return self._find(node.detail)
        value = self._prepare(name, node, 0, lambda _: pa.array([], pa.string()), RowErrors())
        return _column_for(name, node, value)

    def evaluate(
        self, name: str, node: Node, rows: int, read: Callable[[str], pa.StringArray], faults: RowErrors
    ) -> pa.StringArray:
        """Return the expression's canonical text for each row. `read` returns a column's text."""
        import duckdb

        if node.action == "column":
            return read(self._find(node.detail).name)
        value = self._prepare(name, node, rows, read, faults)
        # TRY returns NULL for a row that fails, so a prefix distinguishes that from a result of NULL.
        marked = f"TRY(coalesce('=' || {convert(value, TEXT).sql}, ''))"
        try:
            with self._time_limit():
                table = pa.table(self.connection.sql(f"SELECT {marked} FROM batch"))
        except duckdb.Error:
            self.job.monitor.check()
            # DuckDB's own message may quote a value.
            message = (
                f"The expression for `{name}` needs too much time or memory, or cannot be run. Simplify it."
            )
            raise StepError("expression_failed", message) from None
        texts = table.column(0).combine_chunks().cast(pa.string())
        faults.note(name, dict.fromkeys(positions(texts.is_null()), FAILED))
        texts = keep(pc.utf8_slice_codeunits(texts, 1), pc.not_equal(texts, ""))
        result = cast(texts, Column(name), _column_for(name, node, value))
        faults.note(name, result.problems, texts)
        return result.values

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        timer = threading.Timer(BATCH_SECONDS, self.connection.interrupt)
        timer.start()
        try:
            with self.job.monitor.cancelling(self.connection.interrupt):
                yield
        finally:
            timer.cancel()

    def _find(self, name: str) -> Column:
        return self.columns[find_name(name, list(self.columns)) or name]

    def _prepare(
        self, name: str, node: Node, rows: int, read: Callable[[str], pa.StringArray], faults: RowErrors
    ) -> Value:
        """Put the columns that an expression reads in the view `batch`, and compile it for them."""
        import duckdb

        arrays, values = {"row": pa.nulls(rows, pa.bool_())}, {}
        inputs: list[Column] = []
        for column in dict.fromkeys(self._find(used) for used, _ in list_uses(node)):
            texts = read(column.name)
            found = _fit_decimals(column, texts) if column.kind is Kind.DECIMAL else column
            held = _choose_input_type(found)
            result = cast(texts, found, held)
            faults.note(column.name, result.problems, texts)
            alias = f"c{len(inputs)}"
            arrays[alias] = to_arrow(result.values, held)
            type_name = (
                f"DECIMAL({MAX_DIGITS},{held.scale})" if held.precision else TYPES.get(held.kind, TEXT)
            )
            values[column.name] = Value(alias, type_name, COLUMN_SIZE)
            inputs.append(held)
        self.connection.register("batch", pa.table(arrays))
        key = name, node, tuple(inputs)
        if key not in self.compiled:
            try:
                self.compiled[key] = self.compiler.compile(node, lambda used: values[self._find(used).name])
            except (ValueError, duckdb.Error) as error:
                # Compiling reads no row, so this message holds no value.
                cause = str(error).partition("\n")[0].removeprefix("Binder Error: ").rstrip(".")
                message = f"The expression for `{name}` cannot be used. {cause}."
                raise StepError("bad_expression", message) from None
        return self.compiled[key]


def _fit_decimals(column: Column, texts: pa.StringArray) -> Column:
    """Return a type that holds these decimals, so that they need no check if DuckDB's is as wide."""
    scale = measure_decimals(pc.ascii_rtrim(texts, "0"))[1]
    precision = (pc.max(pc.binary_length(texts)).as_py() or 1) + scale
    # Only PostgreSQL's decimals can be NaN or infinite.
    system = "" if are_finite(texts) else POSTGRESQL
    return Column(column.name, Kind.DECIMAL, precision=precision, scale=scale, system=system)


def _choose_input_type(column: Column) -> Column:
    """Return the type in which DuckDB holds a source column's values."""
    if column.kind is Kind.DECIMAL:
        return Column(column.name, column.kind, precision=MAX_DIGITS, scale=min(column.scale or 0, MAX_SCALE))
    if column.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return Column(column.name, column.kind, scale=6)
    return Column(column.name, column.kind if column.kind in TYPES else Kind.TEXT)


def _column_for(name: str, node: Node, value: Value) -> Column:
    if not value.is_decimal:
        return Column(name, KINDS.get(value.type, Kind.TEXT))
    if node.action == "cast":
        return Column(name, Kind.DECIMAL, precision=int(value.type[8:].partition(",")[0]), scale=value.scale)
    return Column(name, Kind.DECIMAL)
