"""Previews of a connection's tables and files. Its agent makes them, and only that imports the drivers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from apps.connections.audit_details import describe_connection
from apps.connections.models import Connection
from apps.connections.services import Parts, draft_change, draft_connection
from apps.core.errors import Invalid
from apps.core.validation import explain_first
from apps.engine.definition.copy import SourceSpec
from apps.engine.worker import handlers
from apps.execution.worker.rpc import ask
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.agents import check_pin, is_remote

T = TypeVar("T")


def try_connection(
    *, member: Member, connection: Connection, agent: str | None = None, **changes: Any
) -> dict[str, Any]:
    """Have a worker connect. Return the server's description as `answer`, and what its `log` lacks.

    `agent` and `changes` are tried in place of what is stored, under the rules for saving them.
    """
    member.require(Action.EDIT, connection)
    if changes or agent is not None:
        # A form has put what was typed on the instance.
        pin = check_pin(member.tenant_id, agent, Connection.objects.get(pk=connection.pk).agent)
        connection = draft_change(member=member, connection=connection, **pin, **changes)
    return _try(member, connection)


def try_address(
    *, member: Member, name: str, url: str, password: str = "", parts: Parts = None, agent: str | None = None
) -> dict[str, Any]:
    """Test a connection before it is added."""
    pin = check_pin(member.tenant_id, agent)
    connection = draft_connection(member=member, name=name, url=url, password=password, parts=parts, **pin)
    return _try(member, connection)


def _try(member: Member, connection: Connection) -> dict[str, Any]:
    def record() -> None:
        if not connection.pk:  # Nothing else would show that a worker was sent to this address.
            audit.record(member, "connection.test", connection, **describe_connection(connection))

    return dict(ask(member, connection, handlers.describe, on_send=record))


def list_sources(*, member: Member, connection: Connection, search: str = "") -> dict[str, Any]:
    return dict(_ask_preview(member, connection, handlers.list_sources, search=search))


def list_schemas(
    *, member: Member, connection: Connection, wanted: Sequence[str] = (), agent: str = ""
) -> dict[str, Any]:
    return dict(_ask_preview(member, connection, handlers.list_schemas, agent=agent, wanted=list(wanted)))


def check_log(
    *, member: Member, connection: Connection, tables: dict[str, list[str]], slot: str, publication: str
) -> dict[str, Any]:
    return dict(
        _ask_preview(
            member, connection, handlers.check_log, tables=tables, slot=slot, publication=publication
        )
    )


def find_existing(*, member: Member, connection: Connection, names: list[str], agent: str = "") -> list[str]:
    return list(_ask_preview(member, connection, handlers.find_existing, agent=agent, names=names))


def preview(*, member: Member, connection: Connection, source: dict[str, Any]) -> dict[str, Any]:
    """Return a source's first rows. `source` is a copy's `from`, without its connection."""
    spec = _check_source(connection, source)
    found = dict(_ask_preview(member, connection, handlers.preview_source, source=source))
    audit.record(member, "connection.preview", connection, source=spec.label)
    return found


def suggest_paging(*, member: Member, connection: Connection, source: dict[str, Any]) -> dict[str, Any]:
    """Return the `records` and the paging that a web source lacks. Its preview follows, and is audited."""
    _check_source(connection, source)
    return dict(_ask_preview(member, connection, handlers.suggest_paging, source=source))


def _check_source(connection: Connection, source: dict[str, Any]) -> SourceSpec:
    if "query" in source or "connection" in source:
        raise Invalid("A preview takes a `table`, or a `path` or `stream` with its options.")
    try:
        return SourceSpec(connection=connection.name, **source)
    except ValidationError as error:
        raise Invalid(explain_first(error)) from None


def _ask_preview(
    member: Member, connection: Connection, handler: Callable[..., T], agent: str = "", **arguments: Any
) -> T:
    # Only someone who could save a workflow that reads it may see what a connection holds.
    for action in (Action.EDIT, Action.VIEW_OBJECTS):
        member.require(action, connection)
    if agent and connection.withholds_secrets_from(agent) and is_remote(agent):
        agent = ""  # The wizard asks before its workflow is saved, which may share the connection.
    return ask(member, connection, handler, agent=agent, **arguments)
