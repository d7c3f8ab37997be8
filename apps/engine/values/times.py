"""Casts to dates, times and timestamps.

No session's zone plays a part. A value with an offset is moved to UTC, and one without is taken to be in UTC.
"""

import re
from datetime import date, datetime, time, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import join, keep, keep_matching, matches, patch
from apps.engine.values.rules import POSTGRESQL, Misfit, Rule

# Every match is a real day. Leap days and far years are rare enough to be left to Python.
SURE_DATE = (
    r"[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
SURE_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d"

_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
_ZONE = r"(?:Z|UTC|GMT|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?)"
_TIME = re.compile(_CLOCK, re.ASCII)
_MOMENT = re.compile(rf"(?P<day>\d{{4}}-\d\d-\d\d)(?:[T ]{_CLOCK} ?{_ZONE}?)?", re.ASCII | re.IGNORECASE)
_FAR = re.compile(r"-?infinity|\d{5,}-\d\d-\d\d.*|\d{4}-\d\d-\d\d.* BC")


def second_digits(column: Column) -> int:
    """How many digits of a second a column keeps."""
    if column.scale is not None:
        return column.scale
    return 6 if column.system == POSTGRESQL else 9


def _clock_pattern(target: Column) -> str:
    digits = second_digits(target)
    return SURE_TIME + (rf"(?:\.\d{{0,{digits - 1}}}[1-9])?" if digits else "")


def _accept(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    clock = _clock_pattern(target)
    patterns = {
        Kind.DATE: SURE_DATE,
        Kind.TIME: clock,
        Kind.TIMESTAMP: f"{SURE_DATE} {clock}",
        Kind.TIMESTAMPTZ: rf"{SURE_DATE} {clock}\+00",
    }
    return matches(values, patterns[target.kind])


def spell_times(times: pa.Array) -> pa.StringArray:
    """The canonical text of Arrow times or timestamps, in UTC and with no zone."""
    if pa.types.is_timestamp(times.type):
        times = times.cast(pa.timestamp(times.type.unit))
    texts = times.cast(pa.string())
    return texts if times.type.unit == "s" else pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _tidy_moments(values: pa.StringArray, target: Column) -> pa.StringArray:
    clock = r"[T ](?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"
    zone = r"(?:Z|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)"
    plain = keep_matching(values, f"{SURE_DATE}(?:{clock})?").cast(pa.timestamp("us"))
    if plain.null_count:
        zoned = keep_matching(values, SURE_DATE + clock + zone).cast(pa.timestamp("us", "UTC"))
        plain = pc.coalesce(plain, zoned.cast(plain.type))
    texts = spell_times(plain)
    if target.kind is Kind.DATE:
        texts = patch(texts, pc.ends_with(texts, " 00:00:00"), lambda at: pc.utf8_slice_codeunits(at, 0, 10))
    elif target.kind is Kind.TIMESTAMPTZ:
        texts = join(texts, "+00")
    return keep(texts, _accept(texts, target))


def _fraction(digits: str | None, target: Column) -> str:
    digits = (digits or "").rstrip("0")
    if len(digits) > second_digits(target):
        reason = f"The seconds have more than the column's {second_digits(target)} digits after the point."
        raise Misfit("lost_digits", reason)
    return f".{digits}" if digits else ""


def _read_clock(found: re.Match[str]) -> time:
    return time(int(found["hour"] or 0), int(found["minute"] or 0), int(found["second"] or 0))


def _to_time(text: str, source: Column, target: Column) -> str:
    if text == "24:00:00" and target.system == POSTGRESQL:
        return text
    try:
        if found := _TIME.fullmatch(text.strip()):
            return _read_clock(found).isoformat() + _fraction(found["fraction"], target)
    except ValueError:
        pass
    raise Misfit("invalid_time", "The value is not a time of day such as 14:30:00.")


def _read_moment(text: str, target: Column) -> tuple[datetime, str]:
    """The moment in UTC to the second, and the digits of its fraction."""
    try:
        if found := _MOMENT.fullmatch(text):
            moment = datetime.combine(date.fromisoformat(found["day"]), _read_clock(found))
            offset = timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
            return moment + offset if found["sign"] == "-" else moment - offset, found["fraction"] or ""
    except (ValueError, OverflowError):
        pass
    if target.kind is Kind.DATE:
        raise Misfit("invalid_date", "The value is not a real date such as 2024-03-10.")
    raise Misfit("invalid_timestamp", "The value is not a real date and time such as 2024-03-10 14:30:00.")


def _to_moment(text: str, source: Column, target: Column) -> str:
    text = text.strip()
    if _FAR.fullmatch(text):
        if target.system == POSTGRESQL and text.endswith("infinity"):
            return text
        raise Misfit("overflow", "The date is not within the years 1 to 9999.")
    moment, fraction = _read_moment(text, target)
    if target.kind is not Kind.DATE:
        zone = "+00" if target.kind is Kind.TIMESTAMPTZ else ""
        return moment.isoformat(" ") + _fraction(fraction, target) + zone
    if moment.time() != time() or fraction.strip("0"):
        raise Misfit("lost_time", "The value has a time of day, and the column holds only dates.")
    return moment.date().isoformat()


RULES = {
    Kind.TIME: Rule(_accept, _to_time),
    **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), Rule(_accept, _to_moment, _tidy_moments)),
}
