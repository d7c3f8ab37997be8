"""The list's filters for scripts, where `status`, `records` and `duration` go by the stored values."""

from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.utils import timezone

from apps.runs.figures import DISPLAY_STATUS, ELAPSED, IS_RESUMED, RECORDS_LOADED, WALL_TIME
from apps.runs.status import ACTIVE
from apps.runs.web.filters import (
    SORT_KEYS,
    DisplayStatusFilter,
    ElapsedFilter,
    RecordsFilter,
    RunFilterSet,
    SiteRunFilterSet,
    match_between,
)
from apps.ui import filters

API_SORT_KEYS = {
    **SORT_KEYS,
    "status": "status",
    "records": "loaded",
    "duration": WALL_TIME,
    "display_status": DISPLAY_STATUS,
    "records_loaded": RECORDS_LOADED,
    "elapsed": ELAPSED,
}


class WallTimeFilter(filters.DurationFilter):
    """From a run's start to its end, or until now."""

    def match(self, value: Any) -> Q:
        spans = [None if end is None else timedelta(seconds=end) for end in value]
        latest, earliest = (None if span is None else timezone.now() - span for span in spans)
        return (
            (super().match(value) & ~IS_RESUMED)
            | Q(IS_RESUMED, match_between(WALL_TIME, *spans))
            | Q(filters.match_range("started_at", earliest, latest), status__in=ACTIVE)
        )


class ApiRunFilterSet(RunFilterSet):
    every_scope = True
    status = DisplayStatusFilter(label="Status", or_stored=True)
    records = filters.RangeFilter("loaded", label="Rows loaded, with those written by SQL")
    duration = WallTimeFilter(label="Seconds from start to end")
    display_status = DisplayStatusFilter(label="Status, as the pages show it")
    records_loaded = RecordsFilter(label="Records, as the pages show them")
    elapsed = ElapsedFilter("duration", label="Duration, as the pages show it")
    sort = filters.SortFilter(API_SORT_KEYS, default="-id")


class SiteApiRunFilterSet(ApiRunFilterSet):
    q, tenant = SiteRunFilterSet.base_filters["q"], SiteRunFilterSet.base_filters["tenant"]
    sort = filters.SortFilter({**API_SORT_KEYS, "tenant": "tenant__name"}, default="-id")
