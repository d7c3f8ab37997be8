"""Excel stores a date or a time as a number of days. Only the cell's number format says that it is one."""

import re
from datetime import datetime, timedelta
from enum import IntEnum, auto
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.formats.read.source import Origin
from apps.engine.values.arrays import join, map_distinct, patch, splice
from apps.engine.values.times import format_times

DAY_MILLISECONDS = 86_400_000
# Under a format that shows only the time, fewer days than this are a sum of hours, and more are a date.
MAX_DURATION_DAYS = 366
# Excel counts a 29 February 1900, which did not exist.
FALSE_LEAP_DAY = 60
_EPOCH_1900, _EPOCH_1904 = np.datetime64("1899-12-30", "ms"), np.datetime64("1904-01-01", "ms")
_LAST_DAY = np.datetime64("9999-12-31T23:59:59.999")
# The milliseconds of many more days than this overflow 64 bits.
MAX_DAYS = 10**11


class FormatKind(IntEnum):
    NUMBER = auto()
    DATE = auto()
    DATE_AND_TIME = auto()
    TIME = auto()
    DURATION = auto()


# From 27 to 36 and from 50 to 58 they are East Asian, and from 71 on Thai.
BUILT_IN_FORMATS = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), 36, *range(50, 55), 57, 58], FormatKind.DATE),
    **dict.fromkeys([*range(71, 75), 81], FormatKind.DATE),
    **dict.fromkeys([22, 77], FormatKind.DATE_AND_TIME),
    **dict.fromkeys([*range(18, 22), *range(32, 36), 45, 47, 55, 56, 75, 76, 78, 80], FormatKind.TIME),
    **dict.fromkeys([46, 79], FormatKind.DURATION),
}
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?!h+]|m+]|s+])[^][]*]|general|standard|am/pm|a/p')
# Fractions of a second, and fixed parts of a time, as in hh:00 and hh:mm+00:00.
_TIME_ZEROS = re.compile(r"(?<=s)[.,]0+(\+0+)?|(?<!0)0*+(:0+)+([.,]0+)?|(?<=[ms]\+)0+")


def _keep_colon(literal: re.Match[str]) -> str:
    return ":" if literal[0] in ("\\:", '":"') else ""


def read_format(code: str) -> FormatKind:
    sections = _LITERALS.sub(_keep_colon, code.lower()).split(";")
    letters = next(filter(None, sections), "")
    if re.search(r"\[[hms]+]", letters):
        return FormatKind.DURATION
    if re.search(r"[0#?]", _TIME_ZEROS.sub("", letters)):
        return FormatKind.NUMBER
    has_time = bool(re.search("[hs]", letters))
    if re.search("[yd]|mmm|aaa|ge|^e+$", letters) or ("m" in letters and not has_time):
        return FormatKind.DATE_AND_TIME if has_time else FormatKind.DATE
    return FormatKind.TIME if has_time else FormatKind.NUMBER


def format_serials(
    serials: NDArray[np.float64], shown: FormatKind, *, from_1904: bool
) -> tuple[pa.StringArray, NDArray[np.intp]]:
    """Format serial dates to the millisecond, as Excel does. Finer digits are float rounding error."""
    milliseconds = _count_milliseconds(serials)
    near = milliseconds.clip(-MAX_DAYS * DAY_MILLISECONDS, MAX_DAYS * DAY_MILLISECONDS).astype(np.int64)
    days = near // DAY_MILLISECONDS
    is_duration = (shown is FormatKind.DURATION) | ((shown is FormatKind.TIME) & (days < MAX_DURATION_DAYS))
    is_false = np.zeros(len(days), np.bool_)
    if from_1904:
        moments = _EPOCH_1904 + near
    else:
        moments = _EPOCH_1900 + near + DAY_MILLISECONDS * (days < FALSE_LEAP_DAY)
        is_duration |= (shown is FormatKind.DATE_AND_TIME) & (days == 0)
        is_false = ~is_duration & ((days == 0) | (days == FALSE_LEAP_DAY))
    # Programs disagree on which day a negative number is, and Excel shows none.
    is_far = ~is_duration & ((days < 0) | (moments > _LAST_DAY))
    texts = _format_timestamps(pa.array(moments, mask=is_duration | is_far))
    if texts.null_count or is_false.any():
        texts = splice(texts, pa.array(is_duration), _format_durations(milliseconds[is_duration]))
        false_days = pc.if_else(days[is_false] > 0, "1900-02-29", "1900-01-00")
        texts = splice(texts, pa.array(is_false), false_days)
        texts = splice(texts, pa.array(is_far), pa.array(map(repr, serials[is_far].tolist()), pa.string()))
    return texts, np.where(is_false | is_far, Origin.NO_DATE, Origin.EXACT)


def _count_milliseconds(serials: NDArray[np.float64]) -> NDArray[np.int64]:
    fractions, days = np.modf(serials)
    scaled = fractions * DAY_MILLISECONDS
    rounded = np.rint(scaled)
    # The product is itself rounded, which can mislead only where it lands on a half.
    for index in np.flatnonzero(np.abs(scaled - rounded) == 0.5):
        rounded[index] = (2 * Fraction(fractions[index]) * DAY_MILLISECONDS + 1) // 2
    is_vast = np.abs(days).max(initial=0) > MAX_DAYS
    whole = np.array([*map(int, days)], object) if is_vast else days.astype(np.int64)
    return np.asarray(whole * DAY_MILLISECONDS + rounded.astype(np.int64))


def format_iso(values: pa.StringArray) -> tuple[pa.StringArray, NDArray[np.intp]]:
    """Format date cells that are stored as ISO 8601 text, as in Strict Open XML."""
    values = pc.utf8_trim_whitespace(values)
    moments = map_distinct(values, _read_iso).cast(pa.timestamp("ms"))
    is_time = pc.and_(moments.is_valid(), pc.not_equal(pc.utf8_slice_codeunits(values, 4, 5), "-"))
    times = _format_durations(np.asarray(moments.filter(is_time).cast(pa.int64())))
    texts = pc.coalesce(splice(_format_timestamps(moments), is_time, times), values)
    return texts, np.where(moments.is_valid(), Origin.EXACT, Origin.WRITTEN)


def _read_iso(text: str) -> str | None:
    try:
        moment = datetime.fromisoformat(text if text[4:5] == "-" else f"1970-01-01T{text.removeprefix('T')}")
        moment += timedelta(microseconds=round(moment.microsecond, -3) - moment.microsecond)
    except (ValueError, OverflowError):
        return None
    return None if moment.tzinfo else moment.isoformat(timespec="milliseconds")


def _format_durations(milliseconds: NDArray[np.int64]) -> pa.StringArray:
    hours, rest = np.abs(milliseconds) // 3_600_000, np.abs(milliseconds) % 3_600_000
    minutes = pc.utf8_slice_codeunits(format_times(pa.array(rest.astype(np.int32), pa.time32("ms"))), 2)
    signs = pc.if_else(pa.array(milliseconds < 0), "-", "")
    return join(signs, pc.ascii_lpad(pa.array(hours.astype(str), pa.string()), 2, "0"), minutes)


def _format_timestamps(moments: pa.TimestampArray) -> pa.StringArray:
    days = moments.cast(pa.date32())
    if pc.equal(days, moments).true_count == len(moments):
        return days.cast(pa.string())
    texts = format_times(moments)
    return patch(texts, pc.equal(days, moments), lambda some: pc.utf8_slice_codeunits(some, 0, 10))
