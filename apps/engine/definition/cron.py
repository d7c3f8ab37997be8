"""Parses cron expressions. Quartz's become five fields, as only then does cronsim handle daylight saving."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

from cronsim import CronSim, CronSimError

WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
FIRST_YEAR, LAST_YEAR = 1970, 2199
_SOME_TIME = datetime(2024, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Cron:
    fields: str  # five, as Unix has them
    second: int = 0
    years: tuple[int, ...] = ()  # none means any

    def find_next(self, after: datetime, zone: tzinfo) -> datetime | None:
        offset = timedelta(seconds=self.second)
        start = (after - offset).astimezone(zone)
        if not self.years:
            return self._find_from(start, after)
        for year in (year for year in self.years if year >= start.year):
            eve = datetime(year - 1, 12, 31, 23, 59, 59, tzinfo=zone)
            slot = self._find_from(max(start, eve), after)
            if slot is None or slot.astimezone(zone).year in self.years:
                return slot
        return None

    def _find_from(self, start: datetime, after: datetime) -> datetime | None:
        slots = (
            time.astimezone(UTC) + timedelta(seconds=self.second) for time in CronSim(self.fields, start)
        )
        # From within the hour that repeats, cronsim offers times of its first pass, which are over.
        return next((slot for slot in slots if slot > after), None)

    def describe(self) -> str:
        words = CronSim(self.fields, _SOME_TIME).explain()
        if self.second:
            words += f", at second {self.second}"
        if len(self.years) > 2 and self.years[-1] - self.years[0] == len(self.years) - 1:
            return f"{words}, from {self.years[0]} to {self.years[-1]}"
        return f"{words}, in {', '.join(map(str, self.years))}" if self.years else words


@lru_cache(maxsize=1024)
def parse_cron(text: str) -> Cron:
    """Parse a Unix or Quartz cron expression, or raise ValueError with a message for the user."""
    fields = text.upper().split()
    if len(fields) not in (5, 6, 7):
        raise ValueError(
            "A cron expression has 5 fields (minute, hour, day, month, weekday), as in `30 2 * * *`, "
            f"or Quartz's 6 or 7. This has {len(fields)}."
        )
    cron = Cron(" ".join(fields)) if len(fields) == 5 else _translate_quartz(*fields)
    try:
        next(CronSim(cron.fields, _SOME_TIME))
    except CronSimError as error:
        raise ValueError(
            f"The {str(error).removeprefix('Bad ')} in `{text}` is out of range or cannot be read. "
            "Write a value, a list (1,15), a rising range (9-17), a step (*/5) or *."
        ) from None
    except StopIteration:
        raise ValueError(f"No date matches `{text}`. Check its day, month and weekday.") from None
    return cron


def _translate_quartz(
    second: str, minute: str, hour: str, day: str, month: str, weekday: str, year: str = "*"
) -> Cron:
    if not re.fullmatch("[0-5]?[0-9]", second):
        raise ValueError(
            f"With 6 or 7 fields the first is the second, and must be a number, 0 to 59, not `{second}`. "
            "To run several times a minute, use `every`, such as `every: 15s`."
        )
    if "L-" in day or ("W" in day and day != "LW"):
        raise ValueError(f"Quartz's day `{day}` is not supported. Use days of the month, L or LW.")
    if day not in ("*", "?") and weekday not in ("*", "?"):
        raise ValueError("Quartz takes a day of the month or a weekday, not both. Put ? in place of one.")
    if day == "*" and re.search("(^|[,-])[0-9]", weekday):
        # Quartz itself demands the ?, so this may come from a dialect in which 1 is Monday.
        raise ValueError(
            f"With 6 or 7 fields, the weekday `{weekday}` could be counted from Sunday or from Monday. "
            "Write names such as MON, or put ? for the day to count as Quartz does, where Sunday is 1."
        )
    weekdays = "*" if weekday in ("*", "?") else ",".join(map(_translate_weekday, weekday.split(",")))
    return Cron(
        f"{minute} {hour} {'*' if day == '?' else day} {month} {weekdays}", int(second), _list_years(year)
    )


def _translate_weekday(term: str) -> str:
    numbered = "7" if term == "L" else term.replace("*", "1-7")
    for number, name in enumerate(WEEKDAYS, 1):
        numbered = numbered.replace(name, str(number))
    if found := re.fullmatch("([1-7])(L|#[1-5])?", numbered):
        return f"{int(found[1]) - 1}{found[2] or ''}"
    if found := re.fullmatch("([1-7])(?:-([1-7]))?(/[1-7])?", numbered):
        # An open end is Saturday. cronsim would go on to a second Sunday.
        return f"{int(found[1]) - 1}-{int(found[2] or 7) - 1}{found[3] or ''}"
    raise ValueError(f"Quartz's weekdays are SUN to SAT, or 1 to 7 from Sunday. `{term}` is none of them.")


def _list_years(field: str) -> tuple[int, ...]:
    if field == "*":
        return ()
    years: set[int] = set()
    for term in field.replace("*", f"{FIRST_YEAR}-{LAST_YEAR}").split(","):
        found = re.fullmatch("([0-9]{4})(?:-([0-9]{4}))?(?:/([1-9][0-9]?))?", term)
        first = int(found[1]) if found else 0
        last = int(found[2] or (LAST_YEAR if found[3] else first)) if found else 0
        if not found or not FIRST_YEAR <= first <= last <= LAST_YEAR:
            raise ValueError(f"The year `{term}` must be *, or years from {FIRST_YEAR} to {LAST_YEAR}.")
        years.update(range(first, last + 1, int(found[3] or 1)))
    return tuple(sorted(years))
