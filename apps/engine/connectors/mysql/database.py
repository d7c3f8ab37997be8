"""A session with a MySQL or MariaDB database."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.connectors.mysql import alter_column, alter_table, catalog, literals, scripts, types
from apps.engine.connectors.mysql.connect import STRICT
from apps.engine.connectors.mysql.dialect import MYSQL, keep_order
from apps.engine.connectors.mysql.errors import translate
from apps.engine.connectors.mysql.ledger import MySQLLedger, drop_unused
from apps.engine.connectors.mysql.precheck import IndexPrecheck
from apps.engine.connectors.mysql.reader import RowReader
from apps.engine.connectors.mysql.session import FAILURES, Session
from apps.engine.connectors.mysql.temp_tables import MySQLTempTable
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.sql.statements import Statement
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import (
    ALL_ROWS,
    Alteration,
    Condition,
    TableInfo,
    TableName,
    quote,
    quote_all,
    render_columns,
)
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import CommitInDoubt, StepError
from apps.engine.monitor import Monitor
from apps.engine.values.casts import Fit
from apps.engine.values.rules import Problem

STATEMENT_BYTES = 1024 * 1024
TOO_LARGE = "The row is larger than the server's max_allowed_packet."


class MySQL(Database):
    system = "mysql"
    dialect = MYSQL

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.temporary_schema = endpoint.database
        self.session = Session(endpoint, monitor)
        # For what must stay out of the transaction. It connects only when it is needed.
        self.side_session = Session(endpoint, monitor)
        self.tag = ""
        self.changed_schemas: set[str] = set()
        self.mariadb = False

    def cancel(self) -> None:
        self.session.cancel()

    def close(self) -> None:
        self.session.close()
        self.side_session.close()
        if self.changed_schemas and self.tag:
            drop_unused(self.endpoint, self.tag, self.changed_schemas)

    def describe(self) -> str:
        [(version, database, user)] = self.query("SELECT version(), database(), current_user()")
        product = "MariaDB" if self.session.is_mariadb else "MySQL"
        return f"{product} {version.partition('-')[0]}, database {database}, as {user}"

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        return self.session.query(sql, **parameters)

    def peek(self, sql: str, **parameters: Any) -> list[Any]:
        return self.side_session.query(sql, **parameters)

    def execute(self, sql: str, **parameters: Any) -> int:
        return self.session.change(self.session.from_standard(sql, parameters).encode())

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        return scripts.run(self.session, statement, parameters)[0]

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return scripts.run(self.session, statement, parameters)[1]

    def commits(self, statement: Statement) -> bool:
        return statement.controls_transaction or scripts.commits(statement)

    @property
    def in_transaction(self) -> bool:
        return self.session.in_transaction

    def begin(self, *, short_wait: bool = False) -> None:
        self.mariadb, self.session.atomic = self.session.is_mariadb, True
        self.query("SET SESSION sql_mode = :mode", mode=STRICT)
        if short_wait:
            self.query("SET SESSION innodb_lock_wait_timeout = 1, lock_wait_timeout = 1")
        # It takes no gap locks in the ledger, and sees a table that was made after it began.
        self.query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.query("START TRANSACTION")

    def commit(self) -> None:
        with self.session.calling() as connection:
            # From here on, only settling can tell whether a new table is wanted.
            self.changed_schemas.clear()
            try:
                connection.commit()
            except FAILURES as error:
                raise CommitInDoubt(translate(error, self.endpoint).message) from None

    def begin_test_run(self, claim: object) -> None:
        raise StepError(
            "cannot_rehearse", f"A write to MySQL cannot be tested. {self.endpoint.kind.reasons['rehearsal']}"
        )

    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        alter_column.retype(self, table, old, new)

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        alter_column.drop_not_null(self, table, column)

    def open_ledger(self) -> MySQLLedger:
        return MySQLLedger(self)

    def open_temp_table(self, name: TableName, target: TableName, key: Sequence[Column]) -> TempTable:
        return MySQLTempTable(self, name, target, key)

    def tag_session(self, tag: str) -> None:
        self.tag = tag
        self.query("SELECT GET_LOCK(:tag, 0)", tag=tag)

    def end_session(self, tag: str) -> None:
        if holder := self.query("SELECT IS_USED_LOCK(:tag)", tag=tag)[0][0]:
            # It may have ended just now. If it lives on, the fence waits for it.
            with suppress(StepError):
                self.query(f"KILL CONNECTION {int(holder)}")

    def begin_reading(self) -> None:
        """Take the snapshot that readers share, unless a transaction is open."""
        if not self.in_transaction:
            # In strict mode, a zero date would turn into NULL or an error on its way through a query.
            self.query("SET SESSION sql_mode = ''")
            self.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            self.query("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        self.begin_reading()
        if source.query is None:
            table = self.find_source_table(source)
            relation = self.session.from_standard(table.name.sql, {})
            return RowReader(self, relation, table.columns, table.key)
        text = self.session.from_tenant(self.parse_query(source.query).text, parameters)
        cursor = self.session.send(f"SELECT * FROM ({text}) AS source LIMIT 0".encode())
        return RowReader(self, f"({text})", [*map(types.read_field, cursor._result.fields)])

    def parse_query(self, query: str) -> Statement:
        statement = super().parse_query(query)
        return replace(statement, text=statement.text + keep_order(statement.words))

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        table = self.find_source_table(source)
        relation = self.session.from_standard(table.name.sql, {})
        names = self.session.from_standard(quote_all(column.name for column in table.columns), {})
        return RowReader(self, f"(SELECT {names} FROM {relation} LIMIT {rows})", table.columns)

    def locate(self, table: str) -> TableName:
        return catalog.locate(self.session, table)

    def inspect(self, name: TableName) -> TableInfo | None:
        return catalog.inspect(self.session, name, is_target=bool(self.tag))

    def list_tables(self) -> list[TableName]:
        return [TableName(*row) for row in self.query(catalog.LIST_TABLES)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        return list(catalog.list_unique(self.session, name).values())

    def open_precheck(self, table: TableName, columns: Sequence[Column]) -> IndexPrecheck:
        return IndexPrecheck(self, table, columns)

    def list_referenced(self, name: TableName) -> list[TableName]:
        found = self.query(catalog.LIST_REFERENCED, schema=name.schema, name=name.name)
        return [TableName(*row) for row in found]

    def identify_server(self) -> str:
        own = "concat(@@hostname, ':', @@port)" if self.session.is_mariadb else "@@server_uuid"
        return str(self.query(f"SELECT {own}")[0][0])

    def check_writable(self, name: TableName) -> None:
        catalog.check_engine(self.session, name)

    @property
    def table_options(self) -> str:
        # The default collations take a for A, and ignore spaces at the end.
        collation = "utf8mb4_nopad_bin" if self.session.is_mariadb else "utf8mb4_0900_bin"
        return f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE {collation}"

    def render_type(self, column: Column) -> str:
        return types.render_type(column, mariadb=self.session.is_mariadb)

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        parts = render_columns(
            columns, types.render_types(columns, key, mariadb=self.session.is_mariadb), key
        )
        try:
            self._define(name, f"CREATE TABLE {name.sql} ({parts}) {self.table_options}")
        except StepError as error:
            if key or error.code != "needs_primary_key":
                raise
            parts += f", {types.ROW_ID_KEY} INVISIBLE"
            self._define(name, f"CREATE TABLE {name.sql} ({parts}) {self.table_options}")

    def add_column(self, name: TableName, column: Column) -> None:
        rendered = self.render_type(column)
        if rendered.startswith(("varchar", "longtext")):
            rendered += catalog.choose_charset(self.session, name)
        sql = f"ALTER TABLE {name.sql} ADD COLUMN {quote(column.name)} {rendered}"
        if self.session.atomic:
            self._define(name, sql)
        else:
            self.execute(sql)

    def read_type(self, name: str, native_type: str) -> Column:
        return types.read_type(name, native_type)

    def choose_types(self, columns: Sequence[Column], key: Sequence[str]) -> list[Column]:
        rendered = types.render_types(columns, key, mariadb=self.session.is_mariadb)
        return [types.read_type(name, native) for name, native in rendered.items()]

    def alter_table(self, table: TableInfo, alteration: Alteration) -> None:
        # A column that a failed load has added is dropped again. The other changes lose nothing, and stay.
        self.changed_schemas.add(table.name.schema)
        alter_table.alter_table(self, table, alteration)

    def create_schema(self, schema: str) -> None:
        # Even with IF NOT EXISTS, the statement needs a right that most users lack.
        if not self.query("SELECT 1 FROM information_schema.schemata WHERE schema_name = :name", name=schema):
            self.side_session.query(f"CREATE DATABASE IF NOT EXISTS {quote(schema)} CHARACTER SET utf8mb4")

    def copy_column(self, name: TableName, old: str, new: str, rows: Condition) -> None:
        self.side_session.query(
            f"UPDATE {name.sql} SET {quote(new)} = {quote(old)} WHERE {rows.sql}", **rows.values
        )

    def check_name(self, name: str) -> None:
        if len(name) > types.MAX_NAME or name != name.rstrip() or max(name, default="") > "\uffff":
            raise StepError(
                "bad_column_name",
                f"MySQL cannot name a column `{name}`. It allows {types.MAX_NAME} characters, "
                "no emoji, and no space at the end.",
            )

    def _define(self, name: TableName, sql: str) -> None:
        self.changed_schemas.add(name.schema)
        # While it waits for the table, everyone else waits behind it.
        self.side_session.query("SET SESSION lock_wait_timeout = 10")
        self.side_session.query(f"{sql} COMMENT :tag", tag=self.tag)

    def empty(self, table: TableInfo, scope: Condition = ALL_ROWS) -> int:
        """Delete rows. InnoDB checks row by row, and so refuses a parent whose child is about to go too."""
        try:
            return super().empty(table, scope)
        except RowRefused as refusal:
            referrers = self.query(catalog.LIST_REFERRERS, schema=table.name.schema, name=table.name.name)
            others = {TableName(schema, name) for schema, name, _ in referrers} - {table.name}
            if refusal.code != "foreign_key_violation" or not table.refers_to_itself:
                raise
            if any(self.query(f"SELECT 1 FROM {other.sql} LIMIT 1 FOR UPDATE") for other in others):
                raise
            if scope is not ALL_ROWS and catalog.is_referred_to(self.session, table.name, scope):
                raise
        self.query("SET SESSION foreign_key_checks = 0")
        deleted = super().empty(table, scope)
        self.query("SET SESSION foreign_key_checks = 1")
        return deleted

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        names = quote_all(column.name for column in columns)
        head = self.session.from_standard(f"INSERT INTO {table.sql} ({names}) VALUES (", {}).encode()
        room = self.session.max_packet - len(head) - 8
        added = 0
        for batch in batches:
            rendered = map(literals.render_literals, batch.columns, columns)
            rows: list[bytes] = []
            size = 0
            for row in pc.binary_join_element_wise(*rendered, ",").cast(pa.binary()).to_pylist():
                if len(row) > room:
                    raise RowRefused("row_too_large", f"{TOO_LARGE} Raise that setting.", reason=TOO_LARGE)
                if rows and size + len(row) > min(room, STATEMENT_BYTES):
                    added += self.session.change(head + b"),(".join(rows) + b")")
                    rows, size = [], 0
                rows.append(row)
                size += len(row) + 3
            if rows:
                added += self.session.change(head + b"),(".join(rows) + b")")
        return added

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        return RowReader(self, f"({self.session.from_standard(sql, parameters)})", columns).scan()

    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        # Bytes tell a from A, and values tell apart floats that print alike.
        same = (
            f"{one} <=> {other} AND CAST({one} AS BINARY) <=> CAST({other} AS BINARY)"
            for one, other in zip(old, new, strict=True)
        )
        return f"NOT ({' AND '.join(same)})"

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return literals.find_altered(values, column, mariadb=self.mariadb)

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        return literals.fit_flags if column.native_type == types.FLAG_TYPE else None
