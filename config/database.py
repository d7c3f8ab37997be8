"""Keeping the portal's tables up to date."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor


def is_embedded() -> bool:
    return connection.vendor == "sqlite"


def count_pending_migrations() -> int:
    executor = MigrationExecutor(connection)
    return len(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def migrate() -> int:
    """Apply the pending migrations and return their number. Commands that start together take turns."""
    with _migration_lock():
        if pending := count_pending_migrations():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    return pending


@contextmanager
def _migration_lock() -> Iterator[None]:
    with (settings.TOWPATH_PRIVATE / "migrate.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
