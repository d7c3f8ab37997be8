"""A session with a PostgreSQL database."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from uuid import UUID

import psycopg
import pyarrow as pa
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal

from apps.engine.columns import Column
from apps.engine.connectors.busy import retry_while_busy
from apps.engine.connectors.database import (
    Database,
    Lookout,
    RowRefused,
    TableInfo,
    TableName,
    quote,
    quote_all,
)
from apps.engine.connectors.ledger_table import tag
from apps.engine.connectors.postgresql import catalog, fitting, relaying, retyping, scripts, types, writing
from apps.engine.connectors.postgresql.dialling import Line, dial
from apps.engine.connectors.postgresql.errors import translate
from apps.engine.connectors.postgresql.lookout import RuleLookout
from apps.engine.connectors.postgresql.policies import ReadWatch
from apps.engine.connectors.postgresql.reading import READER, CopyReader
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.statements import Statement, bind
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import CommitInDoubt
from apps.engine.job import Table
from apps.engine.values.casts import Fit

# The server reports CREATE TABLE AS as SELECT.
CHANGING_COMMANDS = ("INSERT", "UPDATE", "DELETE", "MERGE", "SELECT", "COPY")
MERGE_MEMORY = "64MB"
LIST_SEQUENCES = """
    SELECT name, sequence FROM unnest(:names::text[]) name, pg_get_serial_sequence(:table, name) sequence
    JOIN pg_sequence ON seqrelid = sequence::regclass
    WHERE seqincrement > 0 AND has_sequence_privilege(seqrelid, 'UPDATE')
      AND has_sequence_privilege(seqrelid, 'SELECT')
"""
# The relation itself, the sequences that its identity columns own, and those that its defaults name.
LIST_DRAWN_ON = """
    SELECT seqrelid::regclass::text, seqincrement, pg_has_role(relowner, 'USAGE')
    FROM pg_sequence JOIN pg_class ON oid = seqrelid
    WHERE seqrelid = to_regclass(:name) OR seqrelid IN (
        SELECT objid FROM pg_depend WHERE refobjid = to_regclass(:name) AND deptype = 'i'
        UNION SELECT refobjid FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
        WHERE classid = 'pg_attrdef'::regclass AND adrelid = to_regclass(:name)
    ) ORDER BY 1
