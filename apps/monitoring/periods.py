"""Periods, cut into the hours or days of a time zone."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from django.db.models import Q

from apps.monitoring.models import to_quarter

HOUR = timedelta(hours=1)
MAX_HOURLY_DAYS = 2


@dataclass(frozen=True)
class Period:
    edges: list[datetime]  # in UTC: where each bar begins, and where the last one ends
    is_hourly: bool
    zone: tzinfo

    @property
    def condition(self) -> Q:
        return Q(quarter__gte=to_quarter(self.edges[0]), quarter__lt=to_quarter(self.edges[-1]))


def cover_last_day(now: datetime, zone: tzinfo) -> Period:
    """Return this hour and the 24 before it, so that last night's load is always in view."""
    hour = now.astimezone(zone).replace(minute=0, second=0, microsecond=0).astimezone(UTC)
    return Period([hour + HOUR * step for step in range(-24, 2)], True, zone)


def cover_days(first: date, last: date, zone: tzinfo) -> Period:
    days = (last - first).days + 1
    edges = [datetime.combine(first + timedelta(n), time(), zone).astimezone(UTC) for n in range(days + 1)]
    if days > MAX_HOURLY_DAYS:
        return Period(edges, False, zone)
    hours = -((edges[0] - edges[-1]) // HOUR)
    return Period([*(edges[0] + HOUR * step for step in range(hours)), edges[-1]], True, zone)
