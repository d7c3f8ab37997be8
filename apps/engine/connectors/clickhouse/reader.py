"""Streams a table or a query out of ClickHouse."""

from collections.abc import Generator, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import BATCH_ROWS
from apps.engine.connectors.clickhouse.types import as_read, quote, read_shape
from apps.engine.connectors.sql.nested import Nested, to_json
from apps.engine.connectors.sql.pushdown import Syntax
from apps.engine.connectors.sql.select_reader import SelectReader
from apps.engine.values.arrays import join, positions
from apps.engine.values.rules import Problem
from apps.engine.values.typed import from_arrow

if TYPE_CHECKING:
    from apps.engine.connectors.clickhouse.database import ClickHouse

# Stands before the hex of a String that is not text, so that its row can be rejected after it is filtered.
NOT_TEXT = "\uffffbytes "
STRAY_BYTES = Problem("stray_bytes", "The value is not UTF-8 text. Read it with hex() in a `query`.")


def _render_moment(moment: datetime) -> str:
    # Two days early, since a date is compared as midnight in a zone of the server's choosing.
    day = min(max(moment, datetime(1900, 1, 3)), datetime(2299, 1, 1)) - timedelta(days=2)
    return f"toDateTime64('{day.date()}', 0, 'UTC')"


def _render(value: str, shape: Nested | Column, depth: int = 0) -> str:
    """Return SQL for a value in the form that `_format_scalars` takes. A map becomes a list of pairs."""
    if isinstance(shape, Nested):
        if shape.form in ("struct", "tuple"):
            fields = (
                _render(f"tupleElement({value}, {place})", part, depth)
                for place, part in enumerate(shape.parts, 1)
            )
            return f"tuple({', '.join(fields)})"
        names = [f"towpath_item_{depth}_{place}" for place in range(len(shape.parts))]
        inner = ", ".join(
            _render(name, part, depth + 1) for name, part in zip(names, shape.parts, strict=True)
        )
        if shape.form == "list":
            return f"arrayMap({names[0]} -> {inner}, {value})"
        return f"arrayMap(({', '.join(names)}) -> tuple({inner}), mapKeys({value}), mapValues({value}))"
    match shape.kind:
        case Kind.FLOAT:
            return f"toFloat{shape.bits}({value})"
        case Kind.BOOLEAN:
            return f"toString(toUInt8({value}))"  # the profile may format true and false its own way
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return f"toString({value}, 'UTC')"
        case Kind.DECIMAL if shape.scale:
            return value
        case Kind.TEXT if shape.native_type.startswith("FixedString"):
            return value  # toString would drop NUL characters at its end
        case _:
            return f"toString({value})"


def _find_shape(column: Column) -> Nested | Column:
    return (column.kind is Kind.JSON and read_shape(column.native_type)) or column


class ClickReader(SelectReader):
    database: "ClickHouse"
    syntax = Syntax(_render_moment, matches="match({value}, '{pattern}')")
    final = False

    def _fetch(self, columns: Sequence[Column], ending: str) -> Generator[pa.RecordBatch, None, None]:
        names, shapes = [column.name for column in columns], [*map(_find_shape, columns)]
        chosen = (_render(self.refer(name), shape) for name, shape in zip(names, shapes, strict=True))
        listed = ", ".join(f"{value} AS towpath_{place}" for place, value in enumerate(chosen))
        sql = f"SELECT {listed} FROM {self.relation} AS source WHERE {ending}"
        for block in self.database.session.stream(sql, self.parameters, final=self.final):
            for start in range(0, len(block), BATCH_ROWS):
                yield pa.record_batch([*map(_to_text, block.slice(start, BATCH_ROWS).columns, shapes)], names)

    def refer(self, name: str) -> str:
        return f"source.{quote(name)}"

    def render_text(self, name: str) -> str:
        return f"toString({self.refer(name)})"

    def choose(self, column: Column) -> Column:
        return as_read(column)

    def find_invalid(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return dict.fromkeys(positions(pc.match_substring(values, NOT_TEXT).fill_null(False)), STRAY_BYTES)

    def database_now(self) -> datetime:
        [(micros,)] = self.database.session.query("SELECT toUnixTimestamp64Micro(now64(6))")
        return datetime.fromtimestamp(int(micros) / 1e6, UTC)


def _to_text(values: pa.Array, shape: Nested | Column) -> pa.StringArray:
    return (
        to_json(values, shape, _format_scalars)
        if isinstance(shape, Nested)
        else _format_scalars(values, shape)
    )


def _format_scalars(values: pa.Array, column: Column) -> pa.StringArray:
    if column.kind is Kind.FLOAT or pa.types.is_decimal(values.type):
        return from_arrow(values)
    try:
        texts = values.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([None if raw is None else _decode(raw) for raw in values.to_pylist()], pa.string())
    if column.kind is Kind.BOOLEAN:
        return from_arrow(texts.cast(pa.bool_()))
    if column.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and column.scale:
        texts = pc.utf8_rtrim(pc.utf8_rtrim(texts, "0"), ".")
    return join(texts, "+00") if column.kind is Kind.TIMESTAMPTZ else texts


def _decode(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return NOT_TEXT + raw.hex()
