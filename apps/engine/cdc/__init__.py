"""Change data capture. A source's log only names the keys that changed, and their rows are read again."""

from apps.engine.cdc.log import ChangeLog, LogOptions
from apps.engine.connectors.base import Connector
from apps.engine.errors import StepError


def open_log(source: Connector, options: LogOptions) -> ChangeLog:
    """Return the reader of a source's log. It uses the source's session, and has sent nothing yet."""
    from apps.engine.connectors.mysql.database import MySQL
    from apps.engine.connectors.postgresql.database import PostgreSQL

    if isinstance(source, MySQL):
        from apps.engine.cdc.mysql.log import BinaryLog

        return BinaryLog(source)
    if isinstance(source, PostgreSQL):
        from apps.engine.cdc.postgresql.log import WriteAheadLog

        return WriteAheadLog(source, options)
    raise StepError(
        "no_log",
        f"Towpath cannot read the log of connection {source.endpoint.name}. "
        "Use `changes: compare` or `changes: cursor`.",
    )
