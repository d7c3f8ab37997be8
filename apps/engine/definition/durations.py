"""Reads a length of time, wherever a definition takes one."""

import re
from decimal import Decimal

DAY_SECONDS = 86_400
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


def parse_seconds(text: str) -> Decimal | None:
    """None unless it is amounts with their units, such as 90s, 1.5h or 1 hour 30 min."""
    text = text.strip()
    # A lone capital M may mean months.
    if not text or _PART.sub("", text) or text.endswith("M"):
        return None
    return sum((Decimal(amount) * _measure(unit) for amount, unit in _PART.findall(text)), Decimal())


def _measure(unit: str) -> Decimal:
    return next(seconds for spellings, seconds in _UNITS.items() if re.fullmatch(spellings, unit.lower()))
