"""Workers pull their work: the database decides who gets which node."""

import os
import socket
from datetime import datetime
from uuid import uuid4

from django.db.models import Count, Exists, F, OuterRef, QuerySet

from apps.execution.advancing import advance
from apps.execution.summarising import refresh_status
from apps.execution.transitions import lease_from, read_clock, transition
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import Status
from apps.tenants.models import Tenant


def claim_node(agent: str, *, run: Run | None = None) -> Node | None:
    """Take the oldest ready node of the tenant that has the fewest running, or of one run.

    A loop that had paused is planned further here and now, and comes back without a claim.
    """
    candidates = Node.objects.filter(agent=agent, **({"run": run} if run else {}))
    # Most hints find nothing, and should not queue for the transition to learn that.
    if not candidates.filter(ready_at__lte=read_clock()).exists():
        return None
    with transition() as now:
        ready = candidates.filter(ready_at__lte=now)
        tenant_id = _choose_tenant(ready)
        if tenant_id is None:
            return None
        oldest = ready.filter(tenant=tenant_id).order_by("ready_at", "id")
        node = oldest[0]
        _claim(node, now)
    return node


def _choose_tenant(ready: QuerySet[Node]) -> int | None:
    leased = Node.objects.filter(lease_until__isnull=False).order_by()
    running: dict[int, int] = dict(leased.values_list("tenant").annotate(Count("pk")))
    # Among the equally busy the one served longest ago wins, so that even one process takes turns.
    waiting = Tenant.objects.filter(Exists(ready.filter(tenant=OuterRef("pk"))))
    caps = waiting.order_by(F("served_at").asc(nulls_first=True), "pk").values_list("pk", "max_running_nodes")
    free = [pk for pk, cap in caps if running.get(pk, 0) < cap]
    return min(free, key=lambda pk: running.get(pk, 0), default=None)


def _claim(node: Node, now: datetime) -> None:
    Tenant.objects.filter(pk=node.tenant_id).update(served_at=now)
    if node.is_paused:
        node.ready_at = None
        node.save(update_fields=["ready_at"])
        advance(node.run, now, [node])
        return
    node.status, node.started_at, node.ready_at = Status.RUNNING, now, None
    node.claim, node.lease_until = uuid4(), lease_from(now)
    node.worker = f"{socket.gethostname()}:{os.getpid()}"
    node.save(update_fields=["status", "started_at", "ready_at", "claim", "lease_until", "worker"])
    if node.run.started_at is None:
        node.run.started_at = now
        node.run.save(update_fields=["started_at"])
    if node.run.status in (Status.QUEUED, Status.WAITING):
        refresh_status(node.run)
