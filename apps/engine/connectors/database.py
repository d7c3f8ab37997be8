"""The base classes of SQL connectors, one for each capability. `Database` has them all.

SqlSource      read tables and queries
Transactional  write in transactions, and record each commit in the ledger
ScriptRunner   run sql steps
SchemaEditor   create and alter tables
Database       load rows into tables
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import Statement, split
from apps.engine.connectors.tables import (
    ALL_ROWS,
    Alteration,
    Condition,
    TableInfo,
    TableName,
    quote,
    render_columns,
)
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError, Stopped
from apps.engine.job import Table
from apps.engine.monitor import Monitor
from apps.engine.ssh import tunnel
from apps.engine.values.casts import Fit, Problem

if TYPE_CHECKING:
    from apps.engine.connectors.sql.precheck import Precheck
    from apps.engine.connectors.sql.temp_tables import TempTable
    from apps.engine.ledger import Ledger
    from apps.engine.undo.recorder import Recorder

END_SESSION_SECONDS = 5
LIST_TABLES = """
    SELECT table_schema, table_name FROM information_schema.tables
    WHERE lower(table_schema) NOT IN ('information_schema', 'pg_catalog')
"""


class RowRefused(StepError):
    """The database refused a statement because of a value or a row in it."""

    # Which of the rows sent is the likely cause, counted from 0. A wrong guess costs only time.
    place: int | None = None

    def __init__(self, code: str, message: str, *, reason: str, column: str = "") -> None:
        super().__init__(code, message)
        self.reason = reason
        self.column = column


class SqlSource(Connector):
    """A database whose tables and queries can be read."""

    source_key = "table"
    system: str  # a short name, such as "postgresql", that starts the keys of its table locks
    dialect = SqlDialect()
    capability = "be queried"  # completes the error "Connection X cannot ..."
    _server = ""

    @classmethod
    def require(cls, connector: Connector) -> Self:
        """Return the connector if it has this class's capability, or else raise StepError."""
        if isinstance(connector, cls):
            return connector
        problem = f"cannot {cls.capability}. Name another connection here"
        if "table" not in connector.endpoint.kind.sources:
            problem = "has no tables. Name a database connection here"
        raise StepError("not_a_database", f"Connection {connector.endpoint.name} {problem}.")

    @abstractmethod
    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        """Open a table or a query. Readers that are open together share one snapshot."""

    @abstractmethod
    def query(self, sql: str, **parameters: Any) -> list[Any]:
        """Run one statement with :named parameters, and return its rows."""

    @abstractmethod
    def locate(self, table: str) -> TableName:
        """Resolve a table name as a user wrote it. For a missing table, return where it would be created."""

    @abstractmethod
    def inspect(self, name: TableName) -> TableInfo | None:
        """Return a table's columns and keys, or None if there is no such table."""

    def identify(self, table: str) -> Table:
        """Return the key that identifies a table in locks and lineage, whichever connection leads to it."""
        return self.identify_located(self.locate(table))

    def identify_located(self, name: TableName) -> Table:
        """Identify a table by its exact name. Only the first call asks the server anything."""
        self._server = self._server or self.name_server()
        key = self.endpoint.qualify(f"{self.system}:{self._server}/{name.sql.lower()}")
        label = f"{self.endpoint.name}: {name}"
        return Table(key, label, key, label)

    def name_server(self) -> str:
        """Return the server's identity with its bastion, since customers' servers may be clones of one."""
        return self.identify_server() + self.endpoint.via

    def identify_server(self) -> str:
        """Return the server's identity. A server has many addresses, so its own id is better than this."""
        return (
            f"{self.endpoint.host}:{self.endpoint.port or self.endpoint.kind.port}/{self.endpoint.database}"
        )

    def has_table(self, name: TableName) -> bool:
        return self.inspect(name) is not None

    def has_rows(self, name: TableName, condition: Condition = ALL_ROWS) -> bool:
        return bool(self.query(f"SELECT 1 FROM {name.sql} WHERE {condition.sql} LIMIT 1", **condition.values))

    def list_tables(self) -> list[TableName]:
        """Return the tables and views."""
        return [TableName(*row) for row in self.query(LIST_TABLES)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        """Return the sets of columns that an index keeps unique in all rows."""
        return []

    def list_referenced(self, name: TableName) -> list[TableName]:
        """Return the tables that this table's foreign keys refer to."""
        return []

    @contextmanager
    def releasing_locks(self) -> Iterator[None]:
        """In an open snapshot, give up the locks of the block's reads as it ends, where the system can."""
        yield

    def list_sources(self) -> list[str]:
        own = ("towpath_ledger", "towpath_undo")
        return [table.text for table in self.list_tables() if not table.name.startswith(own)]

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        query = f"SELECT * FROM {self.find_source_table(source).name.sql} LIMIT {rows}"
        return self.read(SourceSpec(connection=source.connection, query=query), {})

    def find_source_table(self, source: SourceSpec) -> TableInfo:
        if source.table is None:
            raise StepError(
                "bad_source",
                f"Connection {self.endpoint.name} is a database. Read a `table` or a `query`, not a `path`.",
            )
        if table := self.inspect(self.locate(source.table)):
            return table
        raise StepError(
            "missing_table",
            f"There is no table {source.table} in connection {self.endpoint.name}. Check its name.",
        )

    def split_statements(self, sql: str) -> list[Statement]:
        return split(sql, self.dialect)

    def parse_query(self, query: str) -> Statement:
        statements = self.split_statements(query)
        if len(statements) != 1 or statements[0].verb not in ("SELECT", "VALUES", "TABLE"):
            raise StepError("bad_query", "`query` must be one SELECT statement. Put other SQL in a sql step.")
        return statements[0]


class Transactional(SqlSource):
    """A database that is written in transactions, each of which also records its claim in the ledger."""

    one_writer = False  # True where writing any table locks them all
    tag = ""  # set by `tag_session`

    def __exit__(self, *exception: object) -> None:
        is_stranded = self.tag and tunnel.is_lost(self.endpoint)
        super().__exit__(*exception)
        if is_stranded:
            # The bastion may keep the session, and so its locks, for hours. The next attempt would wait.
            monitor = Monitor()
            with (
                suppress(StepError, Stopped),
                monitor.stopping_after(END_SESSION_SECONDS),
                type(self)(self.endpoint, monitor) as other,
            ):
                other.end_session(self.tag)

    @abstractmethod
    def execute(self, sql: str, **parameters: Any) -> int:
        """Run one statement with :named parameters, and return the number of rows that it changed."""

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def begin(self, *, short_wait: bool = False) -> None:
        """Start a write transaction. If `short_wait`, use a short lock timeout."""

    @abstractmethod
    def commit(self) -> None:
        """Commit, and raise CommitInDoubt unless the outcome is certain."""

    def open_ledger(self) -> "Ledger":
        from apps.engine.connectors.sql.ledger import LedgerTable  # it imports this module

        return LedgerTable(self)

    def create_own_table(self, name: TableName, definition: str, refusal: StepError) -> None:
        """Create a table of Towpath's own, outside a transaction. Raise `refusal` if the user may not."""
        try:
            self.execute(definition)
        except StepError as error:
            if self.has_table(name):  # Another step has created it just now.
                return
            if error.code in ("insufficient_privilege", "invalid_schema_name"):
                raise refusal from None
            raise

    def tag_session(self, tag: str) -> None:
        """Let `end_session` find this session, until the end of the transaction if there is one."""

    def end_session(self, tag: str) -> None:
        """Terminate the session that has this tag, where the system can."""

    def check_writable(self, name: TableName) -> None:
        """Raise if writes to this table could not be rolled back."""

    def shield_sequences(self, name: TableName) -> None:
        """In a test run, make a sequence, or those that a table uses, roll back with the transaction."""

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's work, and keep the transaction, if a row is refused."""
        self.execute("SAVEPOINT towpath")
        try:
            yield
        except RowRefused as refusal:
            if not self.in_transaction:
                # A trigger has rolled back the whole transaction, so the step cannot continue.
                raise StepError(refusal.code, refusal.message) from None
            self.roll_back_savepoint()
            raise
        self.execute("RELEASE SAVEPOINT towpath")

    def roll_back_savepoint(self) -> None:
        self.execute("ROLLBACK TO SAVEPOINT towpath")
        self.execute("RELEASE SAVEPOINT towpath")


class ScriptRunner(Transactional):
    """A database that runs sql steps."""

    capability = "run sql steps"

    @abstractmethod
    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        """Run a tenant's statement, discard its rows, and return the number of rows that it changed."""

    @abstractmethod
    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Run a tenant's query or CALL to its end, and return its first row as outputs."""

    def commits(self, statement: Statement) -> bool:
        """Return whether a tenant's statement would end the transaction that it is in."""
        return statement.controls_transaction

    def prepare_script(self) -> None:
        """Prepare the session for a tenant's SQL. This is called before the claim is entered."""


class SchemaEditor(Transactional):
    """A database in which tables can be created and altered."""

    capability = "alter tables"

    @abstractmethod
    def render_type(self, column: Column) -> str:
        """Return the type for a new column that holds every value of this column exactly."""

    @abstractmethod
    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        """Change a column's type, or raise if that would change any of its values."""

    def prepare_retyping(self) -> None:
        """Prepare the session for `retype` or `drop_not_null`, before the transaction begins."""

    def drop_not_null(self, table: TableInfo, column: Column) -> None:
        self.execute(f"ALTER TABLE {table.name.sql} ALTER COLUMN {quote(column.name)} DROP NOT NULL")

    def check_name(self, name: str) -> None:
        """Raise if the system would not keep a new column's name as it is."""

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        types = {column.name: self.render_type(column) for column in columns}
        self.execute(f"CREATE TABLE {name.sql} ({render_columns(columns, types, key)})")

    def add_column(self, name: TableName, column: Column) -> None:
        self.execute(f"ALTER TABLE {name.sql} ADD COLUMN {quote(column.name)} {self.render_type(column)}")

    # A replicate step needs the rest.

    def read_type(self, name: str, native_type: str) -> Column:
        """Return the column that a type, as `render_type` or the catalog writes it, stands for."""
        raise NotImplementedError

    def alter_table(self, table: TableInfo, alteration: Alteration) -> None:
        """Make all the changes, keeping the table's rows, indexes, views and grants."""
        raise NotImplementedError

    def choose_types(self, columns: Sequence[Column], key: Sequence[str]) -> list[Column]:
        """Return the columns as `create_table` would make them."""
        return [self.read_type(column.name, self.render_type(column)) for column in columns]

    def has_fixed_values(self, column: Column) -> bool:
        """Return False for a type of this system whose values a user defines, such as an enum."""
        return True

    def create_schema(self, schema: str) -> None:
        """Create a schema if it is missing, where `create_table` would not."""

    def copy_column(self, name: TableName, old: str, new: str, rows: Condition) -> None:
        """Give a column the values of another, such that the table can still be altered afterwards."""
        self.execute(f"UPDATE {name.sql} SET {quote(new)} = {quote(old)} WHERE {rows.sql}", **rows.values)


class Database(ScriptRunner, SchemaEditor):
    """A database that copies can load into. Beyond these methods, a load is the same SQL everywhere."""

    capability = "be written to"
    temporary_schema: str
    # What an INSERT must say so that its own values go into identity columns.
    insert_override = ""
    # What an INSERT or UPDATE must say so that a table's conflict rule cannot silently drop or replace rows.
    on_conflict = ""
    # Set while a load records what is needed to undo it.
    recorder: "Recorder | None" = None

    @abstractmethod
    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        """Bulk-insert rows of canonical text as they arrive, and return the number inserted."""

    @abstractmethod
    def render_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        """Return a condition that holds where two lists of SQL values are not identical."""

    def insert_each(
        self, table: TableName, columns: Sequence[Column], rows: pa.RecordBatch
    ) -> list[int | RowRefused]:
        """Insert rows one by one. Return for each the number of rows added, or why it was refused."""
        outcomes: list[int | RowRefused] = []
        for place in range(len(rows)):
            try:
                with self.savepoint():
                    added = self.insert(table, columns, [rows.slice(place, 1)])
                outcomes.append(added)
            except RowRefused as refusal:
                outcomes.append(refusal)
        return outcomes

    def read_stored(
        self, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
    ) -> Iterator[pa.RecordBatch]:
        """Yield a query's rows as canonical text. Unlike `read`, reject none and end no transaction."""
        raise StepError(
            "cannot_compare",
            f"The tables of connection {self.endpoint.name} cannot be compared with a source, "
            "so `deletes` and Verify do not work on them.",
        )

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
        """Insert a reader's rows unconverted, for columns that need neither a cast nor a check.

        `count` is given the number of rows as they pass, and the sum of their hashes, which cover the columns
        from place `hashed_from` on. Return None to decline. After None or RowRefused, the reader can
        still yield all its batches.
        """
        return None

    def empty(self, table: TableInfo, scope: Condition = ALL_ROWS) -> int:
        where = "" if scope is ALL_ROWS else f" WHERE {scope.sql}"
        return self.change_rows(f"DELETE FROM {table.name.sql}{where}", -1, **scope.values)

    def change_rows(self, sql: str, sign: int, **parameters: Any) -> int:
        """Run a load's INSERT (1) or DELETE (-1) on its target."""
        return self.execute(self.recorder.render_recorded(sql, sign) if self.recorder else sql, **parameters)

    def peek(self, sql: str, **parameters: Any) -> list[Any]:
        """Run a query on a table to which this load may still add a column."""
        return self.query(sql, **parameters)

    def open_temp_table(self, name: TableName, target: TableName, key: Sequence[Column]) -> "TempTable":
        from apps.engine.connectors.sql.temp_tables import TempTable  # it imports this module

        return TempTable(self, name, target, key)

    def expect_tables(self, count: int) -> None:
        """Prepare the transaction for loading this many tables."""

    def open_precheck(self, table: TableName, columns: Sequence[Column]) -> "Precheck":
        from apps.engine.connectors.sql.precheck import Precheck  # it imports this module

        return Precheck(self, table, columns)

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        """Find the values, already cast, that the system would silently change. Any thread may call this."""
        return {}

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        """Return a check like `find_altered`, for types that need a catalog query or reformatted values."""
        return None

    def blocks_reader(self, source: Connector) -> bool:
        """Return whether writing must wait until the source has been read to its end."""
        return False

    def prepare_stage(self, stage: TableName, key: Sequence[str]) -> None:
        """Make a filled temporary table quick to join on a key."""

    def finish_load(self, table: TableInfo, written: Sequence[str]) -> None:
        """Do a load's last work, just before it commits."""
