"""The input and the result of one attempt at a step."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal, Protocol, TypeVar
from uuid import UUID, uuid4

from pydantic import AwareDatetime, Field

from apps.engine.endpoints import Access, Endpoint
from apps.engine.limits import Code, Count, Label, Line
from apps.engine.monitor import Counts, Monitor
from apps.engine.programs.catalog import Programs

if TYPE_CHECKING:
    from apps.engine.columns import Reject
    from apps.engine.definition.copy import CopySpec

C = TypeVar("C", bound=AbstractContextManager[Any])
ReportStatus = Literal["success", "warning", "failed", "skipped", "cancelled"]
# Of a claim. done: committed. fenced: did not commit, and now never can. open: partly committed.
Outcome = Literal["done", "fenced", "open"]
Warnings = Annotated[list[Line], Field(max_length=100_000)]


@dataclass(frozen=True)
class Window:
    """A range of cursor values to load, as typed. The start is inside it and the end is not."""

    start: str | None
    end: str | None
    time_zone: str = ""  # of times typed without an offset, for a cursor that has a zone; UTC by default


@dataclass(frozen=True)
class Reload:
    """The rows that an earlier attempt rejected, to load in place of the source."""

    claim: UUID  # of that attempt
    read: Callable[[], Iterable["Reject"]]


@dataclass(frozen=True)
class UndoRetention:
    """Tells a copy to store the rows that undoing it needs."""

    prefix: str  # what the names of the workflow's streams start with
    runs: int  # how many of the workflow's runs stay undoable


@dataclass(frozen=True)
class StoredFile:
    """An upload, which the portal stores."""

    name: str
    key: str  # of this version of it
    size: int
    uploaded_at: datetime


class Uploads(Protocol):
    """A tenant's uploads. A connector finds them at `Monitor.uploads`."""

    def list_uploads(self) -> list[StoredFile]: ...

    def open_upload(self, key: Label) -> BinaryIO:
        """Open a file, which need not be seekable. Raise StepError if it has been replaced or deleted."""


class TargetSession(ExitStack):
    """Keeps a step's target open from `find_tables` until `run` has ended, which saves connecting twice."""

    connector: Any = None

    def close(self) -> None:
        """Disconnect now. The next `Job.share_target` opens the target again."""
        self.connector = None
        super().close()


