"""Dates in any field order or with English month names, and 12-hour or 24-hour times."""

import re
from datetime import date
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.value_formats.detect import NULL_WORDS, Parses, ValueParser
from apps.engine.values.arrays import join, keep_matching, map_distinct, matches, patch

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_GAP = r"(?:[/.,-] ?| +|\., |[年月])"
_DAY = re.compile(rf"{_WEEKDAY}{_PART}{_GAP}{_PART}{_GAP}{_PART}[.日]?|(\d{{4}})(\d\d)(\d\d)", re.ASCII)
_TWELVE_HOURS = re.compile(r"(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)[ \u202f]?([ap])\.?m\.?(.*)", re.IGNORECASE)
_ISO_TIME = r"\d\d:\d\d[\d:.]*(?:Z|[+-][\d:]+)?"
_DAY_AND_TIME = r"^(?P<day>[^:]{5,40}?)(?:(?:T|,? +(?:at )?)(?P<clock>\d\d?:\d\d.*))?$"


def split_day(text: str) -> tuple[str, str, str] | None:
    """Return the three parts of a text that is shaped like a date, in the order written."""
    if not (found := _DAY.fullmatch(text.lower())):
        return None
    first, second, third = filter(None, found.groups())
    words = [part for part in (first, second, third) if not part.isdigit()]
    return (first, second, third) if not words or (len(words) == 1 and words[0] in _MONTHS) else None


@lru_cache(maxsize=50_000)
def _read_day(text: str, *, order: str, first_year: int | None) -> str | None:
    if not (parts := split_day(text)):
        return None
    # A long year in front, or a month's name, leaves no choice.
    if parts[0] in _MONTHS:
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1] in _MONTHS and (len(parts[2]) == 4 or order == "mdy"):
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    try:
        if len(year) == 2 and first_year:
            year = str(first_year + (int(year) - first_year) % 100)
        if len(year) == 4 and len(day) <= 2:
            return date(int(year), _MONTHS.get(month) or int(month), int(day)).isoformat()
    except ValueError:
        pass
    return None


def _parse_time(text: str) -> str:
    if (found := _TWELVE_HOURS.fullmatch(text)) and 1 <= int(found[1]) <= 12:
        return f"{int(found[1]) % 12 + 12 * (found[3] in 'pP'):02}{found[2]}{found[4]}"
    return "0" + text if text[1:2] == ":" else text


def _parse_times(times: pa.StringArray) -> pa.StringArray:
    odd = pc.invert(matches(times, f"{_ISO_TIME}|"))
    return patch(times, odd, lambda some: map_distinct(some, _parse_time))


class TimeParser(ValueParser):
    plain = _ISO_TIME

    def normalize(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        return {"": _parse_times(values)}


class DateParser(ValueParser):
    formats = ("dmy", "mdy", "ymd")
    option = "date_order"
    null_words = (*NULL_WORDS, "nat")
    plain = rf"\d{{4}}-\d\d-\d\d(?:[T ]{_ISO_TIME})?"

    def __init__(self, options: FileOptions, path: str, name: str) -> None:
        super().__init__(options, path, name, chosen=options.date_order)
        self._short_year_line: int | None = None

    def normalize(self, values: pa.StringArray, lines: pa.Int64Array) -> Parses:
        parts = pc.extract_regex(values, _DAY_AND_TIME)
        days, times = parts.flatten()
        times = _parse_times(times)
        parses = {}
        for order in self.formats:
            read = map_distinct(days, partial(_read_day, order=order, first_year=self.options.first_year))
            parses[order] = pc.ascii_rtrim(join(read, " ", times), " ")
        if self.options.first_year is None and self._short_year_line is None:
            self._look_for_short_years(keep_matching(days, r"(?:\D|\d\d?\D)*\d\d"), lines)
        return parses

    def _look_for_short_years(self, days: pa.StringArray, lines: pa.Int64Array) -> None:
        for order in self.formats:
            read = map_distinct(days, partial(_read_day, order=order, first_year=2000))
            if found := lines.filter(read.is_valid())[:1].to_pylist():
                self._short_year_line = min(found[0], self._short_year_line or found[0])

    def choose(self) -> str:
        if self._short_year_line is not None:
            raise StepError(
                "ambiguous_date",
                f"The date on line {self._short_year_line} in {self.where} has a year of two digits. "
                "Set `first_year` to the earliest year that it can mean, such as 1950.",
            )
        return super().choose()

    def resolve_ambiguity(self) -> str:
        ambiguity = "is a date whose day and month could be read in more than one order"
        raise self.refuse("ambiguous_date", ambiguity, "`date_order` to dmy, mdy or ymd")
