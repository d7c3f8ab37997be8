"""Make a workflow failing if its last run failed before runs recorded whether a failure was resolved."""

from typing import Any

from django.db import migrations

FAILED = ("failed", "error")


def mark_failures(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("runs", "Run").objects
    ended = runs.filter(scope="workflow", window__isnull=True, backfill=None).order_by("-id")
    ended = ended.filter(status__in=[*FAILED, "success", "warning"])
    dismissed = apps.get_model("alerts", "Incident").objects.filter(kind="failed", closed_at__isnull=False)
    for workflow in apps.get_model("workflows", "Workflow").objects.filter(archived_at=None):
        last = ended.filter(workflow=workflow).first()
        if last and last.status in FAILED and last.work_key is None and not dismissed.filter(run=last):
            runs.filter(pk=last.pk).update(is_unresolved=True)


class Migration(migrations.Migration):
    dependencies = [("health", "0001_seed_freshness"), ("runs", "0007_backfills")]

    operations = [migrations.RunPython(mark_failures, migrations.RunPython.noop)]
