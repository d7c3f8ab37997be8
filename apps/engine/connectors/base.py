"""The base class of every connector."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar
from uuid import UUID
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor

if TYPE_CHECKING:
    from apps.engine.ledger import Ledger

BATCH_ROWS = 20_000
BATCH_BYTES = 2 * 1024 * 1024

T = TypeVar("T")


def number_rows(first: int, count: int) -> pa.Int64Array:
    return pc.cumulative_sum(pa.repeat(1, count), start=first - 1)


class Connector(ABC):
    """One session with one system. Its methods raise StepError or Stopped, never a driver's error."""

    # The key under `from` that takes a name from `list_sources`. With None, the wizard does not offer it.
    source_key: Literal["table", "path", "stream"] | None = None

    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        self.endpoint = endpoint
        self.monitor = monitor
        # The tables of which row-level security may have hidden rows from `read`.
        self.filtered_tables: list[str] = []
        self._reads: WeakSet[Generator[Any, None, None]] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            for read in list(self._reads):
                # Whatever interrupted the read is the error to report.
                with suppress(StepError, Stopped):
                    read.close()
        finally:
            self.close()

    def track(self, read: Generator[T, None, None]) -> Generator[T, None, None]:
        """Register a generator that yields from inside the driver, so that it is closed before the session.

        Left part-way, it would keep the driver busy or locked, and `close` would wait for it for ever.
        """
        self._reads.add(read)
        return read

    def note_filtered(self, table: str, cause: str = "a policy") -> None:
        if table not in self.filtered_tables:
            self.filtered_tables.append(table)
            self.monitor.log(
                f"Row-level security filters {table}: connection {self.endpoint.name} reads only "
                f"the rows that {cause} shows it."
            )

    @abstractmethod
    def describe(self) -> str:
        """Check that the system answers, and return a one-line description of it."""

    @abstractmethod
    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> Reader:
        """Open a source, read-only and in one snapshot."""

    def list_sources(self) -> list[str]:
        """Return the tables or files that can be read, each named as in a definition."""
        return []

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        """Open a source for a caller that wants only the first rows. The reader may yield more."""
        return self.read(source, {})

    def open_ledger(self) -> "Ledger":
        """Return the target's ledger. Only a connector that can be written to has one."""
        raise StepError("read_only", f"Connection {self.endpoint.name} can only be read. Write to another.")

    def begin_test_run(self, claim: UUID) -> None:  # noqa: B027
        """Begin a test run's write, which enters no claim, never commits and must leave no trace."""

    def check_deferred(self) -> None:  # noqa: B027
        """Raise the errors that otherwise only a commit would find."""

    def set_read_only(self) -> None:  # noqa: B027
        """Make the session read-only before its first use, where connecting would otherwise create a file."""

    def cancel(self) -> None:  # noqa: B027
        """Cancel the call that is under way. This is called from another thread."""

    def close(self) -> None:  # noqa: B027
        """Roll back whatever is not committed, and disconnect. This never raises."""
