from django.conf import settings
from django.db import migrations, models

import apps.core.db.indexes


class Migration(migrations.Migration):
    dependencies = [
        ("permissions", "0003_list_indexes"),
        ("runs", "0013_sort_by_rows"),
        ("tenants", "0004_tenant_lifecycle"),
        ("workflows", "0008_remote_agents"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="run",
            name="run_by_workflow_name",
        ),
        migrations.RemoveIndex(
            model_name="run",
            name="run_by_external_id",
        ),
        migrations.RemoveIndex(
            model_name="run",
            name="run_by_note",
        ),
        migrations.RemoveIndex(
            model_name="run",
            name="run_by_started_by",
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["workflow_name", "tenant"], name="run_by_workflow_name"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["external_id", "tenant"], name="run_by_external_id"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["note", "tenant"], name="run_by_note"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["started_by", "tenant"], name="run_by_started_by"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["id", "started_at", "finished_at", "for_date"], name="run_dates"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=apps.core.db.indexes.NonAsciiIndex(
                fields=[
                    "workflow_name",
                    "started_by",
                    "note",
                    "external_id",
                    "parameters",
                    "error",
                    "error_step",
                    "error_code",
                    "warning",
                ],
                name="run_non_ascii",
            ),
        ),
    ]
