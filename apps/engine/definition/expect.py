"""The key `expect`, which says how fresh a workflow's data must be."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from apps.engine.definition.base import Spec, validate_with
from apps.engine.definition.durations import parse_age, parse_time_of_day
from apps.engine.definition.schedule import ScheduleSpec

DAY = timedelta(days=1)


class ExpectSpec(Spec):
    max_age: Annotated[str, Field(max_length=50), validate_with(parse_age)] | None = None
    """How long the workflow may go without new data, such as 26h."""
    fresh_by: Annotated[str, validate_with(parse_time_of_day)] | None = None
    """The time, in the tenant's zone, by which each scheduled day's data must be in, such as "07:00"."""

    @model_validator(mode="before")
    @classmethod
    def _is_mapping(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError('Write it as {max_age: 26h}, {fresh_by: "07:00"}, or both.')
        return data

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.max_age is None and self.fresh_by is None:
            raise ValueError("Give `expect` a `max_age`, a `fresh_by`, or both.")
        return self


def find_daily_deadline(
    fresh_by: str, schedule: ScheduleSpec | None, zone: tzinfo, since: datetime, *, has_data: bool
) -> datetime | None:
    """Return the first deadline that data from `since` does not meet, or without data the first after it."""
    first_day = since.astimezone(zone).date() - DAY
    for opens, deadline in _list_windows(parse_time_of_day(fresh_by), schedule, zone, first_day):
        if (opens if has_data else deadline) > since:
            return deadline
    return None


def _list_windows(
    by: time, schedule: ScheduleSpec | None, zone: tzinfo, day: date
) -> Iterator[tuple[datetime, datetime]]:
    """Yield, for each day that has a slot, the period in which its data must arrive."""

    def at(day: date, clock: time) -> datetime:
        return datetime.combine(day, clock, zone).astimezone(UTC)

    while True:
        slot: datetime | None = at(day, time())
        if slot and schedule:
            slot = schedule.find_next_slot(slot - timedelta(seconds=1), zone)
        if slot is None:
            return
        day = max(day, slot.astimezone(zone).date())
        if slot <= at(day, by) and by != time():
            yield at(day, time()), at(day, by)
        else:  # An evening's load is for the next morning.
            yield slot, at(day + DAY, by)
        day += DAY
