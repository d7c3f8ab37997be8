"""What a connector provides so that steps can write to it. The rest of a load is the same SQL everywhere."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.sql.statements import Statement, split
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.job import Table
from apps.engine.values.casts import Fit, Problem

if TYPE_CHECKING:
    from apps.engine.connectors.sql.temp_tables import Scratch
    from apps.engine.ledger import Ledger
    from apps.engine.undo.recorder import Recorder

_PART = r'\s*("(?:[^"]|"")+"|[^".]*[^".\s])\s*'
_TABLE_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")

LIST_TABLES = """
    SELECT table_schema, table_name FROM information_schema.tables
    WHERE lower(table_schema) NOT IN ('information_schema', 'pg_catalog')
"""


class RowRefused(StepError):
    """The database refused a statement because of a value or a row in it."""

    # Which of the rows offered is likely to blame, counted from 0. A wrong guess costs only time.
    place: int | None = None

    def __init__(self, code: str, message: str, *, reason: str, column: str = "") -> None:
        super().__init__(code, message)
        self.reason = reason
        self.column = column


def quote(name: str) -> str:
    """The one way for a name to enter SQL."""
    return '"' + name.replace('"', '""') + '"'


def quote_all(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


@dataclass(frozen=True)
class TableName:
    schema: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "TableName":
        if "\0" in text or not (found := _TABLE_NAME.fullmatch(text)):
            raise StepError(
                "bad_table_name",
                f"{text} is not a table name. Write table or schema.table, "
                "with double quotes around a part that holds a dot.",
            )
        return cls(*(part[1:-1].replace('""', '"') if part[:1] == '"' else part for part in found.groups("")))

    @property
    def sql(self) -> str:
        return ".".join(quote(part) for part in (self.schema, self.name) if part)

    @property
    def spelling(self) -> str:
        """What `parse` reads back as this name."""
        parts = (part for part in (self.schema, self.name) if part)
        return ".".join(quote(part) if re.search(r'[".]|^\s|\s$', part) else part for part in parts)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class TableInfo:
    name: TableName
    columns: Sequence[Column]
    key: Sequence[str] = ()
    defaulted: frozenset[str] = frozenset()  # columns that fill themselves when they are left out
    computed: frozenset[str] = frozenset()  # columns that cannot be written
    insert_only: frozenset[str] = frozenset()  # columns that cannot be updated
    refers_to_itself: bool = False
    cascades_to: Sequence[str] = ()  # tables whose rows change when rows of this one are deleted


@dataclass(frozen=True)
class Condition:
    """SQL that chooses some of a table's rows, with the values of its :named parameters."""

    sql: str = "1 = 1"
    values: Mapping[str, str] = field(default_factory=dict)

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(f"({self.sql}) AND ({other.sql})", {**self.values, **other.values})

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(f"({self.sql}) OR ({other.sql})", {**self.values, **other.values})

    def __invert__(self) -> "Condition":
        """All other rows, those for which this is NULL too."""
        return Condition(f"CASE WHEN {self.sql} THEN 0 ELSE 1 END = 1", self.values)


ALL_ROWS = Condition()


class Lookout:
    """Points to rows that a table is likely to refuse, so that the others can go in together."""

    def search_batch(self, rows: pa.RecordBatch) -> list[int]:
        return []

    def search_stage(self, stage: TableName, row: str) -> list[int]:
        """Their values in the column that numbers a temporary table's rows."""
        return []


