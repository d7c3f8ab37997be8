"""Fill in freshness from the history. The scheduler then works out when each workflow turns stale."""

from typing import Any

from django.db import migrations
from django.db.models import Q
from django.utils import timezone

OUTCOMES = {"no_work": "no_work", "failed": "failed", "error": "failed", "cancelled": "stopped"}


def seed(apps: Any, schema_editor: Any) -> None:
    freshness = apps.get_model("workflows", "Freshness")
    schedules = {one.workflow_id: one for one in apps.get_model("workflows", "Schedule").objects.all()}
    switches = _read_switches(apps)
    for workflow in apps.get_model("workflows", "Workflow").objects.filter(freshness=None):
        row = freshness(workflow=workflow)
        _read_runs(apps, row)
        if schedule := schedules.get(workflow.pk):
            names = [workflow.name, *workflow.former_names]
            found = [switches[key] for name in names if (key := (workflow.tenant_id, name)) in switches]
            schedule.switched_at, schedule.switched_by = max(found, default=(None, ""))
            schedule.save(update_fields=["switched_at", "switched_by"])
            row.rule = schedule.rule
            if schedule.is_enabled:
                row.slots_since = timezone.now()
        incidents = apps.get_model("alerts", "Incident").objects.filter(workflow=workflow, kind="differences")
        row.differences_dismissed_at = incidents.order_by("-id").values_list("closed_at", flat=True).first()
        row.save()


def _read_switches(apps: Any) -> dict[tuple[int, str], tuple[Any, str]]:
    events = apps.get_model("permissions", "AuditEvent").objects
    switches = events.filter(action__in=["schedule.enable", "schedule.disable"]).order_by("id")
    rows = switches.values_list("tenant", "subject", "at", "actor").iterator()
    return {(tenant, name): (at, actor) for tenant, name, at, actor in rows}


def _read_runs(apps: Any, row: Any) -> None:
    """Older runs do not say whether their rows were new, so any that changed rows counts."""
    own = apps.get_model("runs", "Run").objects.filter(workflow=row.workflow_id).order_by("-id")
    runs = own.filter(scope="workflow", window__isnull=True, finished_at__isnull=False)
    if well := runs.filter(status__in=["success", "warning", "no_work"]).first():
        row.ended_well_at = well.finished_at
    changed = ~Q(loaded=0, deleted=0) | Q(version=None) | Q(version__has_copies=False)
    if load := runs.filter(changed, status__in=["success", "warning"], undone_at=None).first():
        row.data_as_of, row.data_run = load.finished_at, load.pk
    if last := runs.exclude(status="skipped").first():
        row.last_run = last.pk
        row.last_outcome = "new_data" if last == load else OUTCOMES.get(last.status, "no_rows")


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0006_slot_kinds"),
        ("permissions", "0001_initial"),
        ("runs", "0006_new_data"),
        ("workflows", "0004_freshness"),
    ]

    operations = [migrations.RunPython(seed, migrations.RunPython.noop)]
