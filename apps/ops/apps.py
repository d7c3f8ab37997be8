from typing import Any

from django.apps import AppConfig
from django.db.backends.signals import connection_created

from apps.core.db.search import add_sqlite_functions


class OpsConfig(AppConfig):
    name = "apps.ops"

    def ready(self) -> None:
        connection_created.connect(adapt_to_pooler)
        connection_created.connect(speed_up_timestamps)
        connection_created.connect(add_sqlite_functions)


def speed_up_timestamps(connection: Any, **details: Any) -> None:
    if connection.vendor == "postgresql":
        from apps.core.db.timestamps import UtcLoader  # A site on SQLite need not load the driver.

        connection.connection.adapters.register_loader("timestamptz", UtcLoader)


def adapt_to_pooler(connection: Any, **details: Any) -> None:
    """Turn off server-side cursors behind a pooler, which may send each fetch to another connection.

    A pooler is detected by the made-up process id that it reports at login.
    """
    if connection.vendor == "postgresql":
        driver = connection.connection
        is_pooled = driver.execute("SELECT pg_backend_pid()").fetchone() != (driver.info.backend_pid,)
        connection.settings_dict["DISABLE_SERVER_SIDE_CURSORS"] = is_pooled
        if not is_pooled:  # Compiling a search takes longer than running it. A pooler would pass this on.
            driver.execute("SET jit = off")
