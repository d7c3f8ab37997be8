"""Workers pull their work: the database decides who gets which node."""

import os
import socket
from collections import Counter
from datetime import datetime
from uuid import uuid4

from django.db.models import Exists, F, OuterRef, QuerySet

from apps.core.db.prepared import fetch, prepared, store
from apps.execution.orchestration.advance import advance, error_boundary
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.restores.detection import count_claim, recover
from apps.execution.restores.witnesses import read_positions
from apps.execution.transitions import database_now, lease_from, transition
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import Status
from apps.tenants.models import Tenant
from apps.workflows.models import Version, Workflow


def claim_node(agent: str, *, run: Run | None = None, is_likely: bool = False) -> Node | None:
    """Take the oldest ready node of the tenant that has the fewest running, or of one run.

    `is_likely` says that there probably is one, as after a node has ended.
    A loop that had paused is planned further here and now, and comes back without a claim.
    """
    run_id = run.pk if run else None
    # Most hints find nothing, and should not queue for the transition to learn that.
    if not is_likely and not _peek(agent, run_id, database_now()):
        return None
    while True:
        positions = read_positions()
        with transition() as now:
            tenant_id = _choose_tenant(agent, run_id, now)
            if tenant_id is None:
                return None
            if count_claim(now, positions):
                [node] = _read_oldest(agent, run_id, now, tenant_id)
                node.run = fetch(Run, node.run_id)
                node.run.tenant = fetch(Tenant, tenant_id)
                _claim(node, now)
                break
        recover()
    _read_definitions(node)
    return node


def _find_ready(agent: str, run_id: int | None, now: datetime) -> QuerySet[Node]:
    ready = Node.objects.filter(agent=agent, ready_at__lte=now).order_by()
    return ready if run_id is None else ready.filter(run=run_id)


@prepared
def _peek(agent: str, run_id: int | None, now: datetime) -> QuerySet[Node, int]:
    return _find_ready(agent, run_id, now).values_list("pk", flat=True)[:1]


@prepared
def _read_oldest(agent: str, run_id: int | None, now: datetime, tenant_id: int) -> QuerySet[Node]:
    return _find_ready(agent, run_id, now).filter(tenant=tenant_id).order_by("ready_at", "id")[:1]


@prepared
def _list_caps(agent: str, run_id: int | None, now: datetime) -> QuerySet[Tenant, tuple[int, int]]:
    # Among the equally busy the one served longest ago wins, so that even one process takes turns.
    waiting = Tenant.objects.filter(Exists(_find_ready(agent, run_id, now).filter(tenant=OuterRef("pk"))))
    return waiting.order_by(F("served_at").asc(nulls_first=True), "pk").values_list("pk", "max_running_nodes")


@prepared
def _list_busy_tenants() -> QuerySet[Node, int]:
    """Each once for every node that it has running."""
    return Node.objects.filter(lease_until__isnull=False).order_by().values_list("tenant", flat=True)


def _choose_tenant(agent: str, run_id: int | None, now: datetime) -> int | None:
    running = Counter(_list_busy_tenants())
    free = [pk for pk, cap in _list_caps(agent, run_id, now) if running[pk] < cap]
    return min(free, key=running.__getitem__, default=None)


def _claim(node: Node, now: datetime) -> None:
    run = node.run
    store(run.tenant, served_at=now)
    if node.is_paused:
        store(node, ready_at=None)
        with error_boundary(run.pk, now):
            advance(run, now, [node])
        return
    store(
        node,
        status=Status.RUNNING,
        started_at=now,
        ready_at=None,
        claim=uuid4(),
        lease_until=lease_from(now),
        worker=f"{socket.gethostname()}:{os.getpid()}",
    )
    if run.started_at is None:
        store(run, started_at=now)
    if run.status in (Status.QUEUED, Status.WAITING):
        refresh_status(run)


def _read_definitions(node: Node) -> None:
    """What every step goes on to use. Django would read each when first asked, at ten times the cost."""
    run = node.run
    run.workflow = fetch(Workflow, run.workflow_id)
    if run.version_id:
        run.version = fetch(Version, run.version_id)
    if node.version_id == run.version_id:
        node.version = run.version
