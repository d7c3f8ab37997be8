"""Loads that check a cursor against the target: a replica, a merge with `deletes`, and a repair."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from apps.engine.compare.last_load import LastLoad
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.errors import StepError
from apps.engine.incremental.keys import KeyComparison
from apps.engine.incremental.replica import REPAIR, Baseline
from apps.engine.incremental.retries import Retries
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.load.plan import make_plan
from apps.engine.transform.reader import TransformedReader

GONE_BACK = "no row of the source reaches the watermark"


class Load(Protocol):
    """Writes a reader's rows to the target, and passes those that are rejected to `retries`."""

    def __call__(
        self,
        reader: Reader,
        deletions: Reader | None = None,
        keys: KeyComparison | None = None,
        *,
        retries: Retries | None = None,
        refills: bool = False,
        compares: bool | None = False,
    ) -> None: ...


def has_key_changes(selection: NewRows, stream: Stream) -> bool:
    """Return whether a merge with `deletes` has rows to delete or load that its cursor does not show."""
    if stream.loads_missing and stream.state.get("rejected"):
        return True
    with KeyComparison(selection.source, stream.target, stream.spec, selection.job, selection.column) as keys:
        return not keys.compare() or bool(keys.found.extra or (stream.loads_missing and keys.found.missing))


@dataclass
class CursorSync:
    """One such load. Each public method makes it, and returns the stream's next state if it has one."""

    source: Connector
    stream: Stream
    job: Job
    load: Load
    retries: Retries = field(init=False)

    def __post_init__(self) -> None:
        self.spec, self.target = self.stream.spec, Database.require(self.stream.target)
        assert self.spec.incremental and self.spec.incremental.column
        self.retries = Retries(self.spec.incremental.column, self.stream.state)

    def merge_and_delete(self) -> dict[str, Any]:
        """Load the new rows of a merge that has `deletes`, and delete those that the source has lost."""
        selection = self.stream.select(self.source, self.job)
        assert isinstance(selection, NewRows)
        selection.open()
        with self._open_keys(selection) as keys:
            found = keys if keys.compare() else None
            if found and self.stream.loads_missing:
                selection.revisit(found, self.retries)
            self.load(selection.reader, selection.deletions, found, retries=self.retries, refills=True)
        return self._conclude_merge(selection)

    def repair(self) -> dict[str, Any]:
        """Compare all rows of an incremental merge, and move its watermark to the source's newest row."""
        selection, _ = self._open_cursor("" if self.stream.state.get("way") == self.stream.way else REPAIR)
        return self._conclude_merge(self._compare_all(selection, REPAIR))

    def merge_listed_runs(self) -> None:
        """Repair a merge that follows runs. A run that is not listed may be unfinished, and is left out."""
        selection = NewRows(self.source, self.spec, self.job, {}, self.stream.parts)
        selection.open()
        with self._open_keys(selection) as keys:
            self.load(selection.reader, keys=keys if self.spec.deletes != "keep" and keys.compare() else None)

    def replicate(self) -> dict[str, Any]:
        """Load a replica's changed rows, or compare all its rows where the cursor cannot be relied on."""
        baseline = Baseline(self.source, self.target, self.spec, self.job, self.stream.state)
        selection, reason = self._open_cursor(baseline.explain_change())
        reason = reason or baseline.explain_due(self.retries) or self._merge_changed(selection)
        if reason:
            selection = self._compare_all(selection, reason)
        renewed = {"baseline": baseline.renew() if reason else baseline.old}
        return selection.conclude() | self.retries.conclude() | renewed

    def _conclude_merge(self, selection: NewRows) -> dict[str, Any]:
        return selection.conclude() | (self.retries.conclude() if self.stream.loads_missing else {})

    def _merge_changed(self, selection: NewRows) -> str:
        """Load a replica's changes. If all rows must be compared instead, write nothing and return why."""
        cursor = selection.cursor
        with self._open_keys(selection) as keys:
            if not keys.compare():
                return "the target table lacks the key"
            found = keys.found
            if found.missing and not keys.unread and not found.target_rows:
                return "the target has no rows"
            selection.revisit(keys, self.retries)
            # A restore shows as rows that are gone or older, except where cursors are not compared.
            may_be_restored = found.extra or cursor.revisits_old_rows or not selection.compares_cursors
            if may_be_restored and cursor.has_gone_back():
                return GONE_BACK
            if cursor.revisits_old_rows and cursor.revisited.is_overflowing:
                return "many rows below the watermark differ"
            if (found.missing or found.different or found.rejected) and self._needs_migration(selection):
                return "new values need other types"
            self.load(selection.reader, keys=keys, retries=self.retries)
        return ""

    def _needs_migration(self, selection: NewRows) -> bool:
        """Return whether the new rows would alter the table, as they may where types depend on values."""
        reader, stream = TransformedReader(selection.reader, self.spec, self.job), self.stream
        plan = make_plan(reader, self.target, self.spec, stream.fed, stream.history, preview=True)
        return not plan or bool(plan.changes)

    def _compare_all(self, selection: NewRows, reason: str) -> NewRows:
        """Write all differences. Return the selection that has the new watermark."""
        self.job.monitor.log(f"Comparing all rows, since {reason}.")
        if reason == GONE_BACK or selection.cursor.has_gone_back():
            selection, _ = self._open_cursor(GONE_BACK)
        # First, so that where a source has no snapshots, a change in between is read again and not missed.
        selection.cursor.skip_to_end()
        self.load(
            self.source.read(self.spec.source, self.job.parameters), retries=self.retries, compares=True
        )
        return selection

    def _open_cursor(self, reason: str) -> tuple[NewRows, str]:
        """Open the cursor at its watermark, or afresh if there is a reason to. Return the reason too."""
        state = {} if reason else self.stream.state
        try:
            selection = NewRows(self.source, self.spec, self.job, state, self.stream.parts)
        except StepError as error:
            if error.code != "cursor_changed":
                raise
            return self._open_cursor("the cursor holds another kind of value")
        selection.open()
        return selection, reason

    def _open_keys(self, selection: NewRows) -> KeyComparison:
        # The sums of the keys can be updated from differences alone only if the target is as it was loaded.
        rows = LastLoad.read(self.stream.state).summed_rows if self.spec.deletes != "keep" else None
        return KeyComparison(self.source, self.target, self.spec, self.job, selection.column, rows)
