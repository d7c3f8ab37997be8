"""The ledger in each target records which claims committed, and the watermarks. The portal has a copy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

from apps.engine.connectors import connect
from apps.engine.connectors.database import Transactional
from apps.engine.endpoints import Endpoint
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.job import Job, Mark, Outcome, Result, Settlement
from apps.engine.monitor import Counts

if TYPE_CHECKING:
    from apps.engine.connectors.base import Connector

NAME = "towpath_ledger"
SETTLE_ATTEMPTS = 4
SETTLE_SECONDS = 15  # all tenants share the few processes that settle
STATES_KEPT = 5
IDLE = "is_idle"  # a note on a load that changed nothing, and so can be repeated if its record is gone
REPEATABLE = "is_repeatable"  # on one that can be repeated all the same, as applying a source's log can


@dataclass(frozen=True)
class Record:
    """One write to one stream. `state` and `summary` fit in JSON."""

    stream: str
    seq: int
    state: dict[str, Any] | None
    summary: dict[str, Any] = field(default_factory=dict)
    is_part: bool = False  # a large part of another stream's state, of which only the latest is ever read


class Ledger(Protocol):
    """What a connector returns from `open_ledger`. Reading needs no claim, and creates nothing."""

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        """Begin a write by entering its claim as open. If the claim exists already, return its outcome."""

    def read_latest(self, stream: str) -> Record | None:
        return self.read_each([stream])[0]

    def read_each(self, streams: Sequence[str]) -> list[Record | None]:
        """Return the latest record of each stream, in as few requests as the target allows."""

    def read_since(self, stream: str, claim: UUID) -> list[Record]:
        """Return the claim's record in the stream and all later ones, in order. States may be left out."""

    def list_streams(self, prefix: str) -> list[str]: ...

    def commit(self, claim: UUID, summary: dict[str, Any], records: Sequence[Record], *, keep: int) -> None:
        """Mark the claim done and publish its work, or raise `overtaken` if a record's seq is taken.

        Each record is stored with the summary. Only a stream's last `keep` records need keep their states.
        """

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        """Fence the claim unless it has committed. Return its outcome, and its summary if it is done."""


@dataclass
class Entry:
    """What a step records together with its rows."""

    ledger: Ledger
    result: Result = field(default_factory=Result)
    records: list[Record] = field(default_factory=list)
    # What kind of write this is, for later writes to check.
    notes: dict[str, Any] = field(default_factory=dict)

    def extend(
        self, stream: str, latest: Record | None, state: dict[str, Any] | None, *, is_part: bool = False
    ) -> int:
        """Add the record after `latest`, so that of two writers who read `latest` only one can commit."""
        seq = latest.seq + 1 if latest else 1
        self.records.append(Record(stream, seq, state, is_part=is_part))
        return seq

    def add_mark(self, mark: Mark) -> None:
        self.result = replace(self.result, marks=(*self.result.marks, mark))


@contextmanager
def writing(target: "Connector", job: Job, *, transactional: bool = True) -> Iterator[Entry]:
    """Run the block under the job's claim, and commit. After an error, closing the target rolls back."""
    if job.is_test_run:
        if not transactional:
            raise StepError("cannot_rehearse", "This step cannot be rolled back, so it cannot be tested.")
        yield from _write_and_roll_back(target, job)
        return
    ledger = target.open_ledger()
    # First, so that settling must either wait for this write or have fenced it out already.
    earlier = ledger.claim(job.claim, transactional=transactional)
    if earlier == "fenced":
        raise refuse_fenced()
    if earlier:
        raise CommitInDoubt("This attempt has run before.")
    entry = Entry(ledger)
    yield entry
    # A step without records, such as SQL, may have done work that its counts do not show.
    if job.is_idle and entry.records and "schema_changes" not in entry.result.outputs:
        entry.notes[IDLE] = True
    job.prepare_commit()
    job.monitor.check()
    summary = {"counts": asdict(job.monitor.counts), "warnings": job.monitor.warnings}
    ledger.commit(job.claim, summary | asdict(entry.result) | entry.notes, entry.records, keep=STATES_KEPT)


def _write_and_roll_back(target: "Connector", job: Job) -> Iterator[Entry]:
    """Run the block as a test. Nothing can commit, so no claim is entered, and there is none to settle."""
    target.begin_test_run(job.claim)
    entry = Entry(target.open_ledger())
    yield entry
    target.check_deferred()
    job.prepare_commit()
    job.monitor.check()
    entry.result = replace(entry.result, marks=())
    job.monitor.log("This is a test, so everything that the step did is rolled back.")


def refuse_overtaken() -> StepError:
    message = "Another attempt at this step committed first, so this one wrote nothing."
    return StepError("overtaken", message, transient=True)


def refuse_fenced() -> StepError:
    return StepError("claim_fenced", "This attempt was given up before it committed, so it wrote nothing.")


def _limit_settling(target: "Connector") -> AbstractContextManager[None]:
    """Limit the time in a database. A file store may have large files to publish, and limits each call."""
    return (
        target.monitor.stopping_after(SETTLE_SECONDS) if isinstance(target, Transactional) else nullcontext()
    )


def settle(endpoint: Endpoint, claim: UUID) -> Settlement:
    """Make a claim's outcome final, and return it. Raises StepError while that cannot be done."""
    attempts_left = SETTLE_ATTEMPTS
    while True:
        attempts_left -= 1
        try:
            with connect(endpoint) as target, _limit_settling(target):
                outcome, summary = target.open_ledger().settle(claim)
            break
        except Stopped:
            message = f"Connection {endpoint.name} did not answer within {SETTLE_SECONDS} seconds."
            raise StepError("connection_failed", message, transient=True) from None
        except StepError as error:
            if not attempts_left or error.code not in ("lock_not_available", "database_locked"):
                raise
    if not summary:
        return Settlement(outcome)
    marks = tuple(Mark(**mark) for mark in summary["marks"])
    result = Result(summary["outputs"], marks, summary.get("is_repeat", False))
    return Settlement(outcome, Counts(**summary["counts"]), summary["warnings"], result)
