"""Record that a remote agent's process is alive, or has left."""

from uuid import UUID, uuid5

from django.db import transaction

from apps.core.db.locks import database_now
from apps.engine.worker.wire import Poll
from apps.execution.models import ProcessHeartbeat
from apps.workflows.models import Agent

MAX_PROCESSES = 50  # that are remembered for one agent


def identify(agent: Agent, poll: Poll) -> UUID:
    """Return the id of the process's heartbeat. An agent chooses its own, so that must not be another's."""
    return uuid5(poll.process, agent.name)


def name_worker(poll: Poll) -> str:
    """Return the process's name on its nodes. Two containers can have the same host name and pid."""
    return f"{poll.process.hex[:12]}@{poll.host[:150]}:{poll.pid}"


@transaction.atomic
def record_contact(agent: Agent, poll: Poll) -> None:
    now = database_now()
    if not Agent.objects.filter(pk=agent.pk, is_remote=True).update(seen_at=now, version=poll.version):
        return
    pk = identify(agent, poll)
    facts = {"seen_at": now, **poll.model_dump(include={"host", "pid", "concurrency", "version"})}
    if not ProcessHeartbeat.objects.filter(pk=pk).update(**facts):
        kind = ProcessHeartbeat.Kind.WORKER
        ProcessHeartbeat.objects.create(pk=pk, kind=kind, agent=agent.name, started_at=now, **facts)
        newest = ProcessHeartbeat.objects.filter(agent=agent.name).order_by("-seen_at").values("pk")
        ProcessHeartbeat.objects.filter(pk__in=newest[MAX_PROCESSES:]).delete()


def forget_process(agent: Agent, poll: Poll) -> None:
    ProcessHeartbeat.objects.filter(pk=identify(agent, poll)).delete()
