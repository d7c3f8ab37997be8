"""Manages agents and the tenants that may use them. Only site admins and the command line change them."""

from collections.abc import Collection, Iterable
from typing import TypedDict

from django.db import transaction
from django.db.models import QuerySet

from apps.connections.models import Connection
from apps.connections.services import share_connection
from apps.core.db.prepared import prepared
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.engine.definition.base import suggest
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from apps.workflows.models import DEFAULT_AGENT, Agent, AgentQuerySet


def find_agents() -> AgentQuerySet:
    """Return every agent, including the default one even before any worker has joined it."""
    Agent.objects.get_or_create(name=DEFAULT_AGENT, defaults={"description": "Runs whatever names no agent."})
    return Agent.objects.all()


def is_remote(name: str) -> bool:
    return name != DEFAULT_AGENT and bool(_find_remote(name))


@prepared
def _find_remote(name: str) -> QuerySet[Agent, int]:
    return Agent.objects.filter(name=name, is_remote=True).values_list("pk", flat=True)


def explain_no_agent(tenant_id: int, name: str | None) -> str:
    """Return why the tenant may not use the agent, or "". One that it was not granted looks unknown."""
    if not name or name == DEFAULT_AGENT:
        return ""
    others = Agent.objects.open_to(tenant_id).exclude(name=DEFAULT_AGENT)
    usable = [DEFAULT_AGENT, *others.values_list("name", flat=True)]
    if name in usable:
        return ""
    return f"There is no agent `{name}` for this tenant; a site admin can add it. {suggest(name, usable)}"


class Pin(TypedDict):
    """A connection's agent, as the services of connections take it."""

    agent: str
    is_remote: bool


def check_pin(tenant_id: int, agent: str | None, current: str = "") -> Pin:
    """Refuse an agent that the tenant may not use. None keeps the `current` one, and `default` is none."""
    name = current if agent is None else "" if agent.strip() == DEFAULT_AGENT else agent.strip()
    if name != current and (reason := explain_no_agent(tenant_id, name)):
        raise Invalid(reason)
    return {"agent": name, "is_remote": bool(name) and is_remote(name)}


def set_sharing(*, member: Member, connection: Connection, agents: Collection[str]) -> None:
    """Choose which of the tenant's agents get a connection's secrets."""
    member.require_site_admin()
    added = {check_pin(member.tenant_id, name)["agent"] for name in set(agents) - {*connection.shared_with}}
    if added and connection.agent:
        raise Invalid(f"Only the agent {connection.agent} can reach {connection}, so no other needs it.")
    kept = set(agents) & {*connection.shared_with}
    share_connection(member=member, connection=connection, agents=(kept | added) - {""})


def share_for_workflow(member: Member, agent: str | None, connections: Collection[str]) -> None:
    """A site admin who pins a workflow to an agent means it to have the workflow's connections."""
    if member.is_trusted and agent and agent != DEFAULT_AGENT:
        own = Connection.objects.filter(tenant=member.tenant_id, name__in=connections, agent="")
        for one in own.exclude(sealed_secrets="").select_for_update():
            share_connection(member=member, connection=one, agents=[*one.shared_with, agent])


def list_remote_agents() -> QuerySet[Agent, str]:
    return Agent.objects.filter(is_remote=True).values_list("name", flat=True)


def require_agent(tenant_id: int, name: str | None) -> None:
    if reason := explain_no_agent(tenant_id, name):
        raise Refused(reason)


@transaction.atomic
def save_agent(
    *,
    name: str,
    description: str | None = None,
    tenants: Iterable[Tenant] | None = None,
    by: Actor = None,
) -> Agent:
    """Add or change an agent. An argument that is None leaves its field unchanged."""
    agent = find_agents().select_for_update().filter(name=name).first() or Agent(name=name)
    if agent.pk is None or description not in (None, agent.description):
        action = "agent.change" if agent.pk else "agent.add"
        before = {"description": agent.description} if agent.pk else None
        agent.description = description or ""
        validate_and_save(agent)
        audit.record_on_site(by, action, agent, **audit.compare(before, {"description": agent.description}))
    if tenants is None:
        return agent
    old, new = set(agent.tenants.all()), set(tenants)
    if new and name == DEFAULT_AGENT:
        raise Invalid("The default agent is open to every tenant, so it takes no list of them.")
    for tenant in old ^ new:
        set_access(member=act_as(by, tenant), agent=agent, granted=tenant in new)
    return agent


@transaction.atomic
def set_access(*, member: Member, agent: Agent, granted: bool) -> None:
    """Let the member's tenant pin workflows to an agent, or stop it."""
    member.require_site_admin()
    (agent.tenants.add if granted else agent.tenants.remove)(member.tenant)
    audit.record(member, "agent.grant" if granted else "agent.withdraw", agent)
