"""Casts to dates, times and timestamps.

No session time zone is used. A value with an offset is converted to UTC, and one without is taken as UTC.
"""

import re
from datetime import date, datetime, time, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import join, keep, keep_matching, matches, patch
from apps.engine.values.rules import POSTGRESQL, CastError, Rule

# Every match is a real day. Leap days and far years are rare enough to be left to Python.
VALID_DATE = (
    r"[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
VALID_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d"

_TIME_OF_DAY = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
_ZONE = r"(?:Z|UTC|GMT|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?)"
_TIME = re.compile(_TIME_OF_DAY, re.ASCII)
_TIMESTAMP = re.compile(
    rf"(?P<day>\d{{4}}-\d\d-\d\d)(?:[T ]{_TIME_OF_DAY} ?{_ZONE}?)?", re.ASCII | re.IGNORECASE
)
_FAR = re.compile(r"-?infinity|\d{5,}-\d\d-\d\d.*|\d{4}-\d\d-\d\d.* BC")


def second_digits(column: Column) -> int:
    """Return how many fractional digits of a second a column keeps."""
    if column.scale is not None:
        return column.scale
    return 6 if column.system == POSTGRESQL else 9


def _time_pattern(target: Column) -> str:
    digits = second_digits(target)
    return VALID_TIME + (rf"(?:\.\d{{0,{digits - 1}}}[1-9])?" if digits else "")


def _accept(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    time_pattern = _time_pattern(target)
    patterns = {
        Kind.DATE: VALID_DATE,
        Kind.TIME: time_pattern,
        Kind.TIMESTAMP: f"{VALID_DATE} {time_pattern}",
        Kind.TIMESTAMPTZ: rf"{VALID_DATE} {time_pattern}\+00",
    }
    return matches(values, patterns[target.kind])


def format_times(times: pa.Array) -> pa.StringArray:
    """Return the canonical text of Arrow times or timestamps, in UTC and with no zone."""
    if pa.types.is_timestamp(times.type):
        times = times.cast(pa.timestamp(times.type.unit))
    texts = times.cast(pa.string())
    return texts if times.type.unit == "s" else pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _normalize_timestamps(values: pa.StringArray, target: Column) -> pa.StringArray:
    time_pattern = r"[T ](?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"
    zone = r"(?:Z|[+-](?:0\d|1[0-4])(?::?[0-5]\d)?)"
    plain = keep_matching(values, f"{VALID_DATE}(?:{time_pattern})?").cast(pa.timestamp("us"))
    if plain.null_count:
        zoned = keep_matching(values, VALID_DATE + time_pattern + zone).cast(pa.timestamp("us", "UTC"))
        plain = pc.coalesce(plain, zoned.cast(plain.type))
    texts = format_times(plain)
    if target.kind is Kind.DATE:
        texts = patch(texts, pc.ends_with(texts, " 00:00:00"), lambda at: pc.utf8_slice_codeunits(at, 0, 10))
    elif target.kind is Kind.TIMESTAMPTZ:
        texts = join(texts, "+00")
    return keep(texts, _accept(texts, target))


def _fraction(digits: str | None, target: Column) -> str:
    digits = (digits or "").rstrip("0")
    if len(digits) > second_digits(target):
        reason = f"The seconds have more than the column's {second_digits(target)} digits after the point."
        raise CastError("lost_digits", reason)
    return f".{digits}" if digits else ""


def _parse_time(found: re.Match[str]) -> time:
    return time(int(found["hour"] or 0), int(found["minute"] or 0), int(found["second"] or 0))


def _to_time(text: str, source: Column, target: Column) -> str:
    if text == "24:00:00" and target.system == POSTGRESQL:
        return text
    try:
        if found := _TIME.fullmatch(text.strip()):
            return _parse_time(found).isoformat() + _fraction(found["fraction"], target)
    except ValueError:
        pass
    raise CastError("invalid_time", "The value is not a time of day such as 14:30:00.")


def _parse_timestamp(text: str, target: Column) -> tuple[datetime, str]:
    """Return the timestamp in UTC to the second, and the digits of its fraction."""
    try:
        if found := _TIMESTAMP.fullmatch(text):
            timestamp = datetime.combine(date.fromisoformat(found["day"]), _parse_time(found))
            offset = timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
            return timestamp + offset if found["sign"] == "-" else timestamp - offset, found["fraction"] or ""
    except (ValueError, OverflowError):
        pass
    if target.kind is Kind.DATE:
        raise CastError("invalid_date", "The value is not a real date such as 2024-03-10.")
    raise CastError("invalid_timestamp", "The value is not a real date and time such as 2024-03-10 14:30:00.")


def _to_timestamp(text: str, source: Column, target: Column) -> str:
    text = text.strip()
    if _FAR.fullmatch(text):
        if target.system == POSTGRESQL and text.endswith("infinity"):
            return text
        raise CastError("overflow", "The date is not within the years 1 to 9999.")
    timestamp, fraction = _parse_timestamp(text, target)
    if target.kind is not Kind.DATE:
        zone = "+00" if target.kind is Kind.TIMESTAMPTZ else ""
        return timestamp.isoformat(" ") + _fraction(fraction, target) + zone
    if timestamp.time() != time() or fraction.strip("0"):
        raise CastError("lost_time", "The value has a time of day, and the column holds only dates.")
    return timestamp.date().isoformat()


RULES = {
    Kind.TIME: Rule(_accept, _to_time),
    **dict.fromkeys(
        (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), Rule(_accept, _to_timestamp, _normalize_timestamps)
    ),
}
