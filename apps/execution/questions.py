"""What errands can ask. Each imports the engine when it is called, since the web server only names it."""

from apps.connections.models import Connection
from apps.engine.endpoints import Endpoint
from apps.engine.monitor import Monitor
from apps.execution.errands import ask
from apps.permissions.actions import Action
from apps.permissions.models import Member


def try_connection(*, member: Member, connection: Connection) -> str:
    """Have it dialled. Returns a description of what answered."""
    member.require(Action.EDIT, connection)
    return str(ask(member, connection, describe))


def describe(endpoint: Endpoint, monitor: Monitor) -> str:
    from apps.engine.connectors import check_connection

    return check_connection(endpoint)


def count_rows(endpoint: Endpoint, monitor: Monitor, tables: list[str]) -> dict[str, int | None]:
    from apps.engine.steps import reset

    return reset.count_rows(endpoint, tables, monitor)
