"""What a running step needs of the portal. A worker calls these methods, and a remote agent sends them."""

from dataclasses import dataclass, field
from typing import Annotated, BinaryIO, Protocol
from uuid import UUID

from pydantic import AwareDatetime, Field

from apps.engine.endpoints import Endpoint
from apps.engine.job import Report, Settlement, Table, Uploads
from apps.engine.limits import Count, Label, Line
from apps.engine.secret_store import SecretStore
from apps.engine.worker.endings import Items, Progress, Tables
from apps.engine.worker.orders import Item, Order

MAX_CAUSES = 10_000  # in one batch of rejected rows
MAX_LOCKS = 10_000
MAX_REPORTS = 20_000
REPORTS_PER_CALL = 200  # for one hold on the run's lock

SlotName = Annotated[str, Field(pattern=r"^towpath_[0-9a-f]{20}$")]


class ClaimLost(Exception):
    """The node is no longer this worker's: it was handed back, or the worker was presumed dead."""


class PortalUnreachable(Exception):
    """The portal or its database did not answer. The call may or may not have had its effect."""


class BadReport(Exception):
    """The portal refuses what a remote agent sent. The message says why, and quotes none of it."""


@dataclass(frozen=True)
class RejectBatch:
    """Some of a step's rejected rows."""

    id: UUID
    # The code, column and reason, with the number of rows.
    causes: Annotated[list[tuple[Line, Line, Line, Count]], Field(min_length=1, max_length=MAX_CAUSES)]
    # A `Reject` as JSON for each row, or none if the step keeps only counts.
    lines: list[str] = field(default_factory=list)
    table: Label = ""  # whose rows they are, if a log node rejected them


@dataclass(frozen=True)
class Review:
    """A replicate step's tables, with a `refusal` for each that another step loads differently."""

    items: list[Item]
    is_changed: bool  # since this version of the step last listed them


class Portal(SecretStore, Uploads, Protocol):
    """The portal, as one claim on one node sees it. Each call is safe to repeat, since a reply can be lost.

    Any method may raise ClaimLost or PortalUnreachable, or a StepError that fails the step.
    """

    def beat(self, renew: bool) -> bool:
        """Return whether the step may go on. With `renew`, extend the lease."""

    def save_progress(self, progress: Progress) -> bool:
        """Store it, or return False at once if the run is busy."""

    def take_locks(self, tables: Annotated[list[Table], Field(max_length=MAX_LOCKS)]) -> list[UUID]:
        """Let the step begin to write. Return the claims on these tables whose outcome is unknown.

        Raise Stopped if it must not begin. If another node is ahead, hand this one back and raise ClaimLost.
        """

    def record_settlement(self, claim: UUID, settlement: Settlement) -> None:
        """Record what the step's target said of a claim from `take_locks`, or of a log node's doubted one."""

    def keep_rejects(self, batch: RejectBatch) -> None: ...

    def drop_rejects(self) -> None:
        """Forget the rejected rows so far, since the step starts over."""

    def read_rejects(self, page: Count) -> list[str] | None:
        """Return a page of the rows to reload, as in `RejectBatch.lines`, or None after the last."""

    def open_body(self) -> BinaryIO:
        """Open the body of the call that started the run, if the step reads it."""

    def find_former_target(self, connection: Label) -> Endpoint:
        """Return a connection whose ledger has a watermark that the user chose to keep."""

    def open_probe(self, place: Count) -> Order | None:
        """Return the order of one of the copies that a probe asks, or None after the last."""

    def find_loaders(
        self,
        tables: Annotated[list[Table], Field(max_length=1_000)],
        known: Annotated[list[Label], Field(max_length=100_000)],
    ) -> dict[str, AwareDatetime]:
        """If several tenants write these tables, return when each last loaded rows, except those named."""

    def claim_models(self, models: Table) -> bool:
        """Claim a dbt project's models in one schema for the tenant. Return False if another tenant has."""

    def find_shared_tables(self, built: Tables) -> list[Table]:
        """Return those of the tables that dbt has built which another tenant writes too."""

    def keep_reports(
        self,
        start: Annotated[int, Field(ge=0, lt=MAX_REPORTS)],
        reports: Annotated[list[Report], Field(max_length=REPORTS_PER_CALL)],
    ) -> None:
        """Show what the step's program did under the step. `start` is how many reports came before."""

    def review_tables(self, items: Items) -> Review:
        """Check a replicate step's tables against other writers."""

    def keep_tables(self, items: Items) -> None:
        """Record the reviewed tables as the step's own."""

    def register_log(self, name: SlotName, server: Label) -> None:
        """Record the step's slot before it is made. `server` identifies the source, for an owner's slot."""

    def explain_release(self) -> str:
        """Return why Towpath itself gave up the step's position in the log, to follow "since", or ""."""

    def release_slots(self) -> list[str]:
        """After a reset, drop the workflow's slots, and return a warning for each that is still there."""
