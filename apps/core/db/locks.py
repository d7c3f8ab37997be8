"""Locks in the portal's own database. Each lasts for one short transaction, and yields the database's time.

Take them in this order: the site, a tenant, its dispatch or one of its runs, and tables by their keys.
They are PostgreSQL's advisory locks. SQLite admits one writer at a time, and needs none.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime
from enum import IntEnum
from functools import cache, wraps
from itertools import groupby
from typing import NamedTuple, ParamSpec, TypeVar

from django.db import OperationalError, connection, transaction
from django.utils import timezone

from apps.core.db import outages
from apps.core.db.prepared import execute

LOCK_NOT_AVAILABLE = "55P03"
# A process that freezes while it holds a lock loses its session after this long.
IDLE_SECONDS = 10
# One that freezes while it waits leaves the queue, or a frozen worker's processes would hold it in turn.
QUEUE_SECONDS = 2.0
# How long a statement may wait for a row once the locks are held, unless the caller limits its wait.
ROW_SECONDS = 10
# How long a process that serves every tenant, such as the scheduler, waits for one of them.
BRIEF_SECONDS = 0.1
MAX_ATTEMPTS = 5

P = ParamSpec("P")
T = TypeVar("T")
Lock = AbstractContextManager[datetime]


class Busy(Exception):
    """Another transaction held the lock for all of the time that the caller would wait."""


class Space(IntEnum):
    """The first byte of a key. The other seven say which tenant, run or table."""

    SITE = 0x70
    TENANT = 0x71
    DISPATCH = 0x72
    RUN = 0x73
    TABLE = 0x74
    ALERTS = 0x75
    ROLLUPS = 0x76
    MIGRATIONS = 0x77
    ACCOUNTS = 0x78
    PROVISION = 0x7F

    def key(self, number: int = 0, *, shared: bool = False) -> "Key":
        return Key(self << 56 | number, shared)


class Key(NamedTuple):
    number: int
    is_shared: bool


ANY_WORK = Space.SITE.key(shared=True)
_held: ContextVar[frozenset[Key]] = ContextVar("held", default=frozenset())


def lock_site() -> Lock:
    """Block changes to every tenant's runs, as is needed to reconcile a restored database."""
    return lock([Space.SITE.key()])


def lock_tenant(tenant_id: int, *, wait: float | None = None) -> Lock:
    """Lock a tenant for a change that concerns several of its runs, such as a start, restart or reset."""
    return lock([ANY_WORK, Space.TENANT.key(tenant_id)], wait=wait)


def lock_run(tenant_id: int, run_id: int, *, tables: Iterable[str] = (), wait: float | None = None) -> Lock:
    """Lock one run to plan, finish or stop it, while the tenant's other runs go on.

    `tables` are the hexadecimal keys of the table queues that one of its nodes is about to join.
    """
    queues = sorted({Space.TABLE.key(int(table[:14], 16)) for table in tables})
    tenant = Space.TENANT.key(tenant_id, shared=True)
    return lock([ANY_WORK, tenant, Space.RUN.key(run_id), *queues], wait=wait)


def lock_dispatch(tenant_id: int, *, wait: float) -> Lock:
    """Lock a tenant's claims, to count its running nodes and claim one more."""
    return lock(
        [ANY_WORK, Space.TENANT.key(tenant_id, shared=True), Space.DISPATCH.key(tenant_id)], wait=wait
    )


def lock_alerts() -> Lock:
    return lock([Space.ALERTS.key()])


def lock_accounts() -> None:
    """Keep others from taking a username or an email address, until the caller's transaction ends."""
    if connection.vendor != "sqlite":
        execute("SELECT pg_advisory_xact_lock(%s)", Space.ACCOUNTS.key().number)


@contextmanager
def lock(keys: Sequence[Key], *, wait: float | None = None, idle: int = IDLE_SECONDS) -> Iterator[datetime]:
    """Open a transaction that holds these keys, and yield the database's time.

    With `wait`, roll back and raise Busy if a key, or a row that the block writes, stays locked that long.
    """
    held = _held.get()
    for key in keys:
        if not key.is_shared and key not in held and key._replace(is_shared=True) in held:
            raise RuntimeError("A shared lock cannot become exclusive: two that tried would deadlock.")
    while True:
        now = None
        try:
            with transaction.atomic():
                if now := _acquire(keys, wait, idle):
                    token = _held.set(held.union(keys))
                    try:
                        yield now
                    finally:
                        _held.reset(token)
                    return
                transaction.set_rollback(True)
        except OperationalError as error:
            if getattr(error.__cause__, "sqlstate", None) != LOCK_NOT_AVAILABLE or (now and wait is None):
                raise
        if wait is not None:
            raise Busy


def retry_on_deadlock(service: Callable[P, T]) -> Callable[P, T]:
    """Call a function again if the database rolls its transaction back for a deadlock or a lock's timeout."""

    @wraps(service)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        for attempt in range(1, MAX_ATTEMPTS):
            try:
                return service(*arguments, **keywords)
            except OperationalError as error:
                if connection.in_atomic_block or not outages.is_contention(error):
                    raise
            time.sleep(attempt * BRIEF_SECONDS)
        return service(*arguments, **keywords)

    return call


def database_now() -> datetime:
    """Return the database's time. Leases are compared on it, since machines' clocks drift apart."""
    if connection.vendor == "sqlite":
        return timezone.now()
    with connection.cursor() as cursor:
        now: datetime = cursor.execute("SELECT clock_timestamp()").fetchone()[0]
    return now


def _acquire(keys: Sequence[Key], wait: float | None, idle: int) -> datetime | None:
    """Return the time at which the last key was granted, or None if `wait` is 0 and one is taken."""
    if connection.vendor == "sqlite":
        return timezone.now()
    # A connection keeps each statement that it has prepared, so the number of keys must not be in the text.
    groups = [(mode, [key.number for key in some]) for mode, some in groupby(keys, lambda key: key.is_shared)]
    sql = _write_sql(tuple(is_shared for is_shared, _ in groups), is_try=wait == 0)
    waits = (QUEUE_SECONDS, ROW_SECONDS) if wait is None else (wait or BRIEF_SECONDS,) * 2
    for_keys, for_rows = (f"{round(1000 * seconds)}ms" for seconds in waits)
    rows = execute(sql, f"{idle}s", for_keys, *(numbers for _, numbers in groups), for_rows)
    return rows[0][0] if rows else None


@cache
def _write_sql(are_shared: tuple[bool, ...], *, is_try: bool) -> str:
    """Build one statement that takes lists of keys. Each part reads the one before, which fixes the order."""
    parts = [
        "s0 AS MATERIALIZED (SELECT set_config('idle_in_transaction_session_timeout', %s, true), "
        "set_config('lock_timeout', %s, true), true AS granted)"
    ]
    for at, is_shared in enumerate(are_shared):
        call = f"pg_{'try_' * is_try}advisory_xact_lock{'_shared' * is_shared}(key)"
        granted = call if is_try else f"{call} IS NOT NULL"
        parts.append(
            f"s{at + 1} AS MATERIALIZED (SELECT bool_and({granted}) AS granted "
            f"FROM s{at}, unnest(CAST(%s AS bigint[])) AS key WHERE granted)"
        )
    return (
        f"WITH {', '.join(parts)} SELECT clock_timestamp(), set_config('lock_timeout', %s, true) "
        f"FROM s{len(are_shared)} WHERE granted"
    )
