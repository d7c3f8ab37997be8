"""Progress reports and cancellation, shared by a running step and the thread that watches it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Protocol, TypeVar

from pydantic import AwareDatetime, Field

from apps.engine.errors import Stopped
from apps.engine.limits import Code, Count, Label, Line

if TYPE_CHECKING:
    from apps.engine.connection_pool import ConnectionPool
    from apps.engine.job import Table, Uploads
    from apps.engine.programs.catalog import Programs
    from apps.engine.secret_store import SecretStore

POLL_SECONDS = 0.1


class Closable(Protocol):
    def close(self) -> object: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)


class Activity(StrEnum):
    EXTRACTING = "extracting"
    LOADING = "loading"
    SQL = "sql"
    FILE = "file"
    SCRIPT = "script"


@dataclass
class Counts:
    """In a finished copy, received = loaded + skipped + failed, and loaded = inserted + updated."""

    received: Count = 0
    loaded: Count = 0
    inserted: Count = 0
    updated: Count = 0
    skipped: Count = 0
    failed: Count = 0
    deleted: Count = 0
    files: Count = 0
    bytes: Count = 0

    def describe(self) -> str:
        names = ("received", "inserted", "updated", "skipped", "failed", "deleted")
        return ", ".join(f"{getattr(self, name):,} {name}" for name in names)


@dataclass(frozen=True)
class Message:
    level: Annotated[int, Field(ge=0, le=logging.CRITICAL)]
    text: Line
    at: AwareDatetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass(frozen=True)
class FileEvent:
    operation: Annotated[
        Code, Field(max_length=15)
    ]  # read, written, copied, moved, renamed, deleted or skipped
    connection: Annotated[Label, Field(max_length=100)]
    path: Line  # relative to the connection's folder
    bytes: Count = 0
    rows: Count | None = None
    destination: Line = ""
    at: AwareDatetime = field(default_factory=lambda: datetime.now(UTC))


def drain(queue: deque[T]) -> list[T]:
    """Remove and return what a queue holds, while another thread may go on adding to it."""
    return [queue.popleft() for _ in range(len(queue))]


class Monitor:
    """A step reports its progress here. Another thread reads it, and may stop the step."""

    def __init__(self) -> None:
        self.counts = Counts()
        # While one step loads several tables: the counts of each so far. `counts` is then the current one's.
        self.table_counts: list[Counts] = []
        self.activity: Activity | None = None
        self.tables_read: list[Table] = []
        self.messages: deque[Message] = deque()
        self.file_events: deque[FileEvent] = deque()
        self.warnings: list[str] = []
        self.schema_changes: list[dict[str, str]] = []
        self.stopped = threading.Event()
        self.has_time_limit = False
        self.pool: ConnectionPool | None = None  # set if the worker's next step may use the same connections
        self.secret_store: SecretStore | None = None  # without one, OAuth 2 is refused
        self.uploads: Uploads | None = None  # the tenant's, where the portal can be asked for them
        self.programs: Programs | None = None  # what the tenant is offered; without them, no tap runs
        # In monotonic time. Until then a stopped step is not abandoned, since it may be renewing a token.
        self.grace_until = 0.0
        self._cancellers: list[Callable[[], object]] = []
        self._guard = threading.Lock()

    @property
    def progress(self) -> Counts:
        """A copy of the whole step's counts so far."""
        parts = list(self.table_counts) or [self.counts]
        return Counts(*(sum(getattr(part, one.name) for part in parts) for one in fields(Counts)))

    def log(self, text: str, level: int = logging.INFO) -> None:
        self.messages.append(Message(level, text))

    def warn(self, text: str) -> None:
        """Log a warning that also makes a successful step end as Warning."""
        self.warnings.append(text)
        self.log(text, logging.WARNING)

    def check(self) -> None:
        """Raise if the step must stop. A cancel between statements is lost, so steps call this often."""
        if self.stopped.is_set():
            raise Stopped

    @contextmanager
    def cancelling(self, cancel: Callable[[], object]) -> Iterator[None]:
        """Inside the block, stopping calls `cancel` from another thread, perhaps more than once."""
        with self._guard:
            self._cancellers.append(cancel)
        try:
            self.check()
            yield
        finally:
            with self._guard:
                self._cancellers.remove(cancel)

    def connect(self, connect: Callable[[], C]) -> C:
        """Connect in a thread that Stop can abandon, since no driver can be interrupted while it connects."""
        opened: Future[C] = Future()

        def call() -> None:
            try:
                opened.set_result(connect())
            except BaseException as error:
                opened.set_exception(error)

        threading.Thread(target=call, name="towpath-connect", daemon=True).start()
        try:
            while not wait([opened], POLL_SECONDS).done:
                self.check()
        except BaseException:
            opened.add_done_callback(lambda late: late.exception() or late.result().close())
            raise
        return opened.result()

    @contextmanager
    def stopping_after(self, seconds: float) -> Iterator[None]:
        """Stop the block after a time limit. This is for work that no heartbeat watches."""
        ended = threading.Event()

        def watch() -> None:
            pause = seconds
            while not ended.wait(pause):
                self.stop()
                pause = POLL_SECONDS

        threading.Thread(target=watch, name="towpath-limit", daemon=True).start()
        self.has_time_limit = True
        try:
            yield
        finally:
            self.has_time_limit = False
            ended.set()

    def stop(self) -> None:
        self.stopped.set()
        with self._guard:
            for cancel in self._cancellers:
                try:
                    cancel()
                except Exception:
                    # The caller repeats this until the step has ended; the other calls must still be tried.
                    logging.getLogger(__name__).debug("A cancel failed", exc_info=True)
