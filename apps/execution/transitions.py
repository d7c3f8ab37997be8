"""Every change to the state of runs, nodes and locks is made inside a transition."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

ADVISORY_LOCK = 0x746F7770617468  # "towpath"
# The time is read once the lock is held. The timeout ends the session of a process that freezes holding it.
LOCKING = (
    "WITH locked AS MATERIALIZED ("
    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), pg_advisory_xact_lock(%s)"
    ") SELECT clock_timestamp() FROM locked"
)


@contextmanager
def transition() -> Iterator[datetime]:
    """A short transaction that no other transition overlaps. It gives the time on the database's clock.

    SQLite admits one writer anyway, and one advisory lock makes PostgreSQL behave alike. That caps a site at
    some hundred transitions a second, in return for which caps, queues and plans cannot race or deadlock.
    """
    with transaction.atomic():
        yield _ask_time(LOCKING, [ADVISORY_LOCK])


def read_clock() -> datetime:
    """Leases are compared on one clock, since those of several machines drift apart."""
    return _ask_time("SELECT clock_timestamp()", [])


def _ask_time(sql: str, parameters: list[int]) -> datetime:
    if connection.vendor == "sqlite":
        return timezone.now()
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        now: datetime = cursor.fetchone()[0]
    return now


def lease_from(now: datetime) -> datetime:
    return now + timedelta(seconds=settings.TOWPATH_LEASE_SECONDS)
