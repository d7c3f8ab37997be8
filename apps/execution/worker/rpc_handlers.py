"""Handlers for `rpc.ask`. Each imports the engine only when called, since the web server just names it."""

from typing import Any

from apps.connections.models import Connection
from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.endpoints import Endpoint
from apps.engine.job import Job
from apps.engine.monitor import Monitor
from apps.execution.worker.recovery import settle_late
from apps.execution.worker.rpc import ask
from apps.nodes.models import Node
from apps.permissions.actions import Action
from apps.permissions.models import Member


def try_connection(*, member: Member, connection: Connection) -> dict[str, Any]:
    """Have a worker connect. Return the server's description as `answer`, and what its `log` lacks."""
    member.require(Action.EDIT, connection)
    return dict(ask(member, connection, describe))


def describe(endpoint: Endpoint, monitor: Monitor) -> dict[str, Any]:
    from apps.engine import preview

    return preview.describe(endpoint, monitor)


def preview_undo(endpoint: Endpoint, monitor: Monitor, spec: dict[str, Any]) -> dict[str, Any]:
    from apps.engine.steps import undo

    return undo.preview(UndoSpec(**spec), endpoint, monitor)


def settle(endpoint: Endpoint, monitor: Monitor, node: int) -> None:
    settle_late(Node.objects.get(pk=node), endpoint)


def find_locks(endpoint: Endpoint, monitor: Monitor, change: dict[str, Any]) -> list[str]:
    from apps.engine.steps import alter

    job = Job({endpoint.name: endpoint}, monitor=monitor)
    return [table.key for table in alter.find_tables(AlterSpec(**change), job)]