"""


class PostgreSQL(Database):
    system = "postgresql"
    insert_override = "OVERRIDING SYSTEM VALUE"
    temporary_schema = "pg_temp"
    _connection: Line | None = None
    _rehearsing = False
    notices = 0

    @contextmanager
    def calling(self) -> Iterator[Line]:
        """Every use of the driver happens in here, where Stop can end it."""
        try:
            with self.monitor.cancelling(self.cancel):
                if self._connection is None:
                    self._connection = retry_while_busy(self.monitor, self._connect)
                    self.monitor.check()
                yield self._connection
        except psycopg.Error as error:
            self.monitor.check()
            # The driver's error may quote a row or a password, so it stays out of tracebacks.
            raise translate(error, self.endpoint) from None

    def _connect(self) -> Line:
        try:
            return dial(self.endpoint, self.monitor)
        except psycopg.Error as error:
            raise translate(error, self.endpoint) from None

    def cancel(self) -> None:
        if self._connection is not None:
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=2)

    @cached_property
    def aside(self) -> "PostgreSQL":
        """A second session, for questions that come up while this one is busy with a COPY."""
        return PostgreSQL(self.endpoint, self.monitor)

    def close(self) -> None:
        if "aside" in vars(self):
            self.aside.close()
        if self._connection is not None:
            # Hanging up would roll back too, but only after the caller had been told so.
            with suppress(psycopg.Error):
                self._connection.rollback()
            self._connection.close()

    def describe(self) -> str:
        [(version, database, user)] = self.query(
            "SELECT current_setting('server_version'), current_database(), current_user"
        )
        return f"PostgreSQL {version.split()[0]}, database {database}, as {user}"

    def _bind(self, sql: str, parameters: Mapping[str, Any]) -> tuple[bytes, list[Any]]:
        if not parameters:
            return sql.encode(), []
        values = []

        def spell(name: str) -> str:
            values.append(_adapt(parameters[name]))
            return f"${len(values)}"

        return bind(sql, self.system, parameters, spell).encode(), values

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        with self.calling() as connection:
            return connection.execute(*self._bind(sql, parameters)).fetchall()

    def execute(self, sql: str, **parameters: Any) -> int:
        with self.calling() as connection:
            return max(connection.execute(*self._bind(sql, parameters)).rowcount, 0)

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        sql, values = self._bind(statement.text, parameters)
        only_reads = statement.only_reads
        with self.calling() as connection, scripts.logging_notices(self, connection):
            cursor = connection.cursor()
            if only_reads or ("RETURNING" in statement.words and statement.verb in CHANGING_COMMANDS):
                # Streamed, since the rows may not fit in memory.
                returned = sum(1 for _ in cursor.stream(sql, values, binary=True))
                return 0 if only_reads else returned
            # Asking for binary results makes the server refuse a second statement hidden in this one.
            cursor.execute(sql, values, binary=True)
            return (
                max(cursor.rowcount, 0) if (cursor.statusmessage or "").startswith(CHANGING_COMMANDS) else 0
            )

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        sql, values = self._bind(statement.text, parameters)
        first: dict[str, Any] = {}
        with self.calling() as connection, scripts.logging_notices(self, connection):
            cursor = scripts.open_text_cursor(connection)
            if statement.only_reads:
                for row in cursor.stream(sql, values):
                    first = first or scripts.name_row(cursor, row)
                return first
            # In a pipeline the server refuses a second statement hidden in this one.
            with connection.pipeline():
                cursor.execute(sql, values)
            return scripts.name_row(cursor, cursor.fetchall()[0]) if cursor.description else {}

    def begin_rehearsal(self, claim: UUID) -> None:
        self._rehearsing = True
        self.begin()
        self.tag_session(tag(claim))

    def check_deferred(self) -> None:
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")

    def shield_sequences(self, name: TableName) -> None:
        for sequence, increment, is_ours in self.query(LIST_DRAWN_ON, name=name.sql):
            if is_ours:
                # This changes nothing, but gives the sequence new storage, which a rollback throws away.
                self.execute(f"ALTER SEQUENCE {sequence} INCREMENT BY {increment}")
            else:
                self.monitor.log(f"The sequence {sequence} has another owner, so this test may leave a gap.")

    def check_name(self, name: str) -> None:
        catalog.check_length(name)

    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        retyping.retype(self, table, old, new)

    @property
    def in_transaction(self) -> bool:
        return bool(self._connection and self._connection.info.transaction_status != TransactionStatus.IDLE)

    def begin(self, *, impatient: bool = False) -> None:
        if impatient:
            self.execute("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '500ms'")
        else:
            self.execute("BEGIN")

    def commit(self) -> None:
        # Deferred constraints speak now, so that their verdict is not mistaken for a lost answer.
        self.check_deferred()
        with self.calling() as connection:
            try:
                connection.execute("COMMIT")
            except psycopg.Error as error:
                raise CommitInDoubt(translate(error, self.endpoint).message) from None

    def tag_session(self, tag: str) -> None:
        self.query("SELECT set_config('application_name', :tag, :local)", tag=tag, local=self.in_transaction)

    def end_session(self, tag: str) -> None:
        self.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = :tag AND usename = session_user AND datname = current_database()",
            tag=tag,
        )

    def begin_reading(self) -> None:
        # A scan that joins another halfway would change which of two rows with one key comes last.
        self.execute(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; "
            "SET LOCAL TimeZone = 'UTC'; SET LOCAL synchronize_seqscans = off; "
            f"SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL application_name = '{READER}'"
        )

    @cached_property
    def read_watch(self) -> ReadWatch:
        return ReadWatch(self)

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        if not self.in_transaction:
            self.begin_reading()
        if source.query is None:
            table = self.find_source_table(source)
            self.read_watch.check_plan(table.name.sql)
            return CopyReader(self, table.name.sql, table.columns, table.key)
        text = self.parse_query(source.query).text
        with self.calling() as connection:
            # COPY takes no parameters, so the driver quotes them.
            def spell(name: str) -> str:
                return f"({Literal(_adapt(parameters[name])).as_string(connection)})"

            relation = f"({bind(text, self.system, parameters, spell)})"
            cursor = connection.execute(f"SELECT * FROM {relation} AS source LIMIT 0".encode(), binary=True)
            fields = [(field.name, field.type_code) for field in cursor.description or ()]
            modifiers = [cursor.pgresult.fmod(index) for index in range(len(fields)) if cursor.pgresult]
        natives = self.query(
            "SELECT format_type(t, m) FROM unnest(:types::oid[], :modifiers::int[]) field(t, m)",
            types=[oid for _, oid in fields],
            modifiers=modifiers,
        )
        columns = [
            types.read_type(name, native) for (name, _), (native,) in zip(fields, natives, strict=True)
        ]
        self.read_watch.check_plan(relation)
        return CopyReader(self, relation, columns)

    def locate(self, table: str) -> TableName:
        return catalog.locate(self, table)

    def inspect(self, name: TableName) -> TableInfo | None:
        return catalog.inspect(self, name)

    def list_tables(self) -> list[TableName]:
        return [TableName(*row) for row in self.query(catalog.LIST_TABLES)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        return [columns for (columns,) in self.query(catalog.LIST_UNIQUE, name=name.sql)]

    def list_referenced(self, name: TableName) -> list[TableName]:
        return [TableName(*row) for row in self.query(catalog.LIST_REFERENCED, name=name.sql)]

    def identify(self, table: str) -> Table:
        name = self.locate(table)
        [(database, may_ask)] = self.query(
            "SELECT current_database(), has_function_privilege('pg_control_system()', 'EXECUTE')"
        )
        # A server has many addresses but one identifier.
        identifier = "system_identifier FROM pg_control_system()"
        address = "concat(inet_server_addr(), ':', current_setting('port'))"
        [(server,)] = self.query(f"SELECT {identifier if may_ask else address}")
        key = f"postgresql:{server}/{database}/{name.sql.lower()}"
        label = f"{self.endpoint.name}: {name}"
        return Table(key, label, key, label)

    def spell_type(self, column: Column) -> str:
        if column.system == self.system:
            # A type that only the source's database defines, such as an enum, arrives as text.
            [(known,)] = self.query("SELECT to_regtype(:type) IS NOT NULL", type=column.native_type)
            if known:
                return column.native_type
        return types.spell_type(column)

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        for column in columns:
            catalog.check_length(column.name)
        if not self.query(catalog.FIND_SCHEMA, schema=name.schema):
            # Another step may be creating it too. This one then waits for it, and is refused.
            with suppress(RowRefused), self.savepoint():
                self.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(name.schema)}")
        super().create_table(name, columns, key)

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        return writing.copy_in(self, table, columns, batches)

    def relay(
        self,
        reader: Reader,
        names: Sequence[str],
        table: TableName,
        columns: Sequence[Column],
        count: Callable[[int], None],
    ) -> int | None:
        if isinstance(reader, CopyReader) and relaying.can_relay(reader, names, self, columns):
            return relaying.relay(reader, names, self, table, columns, count)
        return None

    def open_lookout(self, table: TableName, columns: Sequence[Column]) -> Lookout:
        return RuleLookout(self, table, columns)

    def roll_back_savepoint(self) -> None:
        self.execute("ROLLBACK TO SAVEPOINT towpath; RELEASE SAVEPOINT towpath")

    def spell_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        # Comparing stored bytes works for types with no equality, such as json, and tells 1.0 from 1.00.
        return f"NOT record_image_eq(ROW({', '.join(old)}), ROW({', '.join(new)}))"

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        return fitting.plan_fit(self, source, column)

    def prepare_stage(self, stage: TableName, key: Sequence[str]) -> None:
        self.execute(f"ANALYZE {stage.sql} ({quote_all(key)})")
        # With the default of 4 MB, joining a large stage to the target spills to disk.
        self.query(
            "SELECT set_config('work_mem', :memory, true) "
            "WHERE pg_size_bytes(current_setting('work_mem')) < pg_size_bytes(:memory)",
            memory=MERGE_MEMORY,
        )

    def finish_load(self, table: TableInfo, written: Sequence[str]) -> None:
        """Move sequences past the ids that were loaded, or the application's next insert would collide."""
        names = [name for name in written if name in table.defaulted and not self._rehearsing]
        for name, sequence in self.query(LIST_SEQUENCES, names=names, table=table.name.sql) if names else ():
            self.query(
                f"SELECT setval(:sequence::regclass, top::bigint) FROM {sequence}, "
                f"(SELECT max({quote(name)}) AS top FROM {table.name.sql}) loaded WHERE top >= last_value",
                sequence=sequence,
            )


def _adapt(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict) else value
