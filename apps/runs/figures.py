"""What pages, exports, alerts, commands and the API say of a run or a node. See docs/run-page.md.

A figure is here in two forms: `Figures` gives it for one row, and an expression lets a list sort and filter.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from django.db.models import F, Q
from django.db.models.functions import Coalesce, Now
from django.utils import timezone

from apps.core.db.sorting import MostlyField
from apps.runs.status import ACTIVE, ENDED_BADLY, SUCCEEDED, Status, UndoStatus

# What `display_status` and `elapsed` read, for querysets that load only some fields.
FIGURE_FIELDS = ("status", "undo_status", "started_at", "shifted_start", "duration")
RECORD_FIELDS = ("received", "loaded", "skipped", "failed", "sql_received", "sql_loaded")

IS_UNDONE = Q(undo_status__isnull=False)
DISPLAY_STATUS = MostlyField("status", exceptions=IS_UNDONE, then=F("undo_status"))
TIMED_FROM = Coalesce("shifted_start", "started_at")
ELAPSED = MostlyField("duration", exceptions=Q(status__in=ACTIVE), then=Now() - TIMED_FROM)
RECORDS_LOADED = F("loaded") - F("sql_loaded")
# The API's `duration_seconds`, which includes the pause before a restart. Only `restarts` has an index.
IS_RESUMED = Q(restarts__gt=0, shifted_start__isnull=False)
WALL_TIME = MostlyField("duration", exceptions=IS_RESUMED, then=F("finished_at") - F("started_at"))


def match_display_status(values: list[str], *, or_stored: bool = False) -> Q:
    """Match the rows that show one of these. With `or_stored`, an undone success is a success too."""
    # An empty list drops its alternative, which would keep the other from its index.
    stored = Q(status__in=[one for one in values if one in Status.values])
    undone = Q(IS_UNDONE, undo_status__in=[one for one in values if one in UndoStatus.values])
    return (
        stored if or_stored or set(values).isdisjoint(SUCCEEDED) else stored & Q(undo_status=None)
    ) | undone


@dataclass(frozen=True)
class Records:
    """The rows that copies brought from their sources. What SQL then writes is counted apart."""

    received: int = 0
    loaded: int = 0
    skipped: int = 0
    failed: int = 0
    sql_rows: int = 0

    def format_loaded(self) -> str:
        """Return the text for a step's Loaded column."""
        return f"{self.sql_rows:,} by SQL" if self.sql_rows and not self.received else f"{self.loaded:,}"

    def describe(self) -> str:
        counts = {"skipped": self.skipped, "failed": self.failed, "written by SQL": self.sql_rows}
        if self.received or not self.sql_rows:
            counts = {"loaded": self.loaded, **counts}
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "loaded")


class Figures:
    """The figures of a run or a node, from its stored fields."""

    if TYPE_CHECKING:
        status: Any
        undo_status: Any
        started_at: Any
        shifted_start: Any
        finished_at: Any
        duration: Any
        received: Any
        loaded: Any
        skipped: Any
        failed: Any
        sql_received: Any
        sql_loaded: Any

    @property
    def is_external(self) -> bool:
        """Whether another tool reported it."""
        raise NotImplementedError

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def display_status(self) -> str:
        return str(self.undo_status or self.status)

    @property
    def timed_from(self) -> datetime | None:
        """The moment from which `elapsed` counts while it is active."""
        moment: datetime | None = self.shifted_start or self.started_at
        return moment

    @property
    def elapsed(self) -> timedelta | None:
        """The duration or, while it is active, the time so far."""
        if self.is_active and self.timed_from:
            return timezone.now() - self.timed_from
        duration: timedelta | None = self.duration
        return duration

    @property
    def records(self) -> Records:
        received, loaded = self.received - self.sql_received, self.loaded - self.sql_loaded
        skipped = self.skipped
        if received != loaded + skipped + self.failed and self.is_external:
            # Many jobs report only what they wrote, and none says which rows it left out on purpose.
            received = max(received, loaded)
            skipped = 0 if self.is_active or self.status in ENDED_BADLY else received - loaded
        return Records(received, loaded, skipped, self.failed, self.sql_loaded)
