"""Claim a ready node for a worker, fairly among tenants and within each tenant's cap."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import uuid4

from django.db import connection
from django.db.models import Count, Exists, F, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce, Now

from apps.core.db.locks import Busy, database_now, lock, lock_dispatch
from apps.core.db.prepared import execute, prepared, store
from apps.execution.models import TenantDispatch
from apps.execution.restores.detection import count_claim, ensure_current
from apps.execution.worker.claims import lease_from, mark_run_started, needs_start_mark
from apps.nodes.models import Node, NodeQuerySet
from apps.runs.models import Run
from apps.runs.status import Status
from apps.tenants.models import Tenant
from apps.workflows.models import Agent

# While the only tenants with work are locked, look again after each of these pauses. Then the scheduler will.
PAUSES_SECONDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, *[0.05] * 20)
REMOTE_PAUSES_SECONDS = PAUSES_SECONDS[:3]  # A poll holds a web thread, and the next one comes soon.
QUEUE_SECONDS = 0.02


@dataclass(frozen=True)
class Remote:
    """A remote agent's process. It gets only the nodes of tenants that the agent is still open to."""

    agent_id: int
    worker: str


def claim_node(
    agent: str, *, run: Run | None = None, idle_tenants_only: bool = False, remote: Remote | None = None
) -> Node | None:
    """Take the oldest ready node of the tenant that has the fewest running, or of one run.

    With `idle_tenants_only`, only a tenant that has nothing running on this agent is served.
    A loop that had paused comes back without a claim, to be planned further.
    """
    run_id = run.pk if run else None
    granted = remote.agent_id if remote else None
    worker = remote.worker if remote else f"{socket.gethostname()}:{os.getpid()}"
    for attempt, pause in enumerate(REMOTE_PAUSES_SECONDS if remote else PAUSES_SECONDS):
        was_busy = False
        tenants = _list_waiting_tenants(agent, run_id, _read_local_time(), granted)
        # With no other tenant to turn to, it is cheaper to queue behind another claim than to look again.
        wait = QUEUE_SECONDS if len(tenants) == 1 and attempt == 0 else 0
        if tenants and attempt == 0:
            ensure_current()
        for tenant_id in tenants:
            try:
                with lock_dispatch(tenant_id, wait=wait) as now:
                    node = _claim_oldest(agent, run_id, now, tenant_id, idle_tenants_only, worker)
            except Busy:
                was_busy = True
                continue
            if node:
                count_claim(now)
                if node.claim and needs_start_mark(node.run):
                    # Other claims may wait for this one. If the run's row is locked, `work_on` marks it.
                    with suppress(Busy), lock([], wait=0):
                        mark_run_started(node)
                return node
        if not was_busy:
            break
        time.sleep(pause)
    return None


def _claim_oldest(
    agent: str, run_id: int | None, now: datetime, tenant_id: int, if_idle: bool, worker: str
) -> Node | None:
    if if_idle and _find_running().filter(tenant=tenant_id, agent=agent).exists():
        return None
    for node in _lock_oldest(agent, run_id, now, tenant_id):
        execute(
            f"INSERT INTO {TenantDispatch._meta.db_table} (tenant_id, served_at) VALUES (%s, %s) "
            "ON CONFLICT (tenant_id) DO UPDATE SET served_at = excluded.served_at",
            tenant_id,
            now,
        )
        if node.version_id == node.run.version_id:
            node.version = node.run.version
        if node.is_paused:
            # This keeps other workers from queueing for the run's lock too, unless this one dies.
            store(node, ready_at=lease_from(now))
        else:
            store(
                node,
                status=Status.RUNNING,
                started_at=now,
                ready_at=None,
                claim=uuid4(),
                saved_events=None,
                lease_until=lease_from(now),
                worker=worker,
            )
        return node
    return None


def _find_ready(agent: str, run_id: int | None, now: datetime | Now) -> NodeQuerySet:
    ready = Node.objects.filter(agent=agent, ready_at__lte=now).order_by()
    return ready if run_id is None else ready.filter(run=run_id)


def _find_active() -> QuerySet[Tenant]:
    return Tenant.objects.filter(suspended_at=None)


def _find_running() -> QuerySet[Node]:
    return Node.objects.filter(lease_until__isnull=False).order_by()


def _count_running(tenant: Any) -> Coalesce:
    counts = _find_running().filter(tenant=tenant).values("tenant").annotate(count=Count("pk"))
    return Coalesce(Subquery(counts.values("count")), 0)


@prepared
def _list_waiting_tenants(
    agent: str, run_id: int | None, now: datetime | None, granted: int | None
) -> QuerySet[Tenant, int]:
    """Return the ids of the tenants that have a ready node and room to run it, in the order to serve them."""
    ready = _find_ready(agent, run_id, Now() if now is None else now).filter(tenant=OuterRef("pk"))
    waiting = _find_active().filter(Exists(ready)).alias(running=_count_running(OuterRef("pk")))
    if granted is not None:
        waiting = waiting.filter(pk__in=Agent.tenants.through.objects.filter(agent=granted).values("tenant"))
    # Among the equally busy the one served longest ago wins, so that even one process takes turns.
    order = ("running", F("dispatch__served_at").asc(nulls_first=True), "pk")
    return waiting.filter(running__lt=F("max_running_nodes")).order_by(*order).values_list("pk", flat=True)


@prepared
def _lock_oldest(agent: str, run_id: int | None, now: datetime, tenant_id: int) -> QuerySet[Node]:
    """Lock the oldest ready node. The cap is checked again, since only the dispatch lock makes it safe."""
    has_room = _find_active().filter(pk=tenant_id, max_running_nodes__gt=_count_running(tenant_id))
    ready = _find_ready(agent, run_id, now).filter(Exists(has_room), tenant=tenant_id)
    oldest = ready.select_related("run__tenant", "run__workflow", "run__version").order_by("ready_at", "id")
    return oldest.lock(skip_locked=True)[:1]


def _read_local_time() -> datetime | None:
    """Return the time on SQLite, whose clock has only milliseconds. PostgreSQL reads its own in the query."""
    return database_now() if connection.vendor == "sqlite" else None
