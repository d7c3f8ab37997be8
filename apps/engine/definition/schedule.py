"""The keys that make a workflow start without a person: its schedule and its listener."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from apps.engine.definition.base import Spec, validate_with
from apps.engine.definition.cron import parse_cron
from apps.engine.definition.durations import DAY_SECONDS, parse_interval

# The connection by which a copy reads the body that a listener was sent.
REQUEST = "request"

UNITS = {"day": DAY_SECONDS, "hour": 3600, "minute": 60, "second": 1}
# Intervals count from this Monday's midnight, so that they fall on round times and never drift.
ORIGIN = date(2024, 1, 1)


class ScheduleSpec(Spec):
    every: Annotated[str, Field(max_length=50), validate_with(parse_interval)] | None = None
    """An interval, such as 15m, 2h or 1d."""
    cron: Annotated[str, Field(max_length=300), validate_with(parse_cron)] | None = None
    """Five fields, or Quartz's six or seven, in the tenant's time zone."""
    enabled: bool | None = None
    """Sets the Enabled switch when this key is first saved or changes. A new schedule is otherwise off."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError('Write a schedule as {every: 15m} or {cron: "30 2 * * *"}.')
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.every is None) == (self.cron is None):
            raise ValueError("Give a schedule either `every` or `cron`.")
        return self

    def describe(self) -> str:
        if self.every is None:
            return parse_cron(self.cron).describe()
        seconds = parse_interval(self.every)
        unit, count = next(
            (unit, seconds // length) for unit, length in UNITS.items() if not seconds % length
        )
        return f"Every {unit}" if count == 1 else f"Every {count} {unit}s"

    def find_next_slot(self, after: datetime, zone: tzinfo) -> datetime | None:
        """Return the first slot after `after`, in UTC, or None once the schedule's years are over."""
        after = after.astimezone(UTC)
        if self.every is None:
            return parse_cron(self.cron).find_next(after, zone)
        interval = timedelta(seconds=parse_interval(self.every))
        if interval.seconds:
            origin = _find_midnight(ORIGIN, zone)
            return origin + ((after - origin) // interval + 1) * interval
        # Whole days follow the calendar, on which some have 23 or 25 hours.
        day = ORIGIN + (after.astimezone(zone).date() - ORIGIN) // interval * interval
        while (slot := _find_midnight(day, zone)) <= after:
            day += interval
        return slot

    def find_latest_slot(self, due: datetime, now: datetime, zone: tzinfo) -> datetime:
        """Return the last slot up to `now`, given one that is due. Bisect, as an outage may be long."""
        latest, limit = due, now
        middle = latest
        while limit > latest:
            slot = self.find_next_slot(middle, zone)
            if slot is not None and slot <= now:
                latest = slot
            else:
                limit = middle
            middle = latest + timedelta(seconds=(limit - latest).total_seconds() // 2)
        return latest


def _find_midnight(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


class ListenerSpec(Spec):
    """Lets an HTTP call start the workflow. `listener: true` takes the defaults."""

    max_megabytes: int = Field(256, ge=1, le=4096)
    """The largest body, once decompressed."""
    max_calls_per_minute: int = Field(600, ge=1, le=6000)
    """Further calls are told to try again later."""

    @model_validator(mode="before")
    @classmethod
    def _expand_true(cls, data: Any) -> Any:
        if data is False:
            raise ValueError("To have no listener, leave this key out.")
        return {} if data is True else data
