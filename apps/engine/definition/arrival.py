"""The keys that say when a dropped file is complete, and how long to wait for it."""

from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Self

from pydantic import field_validator, model_validator

from apps.engine.definition.base import Spec, Text
from apps.engine.definition.durations import Duration, parse_time_of_day, to_seconds


class ArrivalOptions(Spec):
    marker: Text | None = None
    """A file beside each file that says it is complete: `_SUCCESS`, or `*.done` with * for its name."""

    quiet_for: Duration | None = None
    """How long a file must have stayed as it is. By default a second, or 30 where a stall cannot be seen."""

    wait_for: Duration | None = None
    """How long to wait for a file that is not there yet, such as 2h."""

    wait_until: Text | None = None
    """The time on the run's date, in the tenant's zone, until which to wait for a file, such as "06:30"."""

    @field_validator("marker")
    @classmethod
    def check_marker(cls, marker: str | None) -> str | None:
        if marker and ("/" in marker or marker == "*" or marker.count("*") > 1):
            raise ValueError("A marker is a name in the file's own folder, such as _SUCCESS or *.done.")
        return marker

    @field_validator("wait_until")
    @classmethod
    def check_time(cls, text: str | None) -> str | None:
        if text:
            parse_time_of_day(text)
        return text

    @model_validator(mode="after")
    def check_one_deadline(self) -> Self:
        if self.wait_for and self.wait_until:
            raise ValueError("A wait has one deadline. Keep either `wait_for` or `wait_until`.")
        return self

    @property
    def waits(self) -> bool:
        return bool(self.wait_for or self.wait_until)

    def find_deadline(self, day: date, step_began: datetime, zone: tzinfo) -> datetime | None:
        """Return when the wait ends. `wait_until` is a time on `day`, and may pass before the step begins."""
        if self.wait_for:
            return step_began + timedelta(seconds=to_seconds(self.wait_for))
        if not self.wait_until:
            return None
        return datetime.combine(day, parse_time_of_day(self.wait_until), zone).astimezone(UTC)
