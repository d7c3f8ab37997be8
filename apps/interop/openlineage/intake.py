"""Process OpenLineage events, and end the jobs whose events have stopped."""

from contextlib import suppress
from datetime import timedelta
from itertools import takewhile
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Q

from apps.core.db.locks import BRIEF_SECONDS, Busy, database_now, lock_tenant
from apps.core.db.outages import contained
from apps.execution.worker.claims import find_held
from apps.interop.models import Report
from apps.interop.openlineage.events import read_event
from apps.interop.openlineage.run_tree import RunTree
from apps.nodes.models import Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import EXTERNAL_TYPE

SILENCED_PER_TICK = 50


def require_sender(sender: Member | Node) -> None:
    if isinstance(sender, Member):
        if not sender.may(Action.RUN, EXTERNAL_TYPE):
            sender.deny(f"run on {EXTERNAL_TYPE} workflows")
        sender.tenant.require_active()


def accept_event(sender: Member | Node, event: Any) -> None:
    """Process an event from a member, or from the node of a step whose program reports its own jobs."""
    require_sender(sender)
    found = read_event(event)
    if isinstance(sender, Member):
        tree = RunTree(sender.tenant, sender=None if sender.is_trusted else sender.user)
    else:
        tree = RunTree(sender.tenant, host=sender)
        # The step's node exists already, and only Towpath sets its outcome.
        if found := list(takewhile(lambda one: one[0] != str(sender.claim), found)):
            found[-1][1].pop("parent", None)
    with lock_tenant(sender.tenant_id) as now:
        if isinstance(sender, Node) and not find_held(sender).exists():
            raise PermissionDenied("The step that this key was made for has ended.")
        tree.apply_event(found, now)


def mark_silent_runs() -> None:
    """End the reported jobs that have gone silent, and those of a step that has ended."""
    cutoff = database_now() - timedelta(hours=settings.TOWPATH_SILENT_HOURS)
    held = Node.objects.filter(lease_until__isnull=False).values("pk")
    silent = Report.objects.filter(heard_at__isnull=False).filter(
        Q(host=0, heard_at__lt=cutoff) | (Q(host__gt=0) & ~Q(host__in=held))
    )
    for report in list(silent.select_related("tenant").order_by("heard_at")[:SILENCED_PER_TICK]):
        with suppress(Busy), lock_tenant(report.tenant_id, wait=BRIEF_SECONDS):
            if silent.filter(pk=report.pk).update(heard_at=None):
                with contained(f"end the silent job {report.pk}"), transaction.atomic():
                    host = Node.objects.get(pk=report.host) if report.host else None
                    RunTree(report.tenant, host).refresh(report.uid)
