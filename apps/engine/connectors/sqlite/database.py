"""A session with a SQLite file."""

import json
import sqlite3
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from datetime import time as time_of_day
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.connectors.sql.statements import Statement, bind, find_dates
from apps.engine.connectors.sqlite import alter_column, stored_rows, types
from apps.engine.connectors.sqlite.errors import is_busy, translate
from apps.engine.connectors.sqlite.first_pass import FirstPass
from apps.engine.connectors.sqlite.precheck import IndexPrecheck
from apps.engine.connectors.sqlite.reader import RowReader
from apps.engine.connectors.sqlite.sandbox import open_file
from apps.engine.connectors.sqlite.values import format_value
from apps.engine.connectors.tables import Alteration, TableInfo, TableName, quote, quote_all
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.job import Table
from apps.engine.values.rules import Problem

LOCK_WAIT_SECONDS = 60.0
SHORT_LOCK_WAIT_SECONDS = 0.5
STATEMENT_VALUES = 999  # the lowest limit that a build of SQLite has
LIST_REFERRERS = """
    SELECT DISTINCT m.name, f.on_delete NOT IN ('NO ACTION', 'RESTRICT')
    FROM sqlite_master m, pragma_foreign_key_list(m.name) f
    WHERE m.type = 'table' AND f."table" = :name COLLATE NOCASE
"""


