"""Classify and survive errors while the portal's database is down, restarting or full."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from django.conf import settings
from django.db import InterfaceError, InternalError, OperationalError, connection, transaction

# PostgreSQL gives the last for a session that it ended as idle, and once it has become a standby.
ERRORS = (OperationalError, InterfaceError, InternalError)
OUTAGE_CODES = (
    *("08", "53", "57P", "25P03", "25006"),  # a lost connection, no room, a restart, and those two
    *("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY"),
)
CONTENTION_CODES = ("40", "55P03", "57014")  # a deadlock, and the timeouts for a lock and a statement
QUIET_SECONDS = 30
RETRY_SECONDS = 0.25

T = TypeVar("T")
logger = logging.getLogger(__name__)
_logged_at = -math.inf


def is_outage(error: BaseException) -> bool:
    """Whether the database is unavailable. The drivers raise the same classes for one bad query."""
    return _has_code(error, OUTAGE_CODES)


def is_contention(error: BaseException) -> bool:
    """Whether the transaction was rolled back because others were in its way."""
    return _has_code(error, CONTENTION_CODES) and not is_outage(error)


def is_temporary(error: BaseException) -> bool:
    """Whether the portal's database may take the same transaction later."""
    return _has_code(error, OUTAGE_CODES + CONTENTION_CODES)


def _has_code(error: BaseException, codes: tuple[str, ...]) -> bool:
    if not isinstance(error, ERRORS):
        return False
    code = getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "sqlite_errorname", None)
    return code is None or code.startswith(codes)


@contextmanager
def contained(task: str) -> Iterator[None]:
    """Log an error and go on, so that one tenant's row cannot stop a loop over all of them.

    A temporary error of the portal's database is raised. Inside a transaction, add a savepoint.
    """
    try:
        yield
    except Exception as error:
        if is_temporary(error):
            raise
        logger.exception("Towpath could not %s", task)


def note(error: BaseException) -> None:
    """Log a database error, though an outage only now and then, and have the next query reconnect."""
    global _logged_at
    if not is_outage(error):
        logger.error("The portal's database refused a query.", exc_info=error)
    elif time.monotonic() - _logged_at > QUIET_SECONDS:
        _logged_at = time.monotonic()
        cause = str(error).partition("\n")[0].rstrip(".")
        logger.warning("The portal's database cannot be used, so work waits until it can: %s.", cause)
    if not connection.in_atomic_block:
        connection.close()


def after_commit(work: Callable[[], object]) -> None:
    """Call `work` after the commit. An error is only logged, since the scheduler repeats the work."""

    def attempt() -> None:
        try:
            with contained("follow up a commit"):
                work()
        except ERRORS as error:
            note(error)

    transaction.on_commit(attempt)


def persist(attempt: Callable[[], T]) -> T:
    """Repeat a transaction for up to a lease. It must cope with an earlier try having committed."""
    deadline = time.monotonic() + settings.TOWPATH_LEASE_SECONDS
    while True:
        try:
            return attempt()
        except ERRORS as error:
            if not is_temporary(error) or connection.in_atomic_block or time.monotonic() > deadline:
                raise
            note(error)
        time.sleep(RETRY_SECONDS)
