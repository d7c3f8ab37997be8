"""The health of agents and of the scheduler, as their processes report it."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import uuid4

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Min, Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from apps.cdc.models import Subscription
from apps.connections.models import Connection
from apps.connections.services import share_connection
from apps.core.db.locks import database_now
from apps.core.errors import Refused
from apps.core.formats import format_duration
from apps.engine.worker import wire
from apps.execution.models import ProcessHeartbeat
from apps.nodes.models import Node
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import ACTIVE
from apps.workflows.agents import find_agents, save_agent
from apps.workflows.models import DEFAULT_AGENT, Agent

HEARTBEAT_SECONDS = 5
LOST_AFTER = timedelta(seconds=4 * HEARTBEAT_SECONDS)
DELETED_AFTER = timedelta(days=1)


class Reporter:
    """Records that this process is alive."""

    def __init__(self, kind: str, *, agent: str = "", concurrency: int | None = None) -> None:
        host = socket.gethostname()
        self._heartbeat = ProcessHeartbeat(
            id=uuid4(), kind=kind, agent=agent, host=host, pid=os.getpid(), concurrency=concurrency
        )

    def report(self) -> None:
        now = self._heartbeat.seen_at = database_now()
        self._heartbeat.started_at = self._heartbeat.started_at or now
        self._heartbeat.save()

    def sign_off(self) -> None:
        ProcessHeartbeat.objects.filter(pk=self._heartbeat.pk).delete()


def find_living(kind: str) -> QuerySet[ProcessHeartbeat]:
    return ProcessHeartbeat.objects.filter(kind=kind, seen_at__gt=Now() - LOST_AFTER)


def list_processes() -> QuerySet[ProcessHeartbeat]:
    """Return every worker and scheduler, each with `is_living`."""
    return ProcessHeartbeat.objects.annotate(is_living=Q(seen_at__gt=database_now() - LOST_AFTER))


def is_scheduler_running() -> bool:
    return find_living(ProcessHeartbeat.Kind.SCHEDULER).exists()


def delete_old_heartbeats() -> None:
    if (old := ProcessHeartbeat.objects.filter(seen_at__lt=database_now() - DELETED_AFTER)).exists():
        old.delete()


@dataclass(frozen=True)
class Health:
    workers: int
    concurrency: int
    seen_at: datetime | None
    queued: int
    running: int
    has_wrong_version: bool  # A remote agent was turned away at its last contact, and may have exited.

    @property
    def status(self) -> str:
        if self.workers:
            return "online"
        return "wrong_version" if self.has_wrong_version else "lost" if self.seen_at else "offline"


def check_health(agents: Iterable[Agent], member: Member | None) -> dict[str, Health]:
    """Return each agent's health by name, counting the nodes that the member may see (all, with none)."""
    now, names = database_now(), {agent.name: agent for agent in agents}
    nodes = (
        (Node.objects.restrict(member, "view") if member else Node.objects).filter(agent__in=names).order_by()
    )
    queued: dict[str, int] = dict(nodes.filter(ready_at__lte=now).values_list("agent").annotate(Count("pk")))
    leased = nodes.filter(lease_until__isnull=False)
    running: dict[str, int] = dict(leased.values_list("agent").annotate(Count("pk")))
    heartbeats = defaultdict(list)
    for one in ProcessHeartbeat.objects.filter(agent__in=names):
        heartbeats[one.agent].append(one)
    health = {}
    for name, agent in names.items():
        living = (one for one in heartbeats[name] if one.seen_at > now - LOST_AFTER)
        workers = [one for one in living if not one.has_wrong_version]
        health[name] = Health(
            workers=len(workers),
            concurrency=sum(one.concurrency or 0 for one in workers),
            seen_at=agent.seen_at or max((one.seen_at for one in heartbeats[name]), default=None),
            queued=queued.get(name, 0),
            running=running.get(name, 0),
            has_wrong_version=bool(agent.version) and not (workers or wire.is_compatible(agent.version)),
        )
    return health