class Database(Connector):
    source_key = "table"
    system: str
    # What an INSERT must say so that its own values go into columns that number themselves.
    insert_override = ""
    # What an INSERT or UPDATE must say so that a table's own rule cannot drop or replace rows unseen.
    on_conflict = ""
    temporary_schema: str
    # True where writing any table locks them all.
    one_writer = False
    # Set while a load keeps what undoing it needs.
    recorder: "Recorder | None" = None

    @abstractmethod
    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        """Readers that are open together share one snapshot."""

    @abstractmethod
    def query(self, sql: str, **parameters: Any) -> list[Any]:
        """Run one statement with :named parameters, and give its rows."""

    @abstractmethod
    def execute(self, sql: str, **parameters: Any) -> int:
        """Run one statement with :named parameters, and give the number of rows that it changed."""

    @abstractmethod
    def run_script_statement(self, statement: Statement, parameters: Mapping[str, Any]) -> int:
        """Like `execute`, for SQL that a tenant wrote. Rows that it returns are thrown away."""

    @abstractmethod
    def fetch_first_row(self, statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Run a tenant's query or CALL to its end, and give its first row as outputs."""

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def begin(self, *, impatient: bool = False) -> None:
        """Start a transaction that will write. If `impatient`, waiting for a lock soon fails."""

    @abstractmethod
    def commit(self) -> None:
        """Raises CommitInDoubt unless the outcome is certain."""

    def open_ledger(self) -> "Ledger":
        from apps.engine.connectors.sql.ledger import LedgerTable  # it is built on this module

        return LedgerTable(self)

    def open_scratch(self, name: TableName, target: TableName, key: Sequence[Column]) -> "Scratch":
        from apps.engine.connectors.sql.temp_tables import Scratch  # it is built on this module

        return Scratch(self, name, target, key)

    def open_lookout(self, table: TableName, columns: Sequence[Column]) -> Lookout:
        return Lookout()

    def commits(self, statement: Statement) -> bool:
        """Whether a tenant's statement would end the transaction that it is in."""
        return statement.controls_transaction

    def peek(self, sql: str, **parameters: Any) -> list[Any]:
        """Like `query`, on a table to which a column may yet be added."""
        return self.query(sql, **parameters)

    def has_rows(self, name: TableName, condition: Condition = ALL_ROWS) -> bool:
        return bool(self.query(f"SELECT 1 FROM {name.sql} WHERE {condition.sql} LIMIT 1", **condition.values))

    def prepare_script(self) -> None:
        """Called before the claim under which a tenant's SQL will run."""

    def check_writable(self, name: TableName) -> None:
        """Raise if what is written to this table could not be rolled back."""

    def add_column(self, name: TableName, column: Column) -> None:
        self.execute(f"ALTER TABLE {name.sql} ADD COLUMN {quote(column.name)} {self.spell_type(column)}")

    def empty(self, table: TableInfo, scope: Condition = ALL_ROWS) -> int:
        where = "" if scope is ALL_ROWS else f" WHERE {scope.sql}"
        return self.change_rows(f"DELETE FROM {table.name.sql}{where}", -1, **scope.values)

    def change_rows(self, sql: str, sign: int, **parameters: Any) -> int:
        """Run a load's INSERT (1) or DELETE (-1) on its target."""
        return self.execute(self.recorder.spell_kept(sql, sign) if self.recorder else sql, **parameters)

    def tag_session(self, tag: str) -> None:
        """Let `end_session` find this session, until the end of the transaction if there is one."""

    def end_session(self, tag: str) -> None:
        """End another session, where the system can."""

    @abstractmethod
    def locate(self, table: str) -> TableName:
        """The table that a user's spelling means, or where it would be created."""

    @abstractmethod
    def identify(self, table: str) -> Table:
        """What must be locked to write a table."""

    @abstractmethod
    def inspect(self, name: TableName) -> TableInfo | None: ...

    def has_table(self, name: TableName) -> bool:
        return self.inspect(name) is not None

    @abstractmethod
    def spell_type(self, column: Column) -> str:
        """The type for a new column that holds every value of this one exactly."""

    @abstractmethod
    def insert(self, table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        """Add rows of canonical text in bulk, as they come, and give the number added."""

    def relay(
        self,
        reader: Reader,
        names: Sequence[str],
        table: TableName,
        columns: Sequence[Column],
        count: Callable[[int], None],
    ) -> int | None:
        """Like `insert`, for a source's columns that need neither a cast nor a check on their way here.

        `count` is told of rows as they pass. After None, which declines, or RowRefused, the reader can still
        give all its batches.
        """
        return None

    @abstractmethod
    def spell_difference(self, old: Sequence[str], new: Sequence[str]) -> str:
        """A condition that holds where two lists of SQL values are not identical."""

    def spell_text(self, column: Column) -> str:
        """SQL for a column's value as text."""
        return f"CAST({quote(column.name)} AS TEXT)"

    def find_altered(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        """The values, already cast to a column, that the system would silently change. Any thread may ask."""
        return {}

    def plan_fit(self, source: Column, column: Column) -> Fit | None:
        """Like `find_altered`, where the system must first be asked about the type, or values respelled."""
        return None

    def blocks_reader(self, source: Connector) -> bool:
        """Whether writing here must wait until that source has been read to its end."""
        return False

    def prepare_stage(self, stage: TableName, key: Sequence[str]) -> None:
        """Make a filled temporary table quick to join on a key."""

    def finish_load(self, table: TableInfo, written: Sequence[str]) -> None:
        """The last work before a copy commits."""

    def shield_sequences(self, name: TableName) -> None:
        """In a rehearsal, make a sequence, or those that a table draws on, roll back with the rest."""

    def check_name(self, name: str) -> None:
        """Raise if the system would not keep a new column's name as it is."""

    def prepare_retyping(self) -> None:
        """Called before the transaction in which `retype` is."""

    @abstractmethod
    def retype(self, table: TableInfo, old: Column, new: Column) -> None:
        """Change a column's type, or raise if that would change any of its values."""

    def create_table(self, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> None:
        parts = [
            f"{quote(column.name)} {self.spell_type(column)}"
            + ("" if column.nullable and column.name not in key else " NOT NULL")
            for column in columns
        ]
        if key:
            parts.append(f"PRIMARY KEY ({quote_all(key)})")
        self.execute(f"CREATE TABLE {name.sql} ({', '.join(parts)})")

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's work, and keep the transaction, if a row is refused."""
        self.execute("SAVEPOINT towpath")
        try:
            yield
        except RowRefused as refusal:
            if not self.in_transaction:
                # A trigger has rolled back the whole step, so there is nothing to go on with.
                raise StepError(refusal.code, refusal.message) from None
            self.roll_back_savepoint()
            raise
        self.execute("RELEASE SAVEPOINT towpath")

    def roll_back_savepoint(self) -> None:
        self.execute("ROLLBACK TO SAVEPOINT towpath")
        self.execute("RELEASE SAVEPOINT towpath")

    def list_tables(self) -> list[TableName]:
        """Views too."""
        return [TableName(*row) for row in self.query(LIST_TABLES)]

    def list_unique_keys(self, name: TableName) -> list[list[str]]:
        """The sets of columns that an index keeps unique in all rows."""
        return []

    def list_referenced(self, name: TableName) -> list[TableName]:
        """The tables to which this one's foreign keys lead."""
        return []

    def list_sources(self) -> list[str]:
        own = ("towpath_ledger", "towpath_undo")
        return [table.spelling for table in self.list_tables() if not table.name.startswith(own)]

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

    def parse_query(self, query: str) -> Statement:
        statements = split(query, self.system)
        if len(statements) != 1 or statements[0].verb not in ("SELECT", "VALUES", "TABLE"):
            raise StepError("bad_query", "`query` must be one SELECT statement. Put other SQL in a sql step.")
        return statements[0]
