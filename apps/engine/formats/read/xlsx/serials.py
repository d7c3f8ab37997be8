"""Excel stores a date or a time as a number of days. Only the cell's number format says that it is one."""

import re
from datetime import datetime, timedelta
from enum import IntEnum, auto

from apps.engine.formats.read.source import Origin

DAY_MILLISECONDS = 86_400_000
# Under a format that shows only the time, fewer days than this are a sum of hours, and more are a date.
MAX_DURATION_DAYS = 366
# Excel counts a 29 February 1900, which did not exist.
FALSE_LEAP_DAY = 60
_EPOCH_1900, _EPOCH_1904 = datetime(1899, 12, 30), datetime(1904, 1, 1)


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


def format_serial(serial: float, shown: FormatKind, *, from_1904: bool) -> tuple[str, Origin]:
    """Format a serial date to the millisecond, as Excel does. Finer digits are float rounding error."""
    numerator, denominator = serial.as_integer_ratio()
    milliseconds = (2 * numerator * DAY_MILLISECONDS + denominator) // (2 * denominator)
    days = milliseconds // DAY_MILLISECONDS
    if shown is FormatKind.DURATION or (shown is FormatKind.TIME and days < MAX_DURATION_DAYS):
        return _format_duration(milliseconds), Origin.EXACT
    if days < 0:
        # Programs disagree on which day a negative number is, and Excel shows none.
        return repr(serial), Origin.NO_DATE
    if not from_1904 and days == 0 and shown is FormatKind.DATE_AND_TIME:
        return _format_duration(milliseconds), Origin.EXACT
    if not from_1904 and days in (0, FALSE_LEAP_DAY):
        return "1900-02-29" if days else "1900-01-00", Origin.NO_DATE
    epoch = _EPOCH_1904 if from_1904 else _EPOCH_1900 + timedelta(days=days < FALSE_LEAP_DAY)
    try:
        return _format_timestamp(epoch + timedelta(milliseconds=milliseconds)), Origin.EXACT
    except OverflowError:
        return repr(serial), Origin.NO_DATE


def format_iso(text: str) -> tuple[str, Origin]:
    """Format a date cell that is stored as ISO 8601 text, as in Strict Open XML."""
    has_day = text[4:5] == "-"
    try:
        moment = datetime.fromisoformat(text if has_day else f"2000-01-01T{text.removeprefix('T')}")
        moment += timedelta(microseconds=round(moment.microsecond, -3) - moment.microsecond)
    except (ValueError, OverflowError):
        return text, Origin.WRITTEN
    if moment.tzinfo:
        return text, Origin.WRITTEN
    if has_day:
        return _format_timestamp(moment), Origin.EXACT
    return _format_duration((moment - datetime(2000, 1, 1)) // timedelta(milliseconds=1)), Origin.EXACT


def _format_duration(milliseconds: int) -> str:
    seconds, rest = divmod(abs(milliseconds), 1000)
    sign, fraction = "-" if milliseconds < 0 else "", f".{rest:03}".rstrip("0.")
    return f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"


def _format_timestamp(moment: datetime) -> str:
    text = moment.isoformat(" ")
    return text.rstrip("0") if moment.microsecond else text.removesuffix(" 00:00:00")
