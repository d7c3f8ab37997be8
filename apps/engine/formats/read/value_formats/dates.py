"""Dates in any field order or with English month names, and 12-hour or 24-hour times."""

import re
from datetime import date
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.value_formats.detect import NULL_WORDS, Parses, ValueParser
from apps.engine.values.arrays import extract, join, map_distinct, matches, patch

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
_DAY_AND_TIME = re.compile(r"([^:]{5,40}?)(?:(?:T|,? +(?:at )?)(\d\d?:\d\d.*))?", re.ASCII)
_SHORT_YEAR = re.compile(r"(?:\D|\d\d?\D)*\d\d", re.ASCII)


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


def _read_hour(text: str) -> str | None:
    """Turn an hour such as 1p into 13."""
    hour = int(text[:-1])
    return f"{hour % 12 + 12 * (text[-1] in 'pP'):02}" if 1 <= hour <= 12 else None


def _parse_times(times: pa.StringArray) -> pa.StringArray:
    def parse(odd: pa.StringArray) -> pa.StringArray:
        hours, minutes, halves, zones = extract(odd, _TWELVE_HOURS)
        if not (parsed := join(map_distinct(join(hours, halves), _read_hour), minutes, zones)).null_count:
            return parsed
        is_short = pc.equal(pc.utf8_slice_codeunits(odd, 1, 2), ":")
        return pc.coalesce(parsed, patch(odd, is_short, lambda some: join("0", some)))

    return patch(times, pc.invert(matches(times, f"{_ISO_TIME}|")), parse)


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
        days, times = extract(values, _DAY_AND_TIME)
        times = _parse_times(times)
        encoded = days.dictionary_encode()
        distinct, first_year = encoded.dictionary.to_pylist(), self.options.first_year
        parses = {}
        for order in self.candidates:
            read = pa.array(
                [_read_day(day, order=order, first_year=first_year) for day in distinct], pa.string()
            )
            parses[order] = pc.ascii_rtrim(
                pc.binary_join_element_wise(read.take(encoded.indices), times, " "), " "
            )
        if first_year is None and self._short_year_line is None:
            # The distinct days are in the order in which they first appear.
            short = next(filter(self._has_short_year, distinct), None)
            self._short_year_line = lines[pc.index(days, short).as_py()].as_py() if short else None
        return parses

    def _has_short_year(self, day: str) -> bool:
        readings = (_read_day(day, order=order, first_year=2000) for order in self.formats)
        return bool(_SHORT_YEAR.fullmatch(day)) and any(readings)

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
