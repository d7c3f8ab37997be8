import datetime

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import apps.core.db.indexes
import apps.core.db.time_of_day


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("permissions", "0001_initial"),
        ("tenants", "0001_initial"),
        ("workflows", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("waiting", "Waiting"),
                            ("running", "Running"),
                            ("running_error", "Running Error"),
                            ("stopping", "Stopping"),
                            ("success", "Success"),
                            ("warning", "Warning"),
                            ("failed", "Failed"),
                            ("error", "Error"),
                            ("cancelled", "Cancelled"),
                            ("skipped", "Skipped"),
                            ("no_work", "No Work"),
                        ],
                        default="queued",
                        max_length=15,
                    ),
                ),
                ("queued_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("duration", models.DurationField(null=True)),
                ("received", models.BigIntegerField(default=0)),
                ("loaded", models.BigIntegerField(default=0)),
                ("inserted", models.BigIntegerField(default=0)),
                ("updated", models.BigIntegerField(default=0)),
                ("skipped", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("deleted", models.BigIntegerField(default=0)),
                ("files", models.BigIntegerField(default=0)),
                ("bytes", models.BigIntegerField(default=0)),
                ("is_counted", models.BooleanField(default=True)),
                ("error_step", models.TextField(blank=True)),
                ("error_code", models.CharField(blank=True, max_length=60)),
                ("error", models.TextField(blank=True)),
                ("trace", models.TextField(blank=True)),
                ("warning", models.TextField(blank=True)),
                ("workflow_name", models.CharField(max_length=100)),
                (
                    "trigger",
                    models.CharField(
                        choices=[
                            ("browser", "On demand"),
                            ("api", "API"),
                            ("command", "Command line"),
                            ("schedule", "Schedule"),
                            ("listener", "Listener"),
                            ("workflow", "Another workflow"),
                            ("external", "Another tool"),
                        ],
                        max_length=15,
                    ),
                ),
                (
                    "execution_type",
                    models.GeneratedField(
                        choices=[("automatic", "Automatic"), ("manual", "Manual")],
                        db_persist=True,
                        expression=models.Case(
                            models.When(
                                then=models.Value("manual"), trigger__in=["browser", "api", "command"]
                            ),
                            default=models.Value("automatic"),
                        ),
                        output_field=models.CharField(max_length=10),
                    ),
                ),
                ("external_id", models.CharField(blank=True, max_length=200)),
                ("note", models.CharField(blank=True, max_length=500)),
                ("started_by", models.CharField(blank=True, max_length=150)),
                (
                    "scope",
                    models.CharField(
                        choices=[
                            ("workflow", "Workflow"),
                            ("single_node", "Single Node"),
                            ("test", "Test"),
                            ("schema_change", "Schema change"),
                            ("reset", "Reset"),
                            ("undo", "Undo"),
                            ("reload", "Rejected rows"),
                        ],
                        default="workflow",
                        max_length=15,
                    ),
                ),
                ("parameters", models.JSONField(default=dict)),
                ("for_date", models.DateField(default=datetime.date.today)),
                ("slot", models.DateTimeField(null=True)),
                ("agent", models.CharField(default="default", max_length=100)),
                ("payload", models.FileField(blank=True, max_length=200, upload_to="")),
                ("generation", models.PositiveIntegerField(default=0)),
                ("only_steps", models.JSONField(null=True)),
                ("window", models.JSONField(null=True)),
                ("chores", models.JSONField(null=True)),
                ("reloads", models.BigIntegerField(null=True)),
                ("undone_in", models.JSONField(default=list)),
                ("undone_at", models.DateTimeField(null=True)),
                ("is_probing", models.BooleanField(default=False)),
                ("restarts", models.PositiveIntegerField(default=0)),
                ("own_restarts", models.PositiveIntegerField(default=0)),
                ("log_lines", models.PositiveIntegerField(default=0)),
                ("log_removed_at", models.DateTimeField(null=True)),
                ("rejects_removed_at", models.DateTimeField(null=True)),
                ("attended_until", models.DateTimeField(null=True)),
                (
                    "caused_by",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="runs.run",
                    ),
                ),
                (
                    "follows",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="followers",
                        to="runs.run",
                    ),
                ),
                (
                    "starter",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="tenants.tenant",
                    ),
                ),
                (
                    "type",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="permissions.workflowtype",
                    ),
                ),
                (
                    "version",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="workflows.version",
                    ),
                ),
                (
                    "workflow",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="workflows.workflow",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
                "indexes": [
                    models.Index(fields=["tenant", "-id"], name="run_by_tenant"),
                    models.Index(fields=["workflow", "-id"], name="run_by_workflow"),
                    models.Index(fields=["workflow", "status"], name="run_by_workflow_status"),
                    models.Index(fields=["status", "tenant", "-id"], name="run_by_status"),
                    models.Index(
                        condition=models.Q(("scope", "workflow"), _negated=True),
                        fields=["scope", "tenant"],
                        name="run_by_scope",
                    ),
                    models.Index(fields=["workflow_name"], name="run_by_workflow_name"),
                    models.Index(fields=["started_at"], name="run_by_started_at"),
                    models.Index(fields=["finished_at"], name="run_by_finished_at"),
                    models.Index(fields=["duration"], name="run_by_duration"),
                    models.Index(fields=["execution_type"], name="run_by_execution_type"),
                    models.Index(fields=["for_date"], name="run_by_for_date"),
                    models.Index(fields=["restarts"], name="run_by_restarts"),
                    models.Index(fields=["external_id"], name="run_by_external_id"),
                    models.Index(fields=["note"], name="run_by_note"),
                    models.Index(fields=["started_by"], name="run_by_started_by"),
                    models.Index(fields=["loaded"], name="run_by_loaded"),
                    models.Index(fields=["trigger"], name="run_by_trigger"),
                    models.Index(fields=["agent"], name="run_by_agent"),
                    models.Index(apps.core.db.time_of_day.UtcTime("started_at"), name="run_by_time_of_day"),
                    apps.core.db.indexes.TrigramIndex(
                        fields=["workflow_name", "started_by", "error", "note", "external_id", "parameters"],
                        name="run_search",
                    ),
                    models.Index(
                        condition=models.Q(("attended_until__isnull", False)),
                        fields=["attended_until"],
                        name="run_attended",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("slot__isnull", False)),
                        fields=("workflow", "slot"),
                        name="run_slot_unique",
                    )
                ],
            },
        ),
    ]
