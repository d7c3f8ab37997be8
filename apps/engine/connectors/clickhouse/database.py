"""ClickHouse as a source and a target. Every write goes to a staged table, which the ledger publishes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn
from uuid import UUID

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.clickhouse import staging, types
from apps.engine.connectors.clickhouse.ledger import StageLedger
from apps.engine.connectors.clickhouse.reader import ClickReader
from apps.engine.connectors.clickhouse.session import CLICKHOUSE, Session
from apps.engine.connectors.clickhouse.staging import Stage, quote_table
from apps.engine.connectors.clickhouse.views import find_unmerged, takes_final
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.sql.statements import Statement
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableInfo, TableName
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.ledger import Ledger, refuse_fenced
from apps.engine.monitor import Monitor
from apps.engine.values.rules import Problem

LIST_COLUMNS = """
    SELECT name, type, comment, default_kind FROM system.columns
    WHERE database = :schema AND table = :name AND default_kind != 'EPHEMERAL' ORDER BY position
"""
FIND_TABLE = "SELECT name FROM system.tables WHERE database = :schema AND lowerUTF8(name) = lowerUTF8(:name)"
FILTERED = re.compile(r"Row.level (security )?filter", re.IGNORECASE)


class ClickHouse(Database):
    system = "clickhouse"
    dialect = CLICKHOUSE
    temporary_schema = ""

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        super().__init__(endpoint, monitor)
        self.session = Session(endpoint, monitor)
        self.claim: UUID | None = None
        self.is_direct = False  # for a step that does without rolling back, and so stages nothing
        self.stages: dict[TableName, Stage] = {}

    def describe(self) -> str:
        [(version,)] = self.query("SELECT version()")
        return f"ClickHouse {version}, database {self.endpoint.database}"

    def cancel(self) -> None:
        self.session.cancel()

    def close(self) -> None:
        # A stopped step must still clear up. Whatever is left here goes when the claim is settled.
        self.session.monitor = Monitor()
        with suppress(StepError):
            for stage in self.stages.values():
                self.query(f"DROP TABLE IF EXISTS {quote_table(stage.schema, stage.name)}")
        self.session.close()

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        return self.session.query(sql, **parameters)

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        if source.query is None:
            reader = self._read_table(self.find_source_table(source))
        else:
            reader = self._read_query(self.parse_query(source.query), parameters)
        self._report_filters(reader, source.table or "the query")
        return reader

    def _read_table(self, table: TableInfo) -> ClickReader:
        """Read a table with FINAL, since some engines keep old versions of rows until a merge."""
        relation, final = table.name.sql, self.session.profile.can_set("final", "1")
        # The setting also reaches the tables behind a view, which the keyword does not.
        if not final:
            self._check_view(table.name)
        if not final and takes_final(self.session, table.name):
            names = ", ".join(types.quote(column.name) for column in table.columns)
            relation = f"(SELECT {names} FROM {relation} FINAL)"
        return self._open_reader(relation, {}, table.columns, final=final)

    def _check_view(self, name: TableName) -> None:
        if behind := next(find_unmerged(self.session, name), None):
            raise StepError(
                "unsafe_profile",
                f"The view {name} reads {behind} without FINAL, so it may show old versions of rows, and the "
                f"ClickHouse user of connection {self.endpoint.name} may not change the setting final. Set "
                "final = 1 or readonly = 2 in the user's profile. To copy the view as it is, use a `query`.",
            )

    def _read_query(self, statement: Statement, parameters: Mapping[str, Any]) -> ClickReader:
        relation = f"({statement.text})"
        return self._open_reader(relation, parameters, self._describe(relation, parameters))

    def _describe(self, relation: str, parameters: Mapping[str, Any]) -> list[Column]:
        return [types.read_type(*row[:2]) for row in self.query(f"DESCRIBE {relation}", **parameters)]

    def _open_reader(
        self, relation: str, parameters: Mapping[str, Any], columns: Sequence[Column], *, final: bool = False
    ) -> ClickReader:
        """Open a reader. An aggregate function's state means nothing elsewhere, so its result is read."""
        if states := {one.name for one in columns if one.native_type.startswith("AggregateFunction(")}:
            values = ((one.name in states, types.quote(one.name)) for one in columns)
            listed = (f"finalizeAggregation(held.{n}) AS {n}" if is_state else n for is_state, n in values)
            relation = f"(SELECT {', '.join(listed)} FROM {relation} AS held)"
            pairs = zip(columns, self._describe(relation, parameters), strict=True)
            columns = [result if column.name in states else column for column, result in pairs]
        # A sorting key is not unique, so it is not offered as a key.
        reader = ClickReader(self, relation, parameters, columns)
        reader.final = final
        return reader

    def _report_filters(self, reader: ClickReader, origin: str) -> None:
        """Report row policies and table filters. They say what the user may see, so they stay in force."""
        names = ", ".join(map(types.quote, reader.names))
        if self._is_filtered(f"SELECT {names} FROM {reader.relation}", reader.parameters):
            self.note_filtered(origin, "a row policy, or its profile's additional_table_filters,")

    def _is_filtered(self, select: str, parameters: Mapping[str, Any]) -> bool:
        plan = self.query(f"EXPLAIN actions = 1 {select}", **parameters)
        return self.session.profile.filters_tables or any(FILTERED.search(line) for (line,) in plan)

    def locate(self, table: str) -> TableName:
        self.check_name(table)
        asked = TableName.parse(table)
        schema = asked.schema or self.endpoint.database
        self.check_name(schema)
        found = [name for (name,) in self.query(FIND_TABLE, schema=schema, name=asked.name)]
        return TableName(schema, found[0] if len(found) == 1 else asked.name)

    def check_name(self, name: str) -> None:
        if "\\" in name:
            raise StepError(
                "bad_name", f"The name {name} has a backslash, an escape in ClickHouse. Rename it."
            )

    def identify_server(self) -> str:
        return str(self.query("SELECT toString(serverUUID())")[0][0])

    def list_tables(self) -> list[TableName]:
        sql = "SELECT name FROM system.tables WHERE database = :schema AND NOT startsWith(name, 'towpath_')"
        return [TableName("", name) for (name,) in self.query(sql, schema=self.endpoint.database)]

    def inspect(self, name: TableName) -> TableInfo | None:
        held = self.stages[name].name if name in self.stages else name.name
        if not (described := self.query(LIST_COLUMNS, schema=name.schema, name=held)):
            return None
        for column, *_ in described if self.claim else ():
            self.check_name(column)
        return TableInfo(
            name,
            [types.read_type(column, native, comment) for column, native, comment, _ in described],
            defaulted=frozenset(column for column, *_, filled in described if filled == "DEFAULT"),
            computed=frozenset(column for column, *_, filled in described if filled not in ("", "DEFAULT")),
        )

    def open_ledger(self) -> Ledger:
        return StageLedger(self)

    def _stage(self, name: TableName, definition: str, before: str = "", *, appends: bool = False) -> None:
        assert self.claim
        staging.check_database(self.session, name.schema)
        held = staging.name_stage(self.claim, len(self.stages))
        # Noted first, so that closing drops the table even if its creation is never answered.
        self.stages[name] = stage = Stage(name.schema, name.name, held, before=before, appends=appends)
        self.query(f"CREATE TABLE {quote_table(name.schema, held)} {definition}")
        if not (identity := staging.find_identity(self.session, name.schema, held)):
            raise refuse_fenced()
        self.stages[name] = replace(stage, identity=identity)

    def _find_stage(self, name: TableName) -> str:
        if name not in self.stages:
            before = staging.take_fingerprint(self.session, name.schema, name.name, rows=False)
            self.check_writable(name)
            self._stage(name, f"AS {name.sql}", before, appends=True)
        return quote_table(name.schema, self.stages[name].name)

    def check_writable(self, name: TableName) -> None:
        staging.check_table(self.session, name)

    def stage_token(self) -> None:
        """Stage a dummy table, since a write that publishes no table could not be fenced."""
        assert self.claim
        name = TableName(self.endpoint.database, f"towpath_token_{self.claim.hex}")
        self._stage(name, "(nothing UInt8) ENGINE = Memory")

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        parts = (types.declare(one, nullable=one.nullable and one.name not in key) for one in columns)
        order = ", ".join(map(types.quote, key))
        self._stage(name, f"({', '.join(parts)}) ENGINE = MergeTree ORDER BY ({order or 'tuple()'})")

    def add_column(self, name: TableName, column: Column) -> None:
        declaration = types.declare(column, nullable=True)
        self.query(
            f"ALTER TABLE {name.sql if self.is_direct else self._find_stage(name)} ADD COLUMN {declaration}"
        )
        if stage := self.stages.get(name):
            self.stages[name] = replace(stage, new_columns=(*stage.new_columns, declaration))

    def empty(self, table: TableInfo, scope: Condition = ALL_ROWS) -> int:
        """Copy the rows that stay into the empty stage, which will then replace the table."""
        name = table.name
        stage = self._find_stage(name)
        if not self.stages[name].before:
            return 0
        self.stages[name].check_target(self.session)
        before = staging.take_fingerprint(self.session, name.schema, name.name)
        self.stages[name] = replace(self.stages[name], before=before, appends=False)
        if scope is not ALL_ROWS:
            if self._is_filtered(f"SELECT * FROM {name.sql}", {}):
                raise StepError(
                    "unsafe_target",
                    f"A row policy hides rows of {name} from connection {self.endpoint.name}, so a replace "
                    "with `scope` could not keep them. Load with a user who sees the whole table.",
                )
            staging.copy_other_rows(self.session, name, stage, scope)
        return int(self.query(f"SELECT count() FROM {name.sql} WHERE {scope.sql}", **scope.values)[0][0])

    def render_type(self, column: Column) -> str:
        return types.render_type(column)

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return types.find_altered(values, column)

    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        names = [column.name for column in columns]
        place = f"{self._find_stage(table)} ({', '.join(map(types.quote, names))})"
        # Each insert makes a part on the server, so the batches of one round go together.
        typed = [pa.record_batch(list(map(types.to_wire, rows.columns, columns)), names) for rows in batches]
        if typed:
            self.session.insert(place, pa.Table.from_batches(typed))
        return sum(map(len, typed))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Do nothing. A failed insert may leave rows in the stage, so it fails the step, not a row."""
        yield

    @property
    def in_transaction(self) -> bool:
        return False

    def _refuse(self) -> NoReturn:
        raise StepError(
            "not_supported",
            f"Connection {self.endpoint.name} is ClickHouse, which cannot roll back, so it takes no merge "
            "and no test run. A sql step needs `transaction: false`.",
        )

    def execute(self, sql: str, **parameters: Any) -> int:
        if not self.is_direct:
            self._refuse()
        self.query(sql, **parameters)
        return 0

    def commits(self, statement: Statement) -> bool:
        return not statement.only_reads

    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        """Run a statement and return 0, since the server does not say how many rows it changed."""
        if statement.only_reads:
            self.fetch_first_row(statement, parameters)
        elif self.is_direct:
            self.session.change(statement.text, parameters)
        else:
            self._refuse()
        return 0

    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return self._read_query(statement, parameters).read_first_row()

    def begin(self, *, short_wait: bool = False) -> None:
        self._refuse()

    def begin_test_run(self, claim: UUID) -> None:
        self._refuse()

    def commit(self) -> None:
        self._refuse()

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        reader = ClickReader(self, f"({sql})", parameters, [*map(types.as_read, columns)])
        # Some engines keep old versions of rows until a merge.
        reader.final = self.session.profile.can_set("final", "1")
        return reader.scan()

    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        self._refuse()

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        described = self.query(LIST_COLUMNS, schema=table.name.schema, name=table.name.name)
        declared = next(native for name, native, *_ in described if name == column.name)
        inner = re.fullmatch(r"LowCardinality\((.*)\)", declared)
        nullable = f"LowCardinality(Nullable({inner[1]}))" if inner else f"Nullable({declared})"
        held = quote_table(table.name.schema, table.name.name)
        self.session.query(f"ALTER TABLE {held} MODIFY COLUMN {types.quote(column.name)} {nullable}")

    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        raise StepError(
            "cannot_alter",
            "ClickHouse wraps values that do not fit a new type, and cannot keep writers out while they are "
            "checked. Add a column and fill it, or use a sql step with `transaction: false`.",
        )
