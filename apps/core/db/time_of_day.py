"""Filter timestamps by their time of day in a zone, using an index on the UTC time."""

from collections import defaultdict
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Any

from django.db.models import Func, Q, TimeField
from django.db.models.lookups import GreaterThanOrEqual, LessThan

DAY, SECOND = timedelta(days=1), timedelta(seconds=1)


class UtcTime(Func):
    template = "((%(expressions)s AT TIME ZONE 'UTC')::time)"
    output_field = TimeField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="substr(%(expressions)s, 12)", **context)


def match_time_of_day(field: str, start: time, end: time, zone: tzinfo, span: tuple[datetime, datetime]) -> Q:
    """Match times from `start` up to but not including `end`, across midnight if need be, within `span`."""
    found = Q()
    for offset, periods in _list_periods(field, zone, *span).items():
        low, high = ((datetime.combine(span[0].date(), one) - offset).time() for one in (start, end))
        late, early = Q(GreaterThanOrEqual(UtcTime(field), low)), Q(LessThan(UtcTime(field), high))
        found |= (late & early if low < high else late | early) & periods
    return found


def _list_periods(field: str, zone: tzinfo, first: datetime, last: datetime) -> dict[timedelta, Q]:
    """Return the periods of each UTC offset of the zone. No zone has changed its offset twice in a day."""

    def offset_at(moment: datetime) -> timedelta:
        return moment.astimezone(zone).utcoffset() or timedelta()

    periods: dict[timedelta, Q] = defaultdict(Q)
    moment, since = first.astimezone(UTC).replace(microsecond=0), Q()
    while moment <= last:
        offset, later = offset_at(moment), moment + DAY
        if offset_at(later) != offset:
            while later - moment > SECOND:
                middle = moment + (later - moment) // SECOND // 2 * SECOND
                moment, later = (middle, later) if offset_at(middle) == offset else (moment, middle)
            periods[offset] |= since & Q((f"{field}__lt", later))
            since = Q((f"{field}__gte", later))
        moment = later
    periods[offset_at(moment)] |= since
    return periods
