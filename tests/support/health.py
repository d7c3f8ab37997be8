"""Judging a workflow at a later time."""

from datetime import timedelta
from textwrap import dedent

from django.utils import timezone

from apps.health.assess import assess
from apps.workflows.models import Schedule, Workflow
from tests.support.cast import LOAD_PRICES, apply


def judge(workflow, **later):
    [found] = assess(Workflow.objects.filter(pk=workflow.pk), timezone.now() + timedelta(**later))
    return found


def put_off_slots():
    """No scheduler runs, so a slot that passed during the test would become the cause of stale data."""
    Schedule.objects.exclude(next_slot=None).update(next_slot=timezone.now() + timedelta(days=1))


def apply_with(tenant, *keys, source=LOAD_PRICES):
    return apply(tenant, dedent(source) + "\n".join(keys))
