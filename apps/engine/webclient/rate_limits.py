"""Waits for a service that says it is busy."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

from apps.engine.monitor import Monitor

BUSY_STATUSES = (429, 503)
MAX_WAITS = 8
MAX_WAIT_SECONDS = 900  # in all
TOO_LONG = (
    f"for longer than Towpath waits ({MAX_WAITS} times and {MAX_WAIT_SECONDS // 60} minutes). Run again later"
)


class Backoff:
    """The waits of one request."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.waits, self.waited = monitor, 0, 0.0

    def wait(self, response: httpx.Response, event: str) -> bool:
        """Log the event and wait, or return False if that would pass the limits."""
        seconds = _read_retry_after(response.headers.get("Retry-After", ""), 2.0**self.waits)
        self.waits, self.waited = self.waits + 1, self.waited + seconds
        if self.waits > MAX_WAITS or self.waited > MAX_WAIT_SECONDS:
            return False
        self.monitor.log(f"{event}. Trying again in {seconds:g} s.")
        self.monitor.stopped.wait(seconds)
        self.monitor.check()
        return True


def _read_retry_after(text: str, default: float) -> float:
    """Return the seconds to wait for a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError):
        return seconds if (seconds := float(text)) >= 0 else default
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        wait = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)
        # The two clocks may differ, so a date in the past is no reason to retry at once.
        return max(math.ceil(wait.total_seconds()), default)
    return default