@dataclass(frozen=True)
class Job:
    """One attempt at one step."""

    endpoints: Mapping[str, Endpoint]  # by connection name
    claim: UUID = field(default_factory=uuid4)
    monitor: Monitor = field(default_factory=Monitor)
    # tenant/workflow/step, then any loop item. With the target table, it names the ledger's stream.
    stream: str = ""
    run_id: int = 0
    # Plain values that SQL may name as :bound parameters.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    keep_rejects: Callable[[Sequence["Reject"]], None] = lambda rejects: None
    # Takes what the step's program says it did, in order, to show under the step however that ends.
    keep_reports: Callable[[Sequence["Report"]], None] = lambda reports: None
    # Called just before the commit, so that the rejected rows are safe before a watermark passes them.
    prepare_commit: Callable[[], None] = lambda: None
    # If several tenants write the step's target: when each last loaded rows into it, except those named.
    find_loaders: Callable[[Collection[str]], Mapping[str, datetime]] = lambda known: {}
    # Claims a dbt project's models in one schema for the tenant. Returns False if another tenant has.
    claim_models: Callable[["Table"], bool] = lambda models: True
    # Returns those of the tables that dbt has built which another tenant writes too.
    find_shared_tables: Callable[[Sequence["Table"]], Sequence["Table"]] = lambda built: ()
    for_date: str = ""  # the run's date, if an incremental copy chooses its rows by it
    window: Window | None = None
    reload: Reload | None = None
    keeping: UndoRetention | None = None
    # What the tenant may reach by a bare URL. A connection carries its own.
    access: Access = field(default_factory=Access)
    programs: Programs = field(default_factory=Programs)
    # The variables with which a program's OpenLineage client reports to the portal.
    reporting: Mapping[str, str] = field(default_factory=dict)
    # Do everything, then roll back. Only for a step whose spec is `transactional`.
    is_test_run: bool = False
    # Compare all rows, whatever the watermark says, and write the differences.
    is_repair: bool = False
    # The copy's constants whose placeholders give each run another value. Verify leaves them out.
    varying_constants: Collection[str] = ()
    # Returns those of any table, where one job loads several.
    list_varying: Callable[["CopySpec"], Collection[str]] = lambda copy: ()
    # The tenant's secret for `mask: hash`.
    mask_key: bytes = field(default=b"", repr=False)
    # Its workflow compares, so most of its loads change nothing. Those must not pile up in the target.
    may_be_idle: bool = False
    # Its workflow polls a log every minute or more often, so a poll that finds nothing need not be recorded.
    is_stream: bool = False
    target_session: TargetSession | None = None
    # Called before a source is made to keep its log for the step, so that the slot is never forgotten.
    # It takes the name of the slot that Towpath would make and, for an owner's slot, the source's identity.
    register_log: Callable[[str, str], None] = lambda name, server: None
    # Returns why Towpath itself gave up the step's position in the log, to follow "since", or "".
    explain_release: Callable[[], str] = lambda: ""

    @property
    def is_idle(self) -> bool:
        """Whether the step has changed and rejected no row, in a workflow where that is usual."""
        counts = self.monitor.counts
        return self.may_be_idle and not (counts.loaded or counts.deleted or counts.failed)

    def share_target(self, connector: C) -> AbstractContextManager[C]:
        """Take a new connector to the target, and return the one to use in a `with` block.

        With a `target_session`, every call returns the first connector, and only the session closes it.
        """
        if (session := self.target_session) is None:
            return connector
        if session.connector is None:
            session.connector = session.enter_context(connector)
        return nullcontext(session.connector)


@dataclass(frozen=True)
class Mark:
    """A stream's watermark before and after a write, for display. The ledger holds the full state."""

    stream: Label  # as in `Job.stream`
    target: Label  # the table or file
    seq: Count
    column: Label
    before: Line | None
    after: Line | None


@dataclass(frozen=True)
class Result:
    """A step's outputs and watermarks, all JSON-serialisable. Its counts and warnings are on its monitor."""

    outputs: dict[str, Any] = field(default_factory=dict)
    marks: Annotated[tuple[Mark, ...], Field(max_length=200_000)] = ()
    is_repeat: bool = False  # a copy wrote the same rows as it did last time


@dataclass(frozen=True)
class Settlement:
    """What a target's ledger says of a claim."""

    outcome: Outcome
    counts: Counts = field(default_factory=Counts)
    warnings: Warnings = field(default_factory=list)
    result: Result = field(default_factory=Result)


@dataclass(frozen=True)
class Table:
    """A table or file that a step writes, and so must lock."""

    key: Label  # the same for every connection and spelling that leads to the same table
    label: Label  # how the step's author knows it, such as warehouse: public.orders
    identity: Label = ""  # like `key`, but it tells tables apart even where they share one lock
    name: Label = ""  # like `label`, but of the table alone; a file has none

    @property
    def lock_key(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()

    @property
    def digest(self) -> str:
        """The portal's name for the table in its records of loads."""
        return hashlib.sha256((self.identity or self.key).encode()).hexdigest()


@dataclass(frozen=True)
class Report:
    """One thing that a step's program did, such as a dbt model or test."""

    name: Line
    kind: Line  # what users call it
    status: ReportStatus
    message: Line
    error_code: Code = ""
    detail: Line = ""  # the program's whole error, which may quote SQL
    started_at: AwareDatetime | None = None
    finished_at: AwareDatetime | None = None
    rows: Count | None = None
    needs: tuple[Line, ...] = ()  # the names of what it depends on
    table: Table | None = None  # that it writes
