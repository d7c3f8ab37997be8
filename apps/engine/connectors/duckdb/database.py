"""A session with a DuckDB file."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.duckdb import alter_table, catalog, sandbox, types
from apps.engine.connectors.duckdb.constraints import CheckPrecheck, list_probes
from apps.engine.connectors.duckdb.errors import translate
from apps.engine.connectors.duckdb.reader import DuckReader, OwnTextReader
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.sql.alter_column import check_conversion, convert_column
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.connectors.sql.statements import Statement, bind
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import Alteration, TableInfo, TableName, quote, quote_all
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.job import Table
from apps.engine.values.casts import Cast, Fit
from apps.engine.values.rules import Problem

T = TypeVar("T")

FETCH_ROWS = 2048  # DuckDB's own unit of work
# Less than a row group. A larger insert leaves a short group, and closing the file would rewrite them all.
INSERT_ROWS = 100_000
LOCK_WAIT_SECONDS = 10.0
SHORT_LOCK_WAIT_SECONDS = 0.5
CHANGES = frozenset(["INSERT", "UPDATE", "DELETE", "MERGE_INTO"])
# The other kinds of statement set options, or name files, databases or extensions.
ALLOWED = CHANGES | {"SELECT", "CREATE", "DROP", "ALTER", "TRANSACTION", "ANALYZE", "VACUUM"}


class _LentRows:
    """Rows that can be taken back. DuckDB holds on to whatever was registered until the transaction ends."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.rows.__arrow_c_stream__(requested_schema)

    def close(self) -> None:
        self.rows = None


