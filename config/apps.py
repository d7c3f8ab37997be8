from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.db.backends.signals import connection_created

from apps.core.temp_folders import claim_scratch_folder


class ProjectConfig(AppConfig):
    name = "config"

    def ready(self) -> None:
        # Not in config/__init__.py, as is usual, because `towpath --help` should not wait for Celery.
        import_module("config.celery")
        # A pool process that is killed is replaced at once, and the new one clears up after it.
        import_module("celery.signals").worker_process_init.connect(claim_scratch_folder)
        connection_created.connect(adapt_to_pooler)


def adapt_to_pooler(connection: Any, **details: Any) -> None:
    """A server-side cursor stays on one server connection, and a pooler may give the next fetch another.

    A pooler shows by the process id that it makes up at the login.
    """
    if connection.vendor == "postgresql":
        driver = connection.connection
        is_pooled = driver.execute("SELECT pg_backend_pid()").fetchone() != (driver.info.backend_pid,)
        connection.settings_dict["DISABLE_SERVER_SIDE_CURSORS"] = is_pooled
