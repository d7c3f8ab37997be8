"""Detect whether another tool has restored an older copy of the portal's database.

Each claim advances the site's position, in the database and then in the witnesses. The database is an older
copy if it is behind a witness. It may be one if its location has changed, unless a witness shows that nothing
is missing, as after a planned switchover.
"""

import logging
from datetime import datetime
from uuid import UUID

from django.apps import apps
from django.db import OperationalError, ProgrammingError, connection
from django.db.models import QuerySet

from apps.core import broker
from apps.core.db.locks import (
    lock_site,
)
from apps.core.db.prepared import execute, prepared
from apps.execution.models import SiteState
from apps.execution.restores import witnesses
from apps.execution.restores.location import has_moved, is_standby, read_location
from apps.workflows.models import DEFAULT_AGENT

UNDEFINED_TABLE = "42P01"

logger = logging.getLogger(__name__)


def check_for_restore() -> SiteState | None:
    """Reconcile the database if it is an older copy. Returns the site's state if nothing had to be done."""
    if state := _find_current(witnesses.read_positions()):
        return state
    if not is_standby():
        recover()
    return None


def ensure_current() -> None:
    """Before a claim, recover the database if it may be an older copy."""
    if not _find_current(witnesses.read_positions()):
        recover()


def needs_reconciling() -> bool:
    """Return whether `recover` would reconcile the database. This changes nothing."""
    positions = witnesses.read_positions()
    return any(
        state.is_behind(positions)
        or (
            state.location and has_moved(state.location) and not witnesses.is_latest(state.pk, state.position)
        )
        for state in _read_state()
    )


def count_claim(now: datetime) -> None:
    """Advance the site's position, once a claim has committed and before its step begins.

    All tenants share this row, so it is written outside any transaction.
    """
    sql = f"UPDATE {SiteState._meta.db_table} SET position = position + 1, advanced_at = %s"
    for site, position in execute(f"{sql} RETURNING id, position", now):
        witnesses.record_position(UUID(str(site)), position)


@prepared
def _read_state() -> QuerySet[SiteState]:
    return SiteState.objects.all()


def _find_current(positions: dict[str, int]) -> SiteState | None:
    """Return the site's state if it is current. Read `positions` first, or they could hold a later claim."""
    try:
        states = _read_state()
    except ProgrammingError as error:
        if getattr(error.__cause__, "sqlstate", None) == UNDEFINED_TABLE:
            raise OperationalError("Its tables are missing, as they are when a restore begins.") from None
        raise
    for state in states:
        if state.location and not state.is_behind(positions) and not has_moved(state.location):
            return state
    return None


def recover() -> None:
    """Reconcile the database, or record its location if it is known to lack nothing."""
    # Every command checks for a restore, and need not wait for these.
    from apps.execution.restores.reconcile import ADVICE, reconcile
    from apps.execution.worker import queue

    if not connection.in_atomic_block:
        connection.close()  # It may still lead to a SQLite file that has been replaced.
    positions = witnesses.read_positions()
    with lock_site() as now:
        if _find_current(positions):
            return
        _require_whole_database()
        if (state := SiteState.objects.first()) is None:
            SiteState.objects.create(location=read_location(), advanced_at=now)
            return
        if state.is_behind(positions):
            finding = "is an older copy: work was done that it does not show"
        elif not state.location or witnesses.is_latest(state.pk, state.position):
            SiteState.objects.update(location=read_location())
            return
        else:
            finding = "has been restored, copied or moved, and may lack later work"
        notes = reconcile()
    logger.warning("The portal's database %s. It has been reconciled. %s", finding, ADVICE)
    for note in notes:
        logger.warning(note)
    broker.send("refresh_watermarks", queue.EXPORT_QUEUE, DEFAULT_AGENT, 1)


def _require_whole_database() -> None:
    """Raise while pg_restore is running. It fills one table after another, and adds foreign keys last."""
    if connection.vendor == "sqlite":
        return
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT relname, attname FROM pg_constraint JOIN pg_class ON pg_class.oid = conrelid "
            "JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1] "
            "WHERE contype IN ('f', 'p') AND pg_table_is_visible(conrelid)"
        )
        present = set(cursor.fetchall())
    keys = [
        (model._meta.db_table, field.column)
        for model in apps.get_models()
        for field in model._meta.local_fields
        if model._meta.managed and getattr(field, "db_constraint", False)
    ]
    for table, column in [*keys, (SiteState._meta.db_table, "id")]:
        if (table, column) not in present:
            raise OperationalError(
                f"It is still being restored: the key on {table}.{column} is missing. "
                "If the restore has ended, look at its errors, and then run `towpath reconcile`."
            )