class DuckDB(EmbeddedDatabase):
    system = "duckdb"
    dialect = replace(POSTGRESQL, sqlglot="duckdb")
    _connection: duckdb.DuckDBPyConnection | None = None
    _file: sandbox.OpenFile
    _in_transaction = False
    _aborted = False

    @cached_property
    def held(self) -> ExitStack:
        """What the session must give up when it closes."""
        return ExitStack()

    def _wait_for(self, attempt: Callable[[], T], seconds: float) -> T:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(sandbox.Busy):
                return attempt()
            self.monitor.stopped.wait(0.05)
            self.monitor.check()
            if time.monotonic() > deadline:
                raise StepError(
                    "database_locked",
                    f"Another program or step has the file of connection {self.endpoint.name} open. DuckDB "
                    "allows one writer or several readers, never both. Close it there, or try again later.",
                    transient=True,
                )

    def _open(self) -> duckdb.DuckDBPyConnection:
        path = None if self._throwaway else self.path
        self._file = self._wait_for(
            lambda: sandbox.acquire(path, read_only=self._read_only), LOCK_WAIT_SECONDS
        )
        self.held.callback(sandbox.release, self._file)
        return self._file.root.cursor()

    @contextmanager
    def calling(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield the driver's connection. Every use of it happens in this block, where Stop can cancel it."""
        try:
            with self.monitor.cancelling(self.cancel):
                if self._connection is None:
                    self._connection = self._open()
                yield self._connection
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            self._aborted = self._in_transaction
            self.monitor.check()
            raise translate(error, self.endpoint) from None

    def cancel(self) -> None:
        if self._connection is not None:
            with suppress(duckdb.Error):
                self._connection.interrupt()

    def close(self) -> None:
        with suppress(duckdb.Error), self.held:
            if self._connection is not None:
                with suppress(duckdb.Error):
                    self._connection.rollback()
                self._connection.close()

    def describe(self) -> str:
        return self._describe_file(f"DuckDB {duckdb.__version__}", catalog.LIST_TABLES)

    def _bind(self, sql: str, parameters: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        places: dict[str, str] = {}
        sql = bind(
            sql, self.dialect, parameters, lambda name: "$" + places.setdefault(name, f"p{len(places)}")
        )
        return sql, {place: _adapt(parameters[name]) for name, place in places.items()}

    def run(
        self, connection: duckdb.DuckDBPyConnection, sql: str, parameters: Mapping[str, Any]
    ) -> duckdb.DuckDBPyConnection:
        return connection.execute(*self._bind(sql, parameters))

    def stream(
        self, connection: duckdb.DuckDBPyConnection, sql: str, parameters: Mapping[str, Any]
    ) -> Iterable[pa.RecordBatch]:
        sql, bound = self._bind(sql, parameters)
        reader: Iterable[pa.RecordBatch] = connection.sql(sql, params=bound or None).to_arrow_reader(
            FETCH_ROWS
        )
        return reader

    def open_temp_table(self, name: TableName, target: TableName, key: Sequence[Column]) -> TempTable:
        table = TempTable(self, name, target, key)
        table.number_type = types.UNSIZED_DECIMAL  # NUMERIC has only 15 digits before its point here
        return table

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        with self.calling() as connection:
            return self.run(connection, sql, parameters).fetchall()

    def execute(self, sql: str, **parameters: Any) -> int:
        if sql.startswith('CREATE TABLE "temp".'):
            sql = sql.replace("CREATE", "CREATE TEMPORARY", 1)
        rows = self.query(sql, **parameters)
        return int(rows[0][0]) if rows else 0

    def _check(self, statement: Statement, parameters: Mapping[str, Any]) -> str:
        """Return the kind of a tenant's statement, as DuckDB parses it. Raise if it is not allowed."""
        with self.calling() as connection:
            parsed = connection.extract_statements(self._bind(statement.text, parameters)[0])
        if not ALLOWED.issuperset(kinds := [one.type.name for one in parsed]):
            raise StepError(
                "not_allowed",
                f"{statement.verb} is not allowed on DuckDB, where SQL may only read and change the tables "
                "of its own file. To read or write another file, use a copy step.",
            )
        return str(kinds[-1])

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        kind = self._check(statement, parameters)
        if kind == "SELECT":
            with self.calling() as connection:
                deque(self.stream(connection, statement.text, parameters), maxlen=0)
            return 0
        counted = kind in CHANGES and "RETURNING" not in statement.words
        with self.calling() as connection:
            result = self.run(connection, statement.text, parameters)
            if kind == "TRANSACTION":
                self._in_transaction = statement.verb in ("BEGIN", "START")
            if counted:
                return int(result.fetchall()[0][0])
            returned = sum(map(len, iter(lambda: result.fetchmany(FETCH_ROWS), [])))
        return returned if kind in CHANGES else 0

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return self._read_query(statement, parameters).read_first_row()

    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        name = quote(old.name)
        deque(convert_column(self, OwnTextReader(self, table.name.sql, {}, [old]), new), maxlen=0)
        value = alter_table.render_castable(old)
        pairs = f"(SELECT {name} AS a, TRY_CAST({value} AS {new.native_type}) AS b FROM {table.name.sql})"
        columns = [types.read_type("a", old.native_type), types.read_type("b", new.native_type)]
        check_conversion(self, OwnTextReader(self, pairs, {}, columns), old, new)
        self.execute(
            f"ALTER TABLE {table.name.sql} ALTER COLUMN {name} TYPE {new.native_type} "
            f"USING CAST({value} AS {new.native_type})"
        )

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        self.alter_table(table, Alteration(nullable=[column.name]))

    def alter_table(self, table: TableInfo, alteration: Alteration) -> None:
        alter_table.alter_table(self, table, alteration)

    def read_type(self, name: str, native_type: str) -> Column:
        return types.read_type(name, native_type)

    def has_fixed_values(self, column: Column) -> bool:
        return "ENUM(" not in column.native_type

    def create_schema(self, schema: str) -> None:
        if schema and self.query("SELECT 1 WHERE lower(current_database()) = lower(:schema)", schema=schema):
            message = f"DuckDB cannot use the schema {schema}, which is named like its file. Choose another."
            raise StepError("bad_schema", message)
        if schema:
            self.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(schema)}")

    @property
    def in_transaction(self) -> bool:
        return self._in_transaction

    def begin(self, *, short_wait: bool = False) -> None:
        def lock_writer() -> None:
            if not self._file.writer.acquire(blocking=False):
                raise sandbox.Busy

        with self.calling() as connection:
            # DuckDB would let two sessions of one process write, and fail one of them at its commit.
            self._wait_for(lock_writer, SHORT_LOCK_WAIT_SECONDS if short_wait else LOCK_WAIT_SECONDS)
            self.held.callback(self._file.writer.release)
            connection.begin()
        self._in_transaction = True

    def commit(self) -> None:
        if self._aborted:
            # COMMIT would roll back, and report success.
            raise StepError("sql_error", "A statement failed, so DuckDB rolled the whole step back.")
        with self.calling() as connection:
            try:
                connection.commit()
            except duckdb.Error as error:
                raise CommitInDoubt(translate(error, self.endpoint).message) from None
        self._in_transaction = False

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Do nothing. DuckDB has no savepoints, so RowRefused is raised only before anything is written."""
        yield

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        self._read_only = True
        if not self._in_transaction:
            self.execute("BEGIN TRANSACTION READ ONLY")
            self._in_transaction = True
        if source.query is not None:
            return self._read_query(self.parse_query(source.query), parameters)
        table = self.find_source_table(source)
        return DuckReader(self, table.name.sql, {}, table.columns, table.key)

    def _read_query(self, statement: Statement, parameters: Mapping[str, Any]) -> DuckReader:
        self._check(statement, parameters)
        with self.calling() as connection:
            described = self.run(connection, f"DESCRIBE {statement.text}", parameters).fetchall()
        if len({name.lower() for name, *_ in described}) < len(described):
            raise StepError("repeated_column", "Two columns of the query have one name. Rename one.")
        columns = [types.read_type(name, native) for name, native, *_ in described]
        return DuckReader(self, f"({statement.text})", parameters, columns)

    def locate(self, table: str) -> TableName:
        asked = TableName.parse(table)
        found = self.query(catalog.FIND_TABLE, **catalog.bind_name(asked))
        return catalog.shorten(*found[0]) if found else catalog.shorten(asked.schema, asked.name)

    def list_tables(self) -> list[TableName]:
        self._read_only = True
        return (
            [catalog.shorten(*row) for row in self.query(catalog.LIST_TABLES)] if self.path.exists() else []
        )

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        found = catalog.list_constraints(self, name)
        return [columns for kind, columns, _ in found if kind in ("PRIMARY KEY", "UNIQUE")]

    def list_referenced(self, name: TableName) -> list[TableName]:
        found = self.query(f"SELECT referenced_table {catalog.CONSTRAINTS}", **catalog.bind_name(name))
        return [TableName(name.schema, table) for (table,) in found if table]

    def identify(self, table: str) -> Table:
        asked = TableName.parse(table)
        identity = f"duckdb:{self.path}/{catalog.shorten(asked.schema, asked.name)}".lower()
        return self._identify_in_file(table, identity)

    def inspect(self, name: TableName) -> TableInfo | None:
        return catalog.inspect(self, name)

    def render_type(self, column: Column) -> str:
        return types.render_type(column)

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        try:
            return types.find_altered(values, column)
        except duckdb.Error as error:
            raise translate(error, self.endpoint) from None

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        if (shape := types.read_shape(column.native_type)) is None:
            return None

        def fit(values: pa.StringArray) -> Cast:
            try:
                return types.fit_nested(values, column, shape)
            except duckdb.Error as error:
                raise translate(error, self.endpoint) from None

        return fit

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        sql = f"INSERT INTO {table.sql} ({quote_all(c.name for c in columns)}) SELECT * FROM towpath_batch"
        places = [f"c{index}" for index in range(len(columns))]
        typed = [pa.table(list(map(types.to_wire, rows.columns, columns)), places) for rows in batches]
        if not typed:
            return 0
        held = catalog.list_constraints(self, table)
        offered, added = pa.concat_tables(typed), 0
        with self._lending(offered) as connection:
            for probe, refusal in list_probes(table, held, columns, "towpath_batch"):
                if connection.execute(probe).fetchall():
                    raise refusal
        for start in range(0, len(offered), INSERT_ROWS):
            with self._lending(offered.slice(start, INSERT_ROWS)) as connection:
                added += int(connection.execute(sql).fetchall()[0][0])
        if table.schema != self.temporary_schema and offered.nbytes > sandbox.TRIM_AFTER_BYTES:
            with self.calling():
                sandbox.trim_cache(self._file)
        return added

    @contextmanager
    def _lending(self, rows: pa.Table) -> Iterator[duckdb.DuckDBPyConnection]:
        with self.calling() as connection, closing(_LentRows(rows)) as lent:
            connection.register("towpath_batch", lent)
            yield connection
            connection.unregister("towpath_batch")

    def open_precheck(self, table: TableName, columns: Sequence[Column]) -> CheckPrecheck:
        return CheckPrecheck(self, table, columns)

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        return DuckReader(self, f"({sql})", parameters, [*map(types.as_read, columns)]).scan()

    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        # As bytes, since a collation, or 1 month against 30 days, would hide a change.
        pairs = zip(old, new, strict=True)
        tests = (f"encode({one}::VARCHAR) IS DISTINCT FROM encode({other}::VARCHAR)" for one, other in pairs)
        return f"({' OR '.join(tests)})"


def _adapt(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | list) else value
