"""Parses every duration in a definition: timeouts and delays, schedule intervals and lookbacks."""

import re
from datetime import time, timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator

from apps.engine.definition.base import validate_with

DAY_SECONDS = 86_400
MAX_DURATION_DAYS = 30
MAX_INTERVAL_DAYS = 366
MAX_AGE_DAYS = 800
_UNITS = {
    "ms|msecs?|milliseconds?": Decimal("0.001"),
    "s|secs?|seconds?": Decimal(1),
    "m|mins?|minutes?": Decimal(60),
    "h|hrs?|hours?": Decimal(3600),
    "d|days?": Decimal(DAY_SECONDS),
    "w|weeks?": Decimal(7 * DAY_SECONDS),
}
_PART = re.compile(
    rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_UNITS)})(?![a-z]) ?", re.IGNORECASE | re.ASCII
)


def _parse_seconds(text: str, advice: str) -> Decimal:
    """Add up amounts with units, such as 90s, 1.5h or 1 hour 30 min, or raise ValueError with the advice."""
    text = text.strip()
    # A lone capital M may mean months.
    if not text or _PART.sub("", text) or text.endswith("M"):
        raise ValueError(advice)
    return sum((Decimal(amount) * _measure(unit) for amount, unit in _PART.findall(text)), Decimal())


def _measure(unit: str) -> Decimal:
    return next(seconds for pattern, seconds in _UNITS.items() if re.fullmatch(pattern, unit.lower()))


def to_seconds(duration: str) -> float:
    return float(
        _parse_seconds(duration, "Write a length of time with its unit, such as 30s, 15m, 2h or 1d.")
    )


def parse_interval(text: str) -> int:
    """Return a schedule's interval in seconds."""
    advice = "Write a number and a unit, such as 30s, 15m, 1h30m or 1d. For months, use `cron`."
    seconds = _parse_seconds(text, advice)
    if seconds % 1 or not 1 <= seconds <= MAX_INTERVAL_DAYS * DAY_SECONDS:
        raise ValueError(f"An interval is from 1 second to {MAX_INTERVAL_DAYS} days, in whole seconds.")
    return int(seconds)


def parse_age(text: str) -> timedelta:
    """Return the greatest age that data may have."""
    seconds = _parse_seconds(text, "Write a number and a unit, such as 90m, 26h or 8d.")
    if not 1 <= seconds <= MAX_AGE_DAYS * DAY_SECONDS:
        raise ValueError(f"An age is from 1 second to {MAX_AGE_DAYS} days.")
    return timedelta(seconds=float(seconds))


def parse_time_of_day(text: str) -> time:
    if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", text):
        raise ValueError('Give a time on the 24-hour clock, in quotes, such as "06:30".')
    hour, minute = map(int, text.split(":"))
    return time(hour, minute)


def parse_lookback(text: str) -> tuple[Decimal, bool]:
    """Return a lookback's amount, and whether that is in seconds rather than a plain number."""
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,9})?", text.strip()):
        return Decimal(text), False
    advice = "Write a length of time such as 10m, 2h or 3d, or a number of ids such as 1000."
    return _parse_seconds(text, advice), True


def _check_duration(text: str) -> str:
    if to_seconds(text) > MAX_DURATION_DAYS * DAY_SECONDS:
        raise ValueError(f"A length of time may be {MAX_DURATION_DAYS} days at most.")
    return text


Duration = Annotated[str, AfterValidator(_check_duration)]
Lookback = Annotated[str, validate_with(parse_lookback)]