def explain_absence(
    agent: Agent, health: Health, format_time: Callable[[datetime], str] | None = None
) -> str:
    """Return why an agent takes no work, or "". With `format_time`, a silence is told by its start."""
    if health.workers:
        return ""
    if not agent.is_remote:
        return f"The agent {agent} has no worker."
    if health.has_wrong_version:
        return f"The agent {agent} gets no work. {explain_wrong_version(agent.version)}"
    if health.seen_at is None:
        return f"The agent {agent} has never contacted the portal."
    if format_time:
        return f"The agent {agent} has not contacted the portal since {format_time(health.seen_at)}."
    silence = format_duration(timezone.now() - health.seen_at)
    return f"The agent {agent} has not contacted the portal for {silence}."


def explain_wrong_version(version: str) -> str:
    ours = wire.get_version()
    return f"It runs Towpath {version}, and the portal runs {ours}. Install {ours} on it and restart it."


def write_start_command(agent: Agent, site_url: str = "") -> str:
    """Return the command that starts one of the agent's processes. `site_url` stands in for TOWPATH_URL."""
    if agent.is_remote:
        return f"towpath agent run --url {settings.TOWPATH_URL or site_url.rstrip('/') or 'https://PORTAL'}"
    return "towpath worker" if agent.name == DEFAULT_AGENT else f"towpath worker --agent {agent}"


@dataclass(frozen=True)
class SiteHealth:
    is_scheduler_running: bool
    workers: int
    concurrency: int
    running: int
    queued: int
    oldest_queued_at: datetime | None
    unserved_agents: list[str]  # They have no worker, but have work or have lost one.


def check_site() -> SiteHealth:
    agents = check_health(find_agents(), None)
    return SiteHealth(
        is_scheduler_running=is_scheduler_running(),
        workers=sum(one.workers for one in agents.values()),
        concurrency=sum(one.concurrency for one in agents.values()),
        running=sum(one.running for one in agents.values()),
        queued=sum(one.queued for one in agents.values()),
        oldest_queued_at=Node.objects.filter(ready_at__lte=database_now()).aggregate(at=Min("ready_at"))[
            "at"
        ],
        unserved_agents=[
            name for name, one in agents.items() if not one.workers and (one.queued or one.seen_at)
        ],
    )


@transaction.atomic
def remove_agent(*, agent: Agent, by: Actor = None) -> None:
    if agent.name == DEFAULT_AGENT:
        raise Refused("The default agent cannot be removed.")
    if find_living(ProcessHeartbeat.Kind.WORKER).filter(agent=agent.name).exists():
        raise Refused(f"The agent {agent} has workers. Stop them first.")
    if Run.objects.filter(agent=agent.name, status__in=ACTIVE).exists():
        raise Refused(f"The agent {agent} has unfinished runs. Stop them first.")
    if connection := Connection.objects.filter(agent=agent.name).select_related("tenant").first():
        raise Refused(
            f"The connection {connection.tenant.slug}/{connection} is reached through the agent {agent}. "
            "Move it to another, or remove it."
        )
    if slot := Subscription.objects.filter(agent=agent.name, has_slot=True).first():
        raise Refused(
            f"The agent {agent} guards the replication slot {slot.slot} of {slot.tenant_slug}. Move or "
            "archive its workflow. If the slot cannot be dropped, Forget it under Leftover slots."
        )
    # The name may be given to another machine.
    sharing = Connection.objects.filter(shared_with__icontains=agent.name, tenant__deleting_since=None)
    for one in sharing.select_related("tenant"):
        share_connection(
            member=act_as(by, one.tenant), connection=one, agents={*one.shared_with} - {agent.name}
        )
    save_agent(name=agent.name, tenants=[], by=by).delete()
    ProcessHeartbeat.objects.filter(agent=agent.name).delete()
    audit.record_on_site(by, "agent.delete", agent)
