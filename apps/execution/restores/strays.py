"""Finds the slots that a restored database has no record of, because they were made after its backup."""

from collections.abc import Iterator

from apps.cdc.models import Subscription, copy_source
from apps.connections.calls import Call
from apps.connections.models import Connection
from apps.core.db.locks import database_now
from apps.engine.catalogue.builtin import POSTGRESQL
from apps.engine.definition.log import LogSettings
from apps.engine.errors import StepError
from apps.engine.worker import handlers
from apps.engine.worker.requests import Reply, read_answer
from apps.execution.restores.lookups import look_up
from apps.workflows.agents import list_remote_agents
from apps.workflows.models import DEFAULT_AGENT, Workflow
from apps.workflows.validity import get_valid_definition


def adopt_strays() -> Iterator[str]:
    """Have the guard watch each such slot until a run claims it, and yield notes for the admin.

    It is never dropped, since its name does not say whose it is: another site or tenant may be using it.
    """
    remote = _find_remote_users()
    for connection in list(Connection.objects.filter(scheme__in=POSTGRESQL.schemes).select_related("tenant")):
        agent = connection.agent or remote.get((connection.tenant_id, connection.name), DEFAULT_AGENT)
        context = {"pk": connection.pk, "location": connection.location, "agent": agent}
        call = Call(connection, handlers.list_slots, context=context)
        yield from look_up(call, agent, store_strays, "replication slots")


def _find_remote_users() -> dict[tuple[int, str], str]:
    """Return the remote agent whose workflows use a connection, by its tenant and name."""
    remote, found = set(list_remote_agents()), dict[tuple[int, str], str]()
    for workflow in Workflow.objects.select_related("version") if remote else ():
        if (definition := get_valid_definition(workflow)) and definition.agent and definition.agent in remote:
            found |= {(workflow.tenant_id, name): definition.agent for name in definition.connections}
    return found


def store_strays(reply: Reply, pk: int, location: str, agent: str) -> Iterator[str]:
    connection = Connection.objects.select_related("tenant").filter(pk=pk).first()
    if connection is None or connection.location != location:
        return
    place = f"{connection.tenant.slug}/{connection}"
    try:
        slots = read_answer(handlers.list_slots, reply)
    except StepError:
        yield f"{place} could not be searched for replication slots that were made after the backup."
        return
    for slot in slots:
        if Subscription.objects.filter(slot=slot).exists():
            continue
        Subscription.objects.create(
            tenant=connection.tenant,
            tenant_slug=connection.tenant.slug,
            options={"name": slot, "slot": "", "publication": ""},
            slot=slot,
            has_slot=True,
            is_stray=True,
            has_news=True,
            location=location,
            **copy_source(connection),
            agent=agent,
            max_retained=LogSettings().max_retained,
            check_at=database_now(),
        )
        yield f"{place} has the replication slot {slot}, which the backup lacks. See Leftover slots."
