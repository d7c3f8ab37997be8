"""Records of replication slots, and the guard's round in the test's own process."""

from dataclasses import asdict
from datetime import timedelta

from django.utils import timezone

from apps.alerts.overdue import check_overdue
from apps.alerts.routes import route_incidents
from apps.alerts.slots import check_slots
from apps.cdc import guard
from apps.cdc.models import Subscription
from apps.engine.cdc.log import LogOptions


def add_subscription(workflow, **fields):
    """Return the record of a slot that no server has, and that is not due for a check."""
    name = f"towpath_{workflow or 'stray'}"
    values = {
        "workflow": workflow,
        "tenant": workflow and workflow.tenant,
        "tenant_slug": workflow.tenant.slug if workflow else "gone",
        "step": "shop",
        "options": asdict(LogOptions(name)),
        "slot": name,
        "has_slot": True,
        "source": {"name": "shop"},
        "max_retained": 10**10,
        "check_at": timezone.now() + timedelta(days=1),
    }
    return Subscription.objects.create(**values | fields)


def guard_slots():
    """Check every slot, and then open and close incidents."""
    guard.check_now(Subscription.objects.all())
    sweep_alerts()


def sweep_alerts(later=timedelta()):
    now = timezone.now() + later
    check_overdue(now)
    check_slots(now)
    route_incidents(now)
