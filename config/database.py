"""Keeping the portal's tables up to date."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model

ADVISORY_LOCK = 0x6D696772617465  # "migrate"


def is_embedded() -> bool:
    return connection.vendor == "sqlite"


def has_table(model: type[Model]) -> bool:
    return model._meta.db_table in connection.introspection.table_names()


def count_pending_migrations() -> int:
    executor = MigrationExecutor(connection)
    return len(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def migrate() -> int:
    """Apply the pending migrations and return their number. Commands that start together take turns."""
    with migration_lock():
        if pending := count_pending_migrations():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    return pending


@contextmanager
def migration_lock() -> Iterator[None]:
    if is_embedded():
        with (settings.TOWPATH_PRIVATE / "migrate.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        return
    # The commands may be on several machines.
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [ADVISORY_LOCK])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [ADVISORY_LOCK])
