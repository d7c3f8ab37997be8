"""What a replicate step needs from a database's log."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

# A place in one server's log, between two transactions. Only that system's `ChangeLog` can interpret it.
Position = str


@dataclass(frozen=True)
class LogOptions:
    """Which of the source's logs one step reads. Its values fit in JSON."""

    name: str  # of the slot and the publication that Towpath makes for the step
    slot: str = ""  # one that the database's owner made, to use instead
    publication: str = ""  # likewise


@dataclass(frozen=True)
class LoggedTable:
    # A hash that changes whenever the table's rows may have changed without the log naming their keys.
    shape: str
    # The columns whose values the log gives. With none, it says only that the table has changed.
    key: Sequence[str] = ()
    # If the log does not even say that: why not, to follow "since". Every run then compares the table.
    obstacle: str = ""
    # For such a table, text that is cheap to get and changes soon after any write, or "" if there is none.
    hint: str = ""


@dataclass(frozen=True)
class Stretch:
    """A part of the log that has been read."""

    end: Position  # the snapshot holds every transaction before it
    transactions: int = 0  # that changed any of the tables
    first_commit_at: datetime | None = None  # of those, by the source's clock
    bytes: int = 0  # of log, from the oldest start to the end
    is_silent: bool = False  # True only if it is certain that no transaction changed the database


@dataclass(frozen=True)
class Requirement:
    """A setting or a grant that reading the log needs, and that the source lacks."""

    problem: str  # a sentence
    sql: str = ""  # for the database's owner to run
    advice: str = ""  # what SQL cannot do, such as restarting the server


def refuse(connection: str, requirements: Sequence[Requirement]) -> StepError:
    parts = (
        part for one in requirements for part in (one.problem, one.sql and f"Run: {one.sql}", one.advice)
    )
    message = f"Towpath cannot follow the log of connection {connection}. {' '.join(filter(None, parts))}"
    return StepError("log_not_ready", message)


@dataclass(frozen=True)
class Retention:
    """The log that a source keeps for one step."""

    slot: str
    bytes: int
    is_lost: bool = False  # the server has removed some of it


class ChangeLog(ABC):
    """One step's view of a source's log. A run calls the first six methods, in their order."""

    @abstractmethod
    def prepare(self, tables: Sequence[TableName], joining: Sequence[TableName] = ()) -> Position:
        """Have the source log these tables, or raise StepError with what it lacks. It is cheap to repeat.

        It returns a position for the `joining` ones, which gives each change that a later snapshot lacks.
        Call this outside a transaction, on the target too: it may wait for all that are open on the server.
        """

    @abstractmethod
    def open_snapshot(self, tables: Sequence[TableName]) -> dict[TableName, LoggedTable]:
        """Begin the source's read transaction, and describe those of the tables that exist in it."""

    @abstractmethod
    def explain_lost(self, position: Position) -> str:
        """Return why the log cannot be read from a position, to follow "since", or "" if it can."""

    @abstractmethod
    def read(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> Stretch:
        """Add what has changed in each table since its position. More keys than that do no harm.

        It covers every transaction that the snapshot holds, or the target would get half of one.
        If the log turns out to be lost, call `changes.lose`.
        """

    @abstractmethod
    def check_snapshot(self, tables: Sequence[TableName]) -> None:
        """Raise SourceMoved if reading these tables may have given other rows than the snapshot's."""

    @abstractmethod
    def confirm(self, position: Position) -> None:
        """End the snapshot, and let the source discard its log up to a position that the ledger holds."""

    @abstractmethod
    def list_requirements(self, tables: Sequence[TableName] = ()) -> list[Requirement]:
        """Return what the source lacks for `prepare` to succeed and log these tables. Change nothing."""

    def fingerprint(self, table: TableName) -> str:
        """Return text that is equal in two snapshots only if the table's rows are, or "" if there is none."""
        return ""

    def format_position(self, position: Position) -> str:
        """Return a position as the system's own tools show it."""
        return position

    def measure(self) -> Retention | None:
        """Return how much log the source keeps for the step, or None if it keeps none for its sake."""
        return None

    def unpublish_keyless(self) -> None:  # noqa: B027
        """Stop logging the tables that have lost their key, where that would make updates of them fail."""

    def release(self) -> None:  # noqa: B027
        """Make the source keep no log for the step, and drop what Towpath has made there."""
