"""Every change to the state of runs, nodes and locks is made inside a transition."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.db import OperationalError, connection, transaction
from django.utils import timezone

ADVISORY_LOCK = 0x746F7770617468  # "towpath"
LOCK_NOT_AVAILABLE = "55P03"
# A process that freezes while it holds the lock loses its session after 10 s. One that freezes while it waits
# drops out of the queue after 2 s, or each process of a frozen worker would hold the site up in turn.
LOCKING = """
    WITH limited AS MATERIALIZED (
        SELECT set_config('idle_in_transaction_session_timeout', '10s', true),
            set_config('lock_timeout', '2s', true)
    ), locked AS MATERIALIZED (SELECT pg_advisory_xact_lock(%s) FROM limited)
    SELECT clock_timestamp(), set_config('lock_timeout', NULL, true) FROM locked
"""


@contextmanager
def transition() -> Iterator[datetime]:
    """A short transaction that no other transition overlaps. It gives the time on the database's clock.

    SQLite admits one writer anyway, and one advisory lock makes PostgreSQL behave alike. That caps a site at
    some hundred transitions a second, in return for which caps, queues and plans cannot race or deadlock.
    """
    while True:
        with transaction.atomic():
            if now := _take_turn():
                yield now
                return
            transaction.set_rollback(True)


def database_now() -> datetime:
    """Leases are compared on one clock, since those of several machines drift apart."""
    return _ask_time("SELECT clock_timestamp()")


def lease_from(now: datetime) -> datetime:
    return now + timedelta(seconds=settings.TOWPATH_LEASE_SECONDS)


def _take_turn() -> datetime | None:
    """The time at which the lock was granted, or None if it must be asked for again."""
    try:
        return _ask_time(LOCKING, ADVISORY_LOCK)
    except OperationalError as error:
        if getattr(error.__cause__, "sqlstate", None) == LOCK_NOT_AVAILABLE:
            return None
        raise


def _ask_time(sql: str, *parameters: int) -> datetime:
    if connection.vendor == "sqlite":
        return timezone.now()
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        now: datetime = cursor.fetchone()[0]
    return now
