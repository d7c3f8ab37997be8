"""Every change to the state of runs, nodes and locks is made inside a transition."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

ADVISORY_LOCK = 0x746F7770617468  # "towpath"


@contextmanager
def transition() -> Iterator[datetime]:
    """A short transaction that no other transition overlaps. It gives the time on the database's clock.

    SQLite admits one writer anyway, and one advisory lock makes PostgreSQL behave alike. That caps a site at
    some hundred transitions a second, in return for which caps, queues and plans cannot race or deadlock.
    """
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                # The timeout ends the session of a process that freezes while it holds the lock.
                cursor.execute(
                    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), "
                    "pg_advisory_xact_lock(%s)",
                    [ADVISORY_LOCK],
                )
        yield read_clock()


def read_clock() -> datetime:
    """Leases are compared on one clock, since those of several machines drift apart."""
    if connection.vendor == "sqlite":
        return timezone.now()
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now


def lease_from(now: datetime) -> datetime:
    return now + timedelta(seconds=settings.TOWPATH_LEASE_SECONDS)
