"""PostgreSQL as a source and a target."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.postgresql import (
    alter_table,
    binary_copy,
    catalog,
    grants,
    scripts,
    types,
    used_tables,
    value_checks,
    views,
    writer,
)
from apps.engine.connectors.postgresql.constraint_precheck import CatalogPrecheck
from apps.engine.connectors.postgresql.policies import PolicyWatch
from apps.engine.connectors.postgresql.reader import CopyReader
from apps.engine.connectors.postgresql.reused_tables import MANY_TABLES, ReusedTempTable, Spares
from apps.engine.connectors.postgresql.session import Session
from apps.engine.connectors.postgresql.targets import Target, TargetTempTable
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.sql.alter_column import convert_column
from apps.engine.connectors.sql.ledger import tag
from apps.engine.connectors.sql.statements import Statement
from apps.engine.connectors.tables import (
    ALL_ROWS,
    Alteration,
    Condition,
    TableInfo,
    TableName,
    quote,
    quote_all,
)
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.replicate import ParentSource
from apps.engine.endpoints import Endpoint
from apps.engine.errors import SourceMoved, StepError
from apps.engine.monitor import Monitor
from apps.engine.values.casts import Fit

MERGE_MEMORY = "64MB"
READ_ATTEMPTS = 3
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


class PostgreSQL(Session):
    insert_override = "OVERRIDING SYSTEM VALUE"
    temporary_schema = "pg_temp"
    _is_test_run = False
    _spares: Spares | None = None
    notices = 0

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.policy_watch = PolicyWatch(self, self.query, partial(used_tables.check_used, self))
        self._targets: dict[TableName, Target] = {}
        self.unfilled_views: list[views.View] = []

    @cached_property
    def side_session(self) -> "PostgreSQL":
        """A second session, for queries that are needed while this one is busy with a COPY."""
        return PostgreSQL(self.endpoint, self.monitor)

    def close(self) -> None:
        if "side_session" in vars(self):
            self.side_session.close()
        super().close()

    def describe(self) -> str:
        [(version, database, user)] = self.query(
            "SELECT current_setting('server_version'), current_database(), current_user"
        )
        return f"PostgreSQL {version.split()[0]}, database {database}, as {user}"

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        return scripts.run(self, statement, parameters)

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return scripts.fetch_first_row(self, statement, parameters)

    def open_ledger(self) -> grants.PrivateLedger:
        return grants.PrivateLedger(self)

    def begin_test_run(self, claim: UUID) -> None:
        self._is_test_run = True
        self.begin()
        self.tag_session(tag(claim))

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
        name = quote(old.name)
        # The lock comes first, so that no row arrives between the check and the change.
        # With row security off, a policy that would hide rows from the check is an error.
        self.execute(
            # While the lock waits, so does every query behind it. A role's lock timeout is meant for that.
            f"SET LOCAL lock_timeout TO DEFAULT; LOCK TABLE {table.name.sql}; "
            "SET LOCAL TimeZone = 'UTC'; SET LOCAL row_security = off"
        )
        reader = CopyReader(self, f"(SELECT {name} FROM {table.name.sql})", [old])
        deque(convert_column(self, reader, new), maxlen=0)
        self.execute(f"ALTER TABLE {table.name.sql} {alter_table.render_retyping(old, new)}")

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        self.alter_table(table, Alteration(nullable=[column.name]))
        views.refresh_views(self, self.unfilled_views)

    def alter_table(self, table: TableInfo, alteration: Alteration) -> None:
        alter_table.alter_table(self, table, alteration)

    def read_type(self, name: str, native_type: str) -> Column:
        return types.read_type(name, native_type)

    def has_fixed_values(self, column: Column) -> bool:
        is_fixed = "SELECT FROM pg_type WHERE oid = to_regtype(:type) AND typtype NOT IN ('c', 'd', 'e')"
        return column.kind is not Kind.OTHER or bool(self.query(is_fixed, type=column.native_type))

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        if not self.in_transaction:
            # The snapshot is taken before the read waits for its locks, as behind a TRUNCATE and reload.
            for _ in range(READ_ATTEMPTS - 1):
                self.begin_reading()
                with suppress(SourceMoved):
                    return self._open_reader(source, parameters)
                self.execute("ROLLBACK")
            self.begin_reading()
        return self._open_reader(source, parameters)

    def _open_reader(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        if source.query is None:
            table = self.find_source_table(source)
            relation = f"ONLY {table.name.sql}" if isinstance(source, ParentSource) else table.name.sql
            self._check_policies(relation)
            return CopyReader(self, relation, table.columns, table.key)
        text = self.parse_query(source.query).text
        relation = f"({self.quote_parameters(text, scripts.adapt_dates(self, text, parameters))})"
        with self.calling() as connection:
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
        self._check_policies(relation)
        return CopyReader(self, relation, columns)

    def _check_policies(self, relation: str) -> None:
        probe = f"SELECT FROM {relation} AS source LIMIT 0"
        self.execute(probe)
        self.policy_watch.check_plan(partial(self._needs_row_security, probe))

    def _needs_row_security(self, probe: str) -> bool:
        is_refused = False
        try:
            self.execute(f"SAVEPOINT towpath; SET LOCAL row_security = off; {probe}")
        except StepError as error:
            if error.code != "insufficient_privilege":
                raise
            is_refused = True
        self.roll_back_savepoint()
        return is_refused

    @contextmanager
    def releasing_locks(self) -> Iterator[None]:
        self.execute("SAVEPOINT towpath_read")
        yield
        self.execute("ROLLBACK TO SAVEPOINT towpath_read; RELEASE SAVEPOINT towpath_read")

    def locate(self, table: str) -> TableName:
        return catalog.locate(self, table)

    def inspect(self, name: TableName) -> TableInfo | None:
        return catalog.inspect(self, name)

    def has_table(self, name: TableName) -> bool:
        return bool(self.query(catalog.FIND_OID, schema=name.schema, name=name.name))

    def list_tables(self) -> list[TableName]:
        return [TableName(*row) for row in self.query(catalog.LIST_TABLES)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        return [columns for (columns,) in self.query(catalog.LIST_UNIQUE, name=name.sql)]

    def list_referenced(self, name: TableName) -> list[TableName]:
        return [TableName(*row) for row in self.query(catalog.LIST_REFERENCED, name=name.sql)]

    def identify_server(self) -> str:
        with self.calling() as connection:
            connection.server_id = connection.server_id or self._read_server_id()
            return connection.server_id

    def _read_server_id(self) -> str:
        [(database, may_ask)] = self.query(
            "SELECT current_database(), has_function_privilege('pg_control_system()', 'EXECUTE')"
        )
        identifier = "system_identifier FROM pg_control_system()"
        address = "concat(inet_server_addr(), ':', current_setting('port'))"
        [(server,)] = self.query(f"SELECT {identifier if may_ask else address}")
        return f"{server}/{database}"

    def render_type(self, column: Column) -> str:
        if column.system == self.system:
            if types.strip_sizes(column.native_type) in types.KINDS:
                return column.native_type
            # A type that only the source's database defines, such as an enum, arrives as text.
            [(known,)] = self.query("SELECT to_regtype(:type) IS NOT NULL", type=column.native_type)
            if known:
                return column.native_type
        return types.render_type(column)

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        for column in columns:
            catalog.check_length(column.name)
        if not self.query(catalog.FIND_SCHEMA, schema=name.schema):
            # Another step may be creating it too. This one then waits for it, and is refused. The session's
            # cache still has the schema as missing until it takes a new lock, which a second try does.
            for _ in range(2):
                with suppress(RowRefused), self.savepoint():
                    self.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(name.schema)}")
                    break
        super().create_table(name, columns, key)
        grants.report_open(self, name)

    def _find_target(self, name: TableName) -> Target:
        if name not in self._targets:
            self._targets[name] = Target(self, name)
        return self._targets[name]

    def expect_tables(self, count: int) -> None:
        self._spares = {} if count > MANY_TABLES else None

    def open_temp_table(self, name: TableName, target: TableName, key: Sequence[Column]) -> TargetTempTable:
        if self._spares is not None:
            return ReusedTempTable(self._find_target(target), name, key, self._spares)
        return TargetTempTable(self._find_target(target), name, key)

    def empty(self, table: TableInfo, scope: Condition = ALL_ROWS) -> int:
        deleted = super().empty(table, scope)
        self._find_target(table.name).check_emptied(scope)
        return deleted

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        return self._find_target(table).insert(columns, batches)

    def insert_each(
        self, table: TableName, columns: Sequence[Column], rows: pa.RecordBatch
    ) -> list[int | RowRefused]:
        target = self._find_target(table)
        # Only COPY names the column of a value that the server cannot read.
        if target.may_hide or target.may_route or any(column.kind is Kind.OTHER for column in columns):
            return super().insert_each(table, columns, rows)
        return writer.insert_each(self, table, columns, rows)

    def relay(
        self,
        reader: Reader,
        names: Sequence[str],
        table: TableName,
        columns: Sequence[Column],
        count: Callable[[int, int], None],
        *,
        hashed_from: int | None,
    ) -> int | None:
        target = self._find_target(table)
        if (
            isinstance(reader, CopyReader)
            and not target.may_hide
            and binary_copy.can_relay(reader, names, self, columns)
        ):
            add = partial(binary_copy.relay, reader, names, self, table, columns, count, hashed_from)
            return target.count_added(add, lambda: self.monitor.counts.received)
        return None

    def open_precheck(self, table: TableName, columns: Sequence[Column]) -> CatalogPrecheck:
        return CatalogPrecheck(self._find_target(table), columns)

    def roll_back_savepoint(self) -> None:
        self.execute("ROLLBACK TO SAVEPOINT towpath; RELEASE SAVEPOINT towpath")

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        # A load keeps the role's time zone, on which the table's defaults and triggers may depend.
        if needs_utc := any(column.kind in (Kind.TIMESTAMPTZ, Kind.OTHER) for column in columns):
            self.execute("SET LOCAL TimeZone = 'UTC'")
        yield from CopyReader(self, f"({self.quote_parameters(sql, parameters)})", columns).scan()
        if needs_utc:
            self.execute("SET LOCAL TimeZone TO DEFAULT")

    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        # Comparing stored bytes works for types with no equality, such as json, and tells 1.0 from 1.00.
        return f"NOT record_image_eq(ROW({', '.join(old)}), ROW({', '.join(new)}))"

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        return value_checks.plan_fit(self, source, column)

    def prepare_stage(self, stage: TableName, key: Sequence[str]) -> None:
        self.execute(f"ANALYZE {stage.sql} ({quote_all(key)})")
        self.raise_work_memory()

    def raise_work_memory(self) -> None:
        """Let this transaction join or group large tables. With the default of 4 MB, that spills to disk."""
        self.query(
            "SELECT set_config('work_mem', :memory, true) "
            "WHERE pg_size_bytes(current_setting('work_mem')) < pg_size_bytes(:memory)",
            memory=MERGE_MEMORY,
        )

    def finish_load(self, table: TableInfo, written: Sequence[str]) -> None:
        self._find_target(table.name).check_replaced()
        if self.recorder:
            grants.protect_undo_rows(self, self.recorder.rows, table.name)
        views.refresh_views(self, self.unfilled_views)
        self._advance_sequences(table, written)

    def _advance_sequences(self, table: TableInfo, written: Sequence[str]) -> None:
        """Move sequences past the ids that were loaded, or the application's next insert would collide."""
        names = [name for name in written if name in table.defaulted and not self._is_test_run]
        for name, sequence in self.query(LIST_SEQUENCES, names=names, table=table.name.sql) if names else ():
            self.query(
                f"SELECT setval(:sequence::regclass, top::bigint) FROM {sequence}, "
                f"(SELECT max({quote(name)}) AS top FROM {table.name.sql}) loaded WHERE top >= last_value",
                sequence=sequence,
            )