class SQLite(EmbeddedDatabase):
    system = "sqlite"
    dialect = SqlDialect(
        opens_body=lambda words: words[-1] == "BEGIN" and "TRIGGER" in words[1:3],
        reads_iso_dates=True,
        add_day="date({name}, '{sign}1 day')",
        sqlglot="sqlite",
    )
    on_conflict = "OR ABORT"
    _connection: sqlite3.Connection | None = None
    _broken_references = 0
    _wants_foreign_keys = True
    _queries = 0
    _lock_wait_seconds = LOCK_WAIT_SECONDS

    @contextmanager
    def calling(self) -> Iterator[sqlite3.Connection]:
        """Yield the driver's connection. Every use of it happens in this block, where Stop can cancel it."""
        try:
            with self.monitor.cancelling(self.cancel):
                if self._connection is None:
                    self._connection = open_file(
                        None if self._throwaway else self.path,
                        read_only=self._read_only,
                        max_bytes=self.endpoint.access.max_database_bytes,
                    )
                yield self._connection
        except (sqlite3.Error, MemoryError, OverflowError) as error:
            self.monitor.check()
            raise translate(error, self.endpoint) from None

    def cancel(self) -> None:
        if self._connection is not None:
            self._connection.interrupt()

    @cached_property
    def first_passes(self) -> list[FirstPass]:
        return []

    def close(self) -> None:
        for kept in self.first_passes:
            kept.discard()
        if self._connection is not None:
            # Closing alone leaves the locks held for as long as a traceback keeps a cursor alive.
            with suppress(sqlite3.Error):
                self._connection.rollback()
            self._connection.close()

    def describe(self) -> str:
        tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
        return self._describe_file(f"SQLite {sqlite3.sqlite_version}", tables)

    def _run(self, connection: sqlite3.Connection, sql: str, parameters: Mapping[str, Any]) -> sqlite3.Cursor:
        deque(find_dates(sql, self.dialect, parameters), maxlen=0)  # to refuse a number added to a date
        bindings = {name: _adapt(value) for name, value in parameters.items()}
        deadline = time.monotonic() + self._lock_wait_seconds
        while True:
            try:
                return connection.execute(sql, bindings)
            except sqlite3.OperationalError as error:
                if not is_busy(error) or time.monotonic() > deadline or self.monitor.stopped.wait(0.02):
                    raise

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        with self.calling() as connection:
            return self._run(connection, sql, parameters).fetchall()

    def execute(self, sql: str, **parameters: Any) -> int:
        with self.calling() as connection:
            return max(self._run(connection, sql, parameters).rowcount, 0)

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        with self.calling() as connection:
            deque(self._run(connection, statement.text, parameters), maxlen=0)
            if statement.verb not in ("INSERT", "UPDATE", "DELETE", "REPLACE"):
                return 0
            # The driver's own count misses a statement that starts with WITH.
            return int(connection.execute("SELECT changes()").fetchone()[0])

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        with self.calling() as connection:
            cursor = self._run(connection, statement.text, parameters)
            first = cursor.fetchone() or ()
            deque(cursor, maxlen=0)
        return {
            field[0]: value if isinstance(value, int) else format_value(value)
            for field, value in zip(cursor.description or (), first, strict=False)
        }

    def begin_test_run(self, claim: UUID) -> None:
        super().begin_test_run(claim)
        self._broken_references = self.count_broken_references()

    def check_deferred(self) -> None:
        self.check_references(self._broken_references)

    def count_broken_references(self) -> int:
        broken = 0
        for (name,) in self.query(
            "SELECT name FROM sqlite_master WHERE sql LIKE '%REFERENCES%' AND type = 'table'"
        ):
            # A foreign key that names no real key cannot be checked, and may have nothing to do with us.
            with suppress(StepError):
                broken += self.query("SELECT count(*) FROM pragma_foreign_key_check(:name)", name=name)[0][0]
        return broken

    def check_references(self, broken_before: int) -> None:
        if self.count_broken_references() > broken_before:
            reason = "A row would refer to one that is not there, which a foreign key forbids."
            raise RowRefused("foreign_key_violation", reason, reason=reason)

    def prepare_retyping(self) -> None:
        self._wants_foreign_keys = False

    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        alter_column.retype(self, table, old, new)

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        alter_column.drop_not_null(self, table, column)

    def alter_table(self, table: TableInfo, alteration: Alteration) -> None:
        alter_column.alter_table(self, table, alteration)

    def read_type(self, name: str, native_type: str) -> Column:
        return types.read_type(name, native_type)

    @property
    def in_transaction(self) -> bool:
        return bool(self._connection and self._connection.in_transaction)

    def begin(self, *, short_wait: bool = False) -> None:
        self._lock_wait_seconds = SHORT_LOCK_WAIT_SECONDS if short_wait else LOCK_WAIT_SECONDS
        if not self._wants_foreign_keys:
            # Or dropping a table to make it anew would delete the rows that refer to it.
            self.execute("PRAGMA foreign_keys = OFF")
        self.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        with self.calling() as connection:
            try:
                self._run(connection, "COMMIT", {})
            except sqlite3.Error as error:
                # A lock or a deferred constraint leaves the transaction open, so certainly not committed.
                # A full disk has rolled it back.
                if connection.in_transaction or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
                    raise
                raise CommitInDoubt(translate(error, self.endpoint).message) from None

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        self._read_only = True
        if not self.in_transaction:
            self.execute("BEGIN")
        # The first read takes the snapshot, and may have to wait for a writer.
        self.query("SELECT count(*) FROM sqlite_master")
        if source.query is not None:
            return self._read_query(self.parse_query(source.query).text, parameters)
        table = self.find_source_table(source)
        if self.query(
            "SELECT 1 FROM sqlite_master WHERE type = 'view' AND name = :name", name=table.name.name
        ):
            return self._read_query(f"SELECT * FROM main.{table.name.sql}", {})
        columns = {quote(column.name): column for column in self._list_columns(table.name)}
        return RowReader(self, table.name.sql, columns, table.key)

    def _read_query(self, query: str, parameters: Mapping[str, Any]) -> CursorReader:
        # The result is read twice, once to check its types, so it is kept in a table that converts nothing.
        self._queries += 1
        view, result = (
            TableName("temp", f"towpath_query{self._queries}"),
            f"temp.towpath_result{self._queries}",
        )
        self.execute(f"CREATE VIEW {view.sql} AS {bind(query, self.dialect, parameters, lambda _: 'NULL')}")
        columns = {f"c{index}": column for index, column in enumerate(self._list_columns(view))}
        self.execute(f"CREATE TABLE {result} ({', '.join(columns)})")
        with self.calling() as connection:
            self._run(connection, f"INSERT INTO {result} {query}", parameters)
        return RowReader(self, result, columns)

    def locate(self, table: str) -> TableName:
        asked = TableName.parse(table)
        if asked.schema.lower() not in ("", "main"):
            raise StepError(
                "bad_table_name",
                f"Connection {self.endpoint.name} is a SQLite file, which has no schemas. "
                f"Write {asked.name} in the place of {table}.",
            )
        found = self.query(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name = :name COLLATE NOCASE",
            name=asked.name,
        )
        return TableName("", found[0][0] if found else asked.name)

    def list_tables(self) -> list[TableName]:
        if not self.path.exists():
            return []
        sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        return [TableName("", name) for (name,) in self.query(sql)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        sql = 'SELECT name FROM pragma_index_list(:name) WHERE "unique" AND NOT partial'
        keys = (
            [column for (column,) in self.query("SELECT name FROM pragma_index_info(:name)", name=index)]
            for (index,) in self.query(sql, name=name.name)
        )
        return [key for key in keys if None not in key]

    def open_precheck(self, table: TableName, columns: Sequence[Column]) -> IndexPrecheck:
        return IndexPrecheck(self, table, columns)

    def list_referenced(self, name: TableName) -> list[TableName]:
        found = self.query('SELECT "table" FROM pragma_foreign_key_list(:name)', name=name.name)
        return [self.locate(TableName("", table).sql) for (table,) in found]

    def read_sample(self, source: SourceSpec, rows: int) -> CursorReader:
        return self.read(source, {})  # A column's type depends on all of its values.

    def identify(self, table: str) -> Table:
        return self._identify_in_file(table, f"sqlite:{self.path}/{TableName.parse(table).name.lower()}")

    def _describe_columns(self, name: TableName) -> list[Any]:
        return self.query(
            'SELECT name, type, "notnull", dflt_value, pk, hidden '
            "FROM pragma_table_xinfo(:name) WHERE hidden <> 1",
            name=name.name,
        )

    def _list_columns(self, name: TableName) -> list[Column]:
        return [
            types.read_type(column, declared, nullable=not required)
            for column, declared, required, *_ in self._describe_columns(name)
        ]

    def inspect(self, name: TableName) -> TableInfo | None:
        if not (described := self._describe_columns(name)):
            return None
        key = [column for _, column in sorted((place, column) for column, *_, place, _ in described if place)]
        # SQLite enforces no declared size, so a load does not either.
        columns = [
            replace(column, length=None, precision=None, scale=None) for column in self._list_columns(name)
        ]
        # A lone INTEGER key numbers itself, even when it is given NULL.
        numbered = {c.name for c in columns if [c.name] == key and c.native_type.upper() == "INTEGER"}
        referrers = self.query(LIST_REFERRERS, name=name.name)
        return TableInfo(
            name,
            [replace(column, nullable=False) if column.name in numbered else column for column in columns],
            key,
            defaulted=frozenset(numbered | {column for column, *_, default, _, _ in described if default}),
            computed=frozenset(column for column, *_, hidden in described if hidden),
            refers_to_itself=any(table == name.name for table, _ in referrers),
            cascades_to=[table for table, cascades in referrers if cascades and table != name.name],
        )

    def render_type(self, column: Column) -> str:
        return types.render_type(column)

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return types.find_altered(values, column)

    def blocks_reader(self, source: Connector) -> bool:
        return isinstance(source, SQLite) and not self._throwaway and source.path.samefile(self.path)

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        names = quote_all(column.name for column in columns)
        start = f"INSERT {self.on_conflict} INTO {table.sql} ({names}) VALUES "
        width, row = len(columns), f"({', '.join('?' * len(columns))})"
        # Each statement costs about as much as the ten values in it, so many rows share one.
        most = max(STATEMENT_VALUES // width, 1)
        added = 0
        for batch in batches:
            values: list[Any] = [None] * (width * len(batch))
            for place, column in enumerate(columns):
                values[place::width] = types.to_bindings(batch.column(place), column)
            whole = len(batch) // most * most * width
            with self.calling() as connection:
                for size, first, end in ((most, 0, whole), (1, whole, len(values))):
                    if first < end:
                        groups = (values[at : at + size * width] for at in range(first, end, size * width))
                        added += connection.executemany(start + ", ".join([row] * size), groups).rowcount
        return added

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        return stored_rows.read(self, sql, parameters, columns)

    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        return f"({', '.join(f'{value} COLLATE BINARY' for value in old)}) IS NOT ({', '.join(new)})"

    def prepare_stage(self, stage: TableName, key: Sequence[str]) -> None:
        self.execute(f"CREATE INDEX temp.{stage.name}_key ON {quote(stage.name)} ({quote_all(key)})")


def _adapt(value: Any) -> Any:
    if isinstance(value, date | time_of_day | Decimal | UUID):
        return str(value)
    return json.dumps(value) if isinstance(value, dict | list) else value
