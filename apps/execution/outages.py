"""Living through a time in which the portal's database is down, restarting or full."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from django.conf import settings
from django.db import InterfaceError, InternalError, OperationalError, connection

# PostgreSQL gives the last for a session that it ended as idle, and once it has become a standby.
ERRORS = (OperationalError, InterfaceError, InternalError)
QUIET_SECONDS = 30
RETRY_SECONDS = 0.25

T = TypeVar("T")
logger = logging.getLogger(__name__)
_logged_at = -math.inf


def describe(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def note(error: BaseException) -> None:
    """Log it, unless this process has just done so, and have the next query connect afresh."""
    global _logged_at
    if time.monotonic() - _logged_at > QUIET_SECONDS:
        _logged_at = time.monotonic()
        logger.warning(
            "The portal's database cannot be used, so work waits until it can: %s.", describe(error)
        )
    if not connection.in_atomic_block:
        connection.close()


def persist(transaction: Callable[[], T]) -> T:
    """Repeat a transaction for up to a lease. It must cope with an earlier try having committed."""
    deadline = time.monotonic() + settings.TOWPATH_LEASE_SECONDS
    while True:
        try:
            return transaction()
        except ERRORS as error:
            if connection.in_atomic_block or time.monotonic() > deadline:
                raise
            note(error)
        time.sleep(RETRY_SECONDS)
