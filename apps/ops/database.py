"""Migrate the portal's database."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.backends.utils import CursorWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Model

from apps.core.db.locks import Space

LOCK_POLL_SECONDS = 0.2


def is_embedded() -> bool:
    return connection.vendor == "sqlite"


def has_table(model: type[Model]) -> bool:
    return model._meta.db_table in connection.introspection.table_names()


def count_pending_migrations() -> int:
    executor = MigrationExecutor(connection)
    return len(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def migrate() -> int:
    """Apply the pending migrations and return their number. Concurrent callers wait for a lock."""
    with migration_lock():
        if pending := count_pending_migrations():
            apply_migrations()
    return pending


def apply_migrations() -> None:
    """Migrate, and keep each table's last id: SQLite forgets it on a rebuild, and would reuse ids."""
    last_ids = []
    if is_embedded() and MigrationRecorder(connection).has_table():
        with connection.cursor() as cursor:
            last_ids = cursor.execute("SELECT seq, name FROM sqlite_sequence").fetchall()
    call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    with connection.cursor() as cursor:
        for last_id in last_ids:
            cursor.execute("UPDATE sqlite_sequence SET seq = max(seq, %s) WHERE name = %s", last_id)


@contextmanager
def migration_lock() -> Iterator[None]:
    """Hold the lock for changing the portal's schema. Afterwards, revoke any grants to a web API."""
    if is_embedded():
        with (settings.TOWPATH_PRIVATE / "migrate.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        return
    # The commands may be on several machines. A session-level lock would leak in a pooler, so a
    # transaction holds the lock, on a separate connection.
    with closing(connection.copy()) as holder, holder.cursor() as cursor:
        while not _try_lock(cursor):
            cursor.execute("ROLLBACK")
            time.sleep(LOCK_POLL_SECONDS)
        try:
            yield
            _revoke_default_grants()
        finally:
            # If the connection is lost, so is the lock.
            with suppress(OperationalError):
                cursor.execute("ROLLBACK")


def _try_lock(cursor: CursorWrapper) -> bool:
    """Try for the lock without blocking, since each blocked command would hold a pooler's connection."""
    cursor.execute("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0")
    cursor.execute("SELECT pg_try_advisory_xact_lock(%s)", [Space.MIGRATIONS.key().number])
    return bool(cursor.fetchone()[0])


def _revoke_default_grants() -> None:
    """Revoke the access to new tables that Supabase grants to the roles of its web API."""
    from apps.engine.connectors.postgresql.grants import render_revocations  # The engine is slow to load.

    tables = [*connection.introspection.django_table_names(), MigrationRecorder.Migration._meta.db_table]
    with connection.cursor() as cursor:
        cursor.execute(render_revocations("relname = ANY(%s) AND pg_table_is_visible(c.oid)"), [tables])
        for (statement,) in cursor.fetchall():
            cursor.execute(statement)
