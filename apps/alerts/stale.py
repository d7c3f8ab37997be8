"""Open and close the incidents of workflows whose data is older than their `expect` allows.

A workflow without `expect` has the alerts for late and skipped slots instead.
"""

from collections import defaultdict
from datetime import datetime

from django.db.models import Q

from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import Incident, IncidentQuerySet, Kind, Rule
from apps.core.db.locks import lock_alerts
from apps.health.assess import explain_stale
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.freshness import GRACE, replan_outdated
from apps.workflows.models import Freshness, Limit, Workflow

OPENED_AT_ONCE = 500


def check_stale(now: datetime) -> None:
    replan_outdated()
    overdue = Freshness.objects.filter(stale_at__lte=now).exclude(max_age="", fresh_by="")
    overdue = overdue.filter(workflow__archived_at=None, workflow__tenant__suspended_at=None)
    incidents = find_open(Kind.STALE).filter(workflow__archived_at=None)
    over = incidents.exclude(workflow__in=overdue.values("workflow"))
    # Whoever empties a target is usually about to load it again.
    new = overdue.exclude(limit=Limit.EMPTIED, stale_at__gt=now - GRACE)
    new = new.exclude(workflow__in=incidents.values("workflow"))
    if not (over.exists() or new.exists()):
        return
    with lock_alerts():
        close(over.filter(tenant__suspended_at__isnull=False), "The tenant was suspended.", now)
        close(over, "Its data is as fresh as expected.", now)
        due = Workflow.objects.filter(pk__in=new.values("workflow"))
        told = _list_told_as_late(Incident.objects.filter(workflow__in=due))
        workflows = list(due.exclude(pk__in=told).order_by("pk")[:OPENED_AT_ONCE])
        reasons = explain_stale(Q(workflow__in=workflows), now)
        # A No Work run may be deleted at any moment.
        runs = Run.objects.exclude(status=Status.NO_WORK).in_bulk({run for _, run in reasons.values() if run})
        for workflow in workflows:
            if found := reasons.get(workflow.pk):
                open_incident(workflow, Kind.STALE, found[0], now, runs.get(found[1]))


def _list_told_as_late(incidents: IncidentQuerySet) -> list[int]:
    """Return the workflows with an open Late alert that reaches every channel which a Stale one would."""
    late = list(incidents.with_state().filter(kind=Kind.LATE, closed_at=None, is_muted=False))
    tenants = Q(channel__tenant=None) | Q(channel__tenant__in={one.tenant_id for one in late})
    rules = defaultdict(list)
    for rule in Rule.objects.filter(tenants).select_related("channel") if late else ():
        rules[rule.channel.tenant_id].append(rule)

    def list_channels(incident: Incident, kind: str) -> set[int]:
        like = Incident(tenant_id=incident.tenant_id, workflow=incident.workflow, kind=kind)
        return {rule.channel_id for rule in rules[None] + rules[like.tenant_id] if rule.matches(like)}

    return [
        one.workflow_id for one in late if list_channels(one, Kind.STALE) <= list_channels(one, Kind.LATE)
    ]
