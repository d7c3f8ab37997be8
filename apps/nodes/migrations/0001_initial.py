import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import apps.core.db.indexes


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("runs", "0001_initial"),
        ("tenants", "0001_initial"),
        ("workflows", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Node",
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
                ("ancestors", models.JSONField(default=list)),
                ("step", models.CharField(max_length=300)),
                ("kind", models.CharField(max_length=15)),
                ("path", models.TextField()),
                ("context", models.JSONField(default=dict)),
                ("skip_reason", models.TextField(blank=True)),
                ("waits_for", models.TextField(blank=True)),
                ("is_blocked", models.BooleanField(default=False)),
                ("activity", models.CharField(blank=True, max_length=15)),
                ("outputs", models.JSONField(default=dict)),
                ("watermark_before", models.TextField(blank=True)),
                ("watermark_after", models.TextField(blank=True)),
                ("nested_types", models.TextField(blank=True)),
                ("iterations", models.PositiveIntegerField(null=True)),
                ("iterations_started", models.PositiveIntegerField(default=0)),
                ("iteration", models.PositiveIntegerField(null=True)),
                ("label", models.TextField(blank=True)),
                ("awaits_redo", models.BooleanField(default=False)),
                ("has_reports", models.BooleanField(default=False)),
                ("attempt", models.PositiveIntegerField(default=1)),
                ("is_current", models.BooleanField(default=True)),
                ("is_automatic", models.BooleanField(default=False)),
                ("is_excused", models.BooleanField(default=False)),
                ("retries", models.PositiveSmallIntegerField(default=0)),
                ("losses", models.PositiveSmallIntegerField(default=0)),
                ("doubted_claims", models.JSONField(default=list)),
                ("agent", models.CharField(max_length=100)),
                ("ready_at", models.DateTimeField(null=True)),
                ("claim", models.UUIDField(null=True)),
                ("lease_until", models.DateTimeField(null=True)),
                ("worker", models.CharField(blank=True, max_length=200)),
                ("has_begun", models.BooleanField(default=False)),
                ("lost_at", models.DateTimeField(null=True)),
                (
                    "callee",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="workflows.version",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="children",
                        to="nodes.node",
                    ),
                ),
                (
                    "previous",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="nodes.node",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="nodes",
                        to="runs.run",
                    ),
                ),
                (
                    "tenant",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tenants.tenant",
                    ),
                ),
                (
                    "version",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="workflows.version",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="LoopChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.PositiveIntegerField()),
                ("items", models.TextField()),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chunks",
                        to="nodes.node",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="LogLine",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField()),
                (
                    "level",
                    models.PositiveSmallIntegerField(
                        choices=[(10, "Debug"), (20, "Info"), (30, "Warning"), (40, "Error")]
                    ),
                ),
                ("message", models.TextField()),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="log",
                        to="runs.run",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="log",
                        to="nodes.node",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="FileOperation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField()),
                ("operation", models.CharField(max_length=15)),
                ("connection", models.CharField(max_length=100)),
                ("path", models.TextField()),
                ("destination", models.TextField(blank=True)),
                ("bytes", models.BigIntegerField(default=0)),
                ("rows", models.BigIntegerField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="file_operations",
                        to="runs.run",
                    ),
                ),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="file_operations",
                        to="nodes.node",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="RejectPart",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("causes", models.JSONField()),
                ("file", models.FileField(blank=True, max_length=200, upload_to="rejects")),
                (
                    "node",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="reject_parts",
                        to="nodes.node",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="reject_parts",
                        to="runs.run",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["parent", "run", "status"], name="node_by_parent"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["run", "status"], name="node_by_status"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["run", "kind"], name="node_by_kind"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["parent", "run", "iteration"], name="node_by_iteration"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["parent", "run", "attempt"], name="node_by_attempt"),
        ),
        migrations.AddIndex(
            model_name="node",
            index=apps.core.db.indexes.TrigramIndex(
                fields=["path", "label", "watermark_after", "warning", "error", "error_code"],
                name="node_search",
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("awaits_redo", True)), fields=["parent", "id"], name="node_redo"
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("ready_at__isnull", False)),
                fields=["agent", "tenant", "ready_at", "id"],
                name="node_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("lease_until__isnull", False)), fields=["lease_until"], name="node_leased"
            ),
        ),
        migrations.AddConstraint(
            model_name="loopchunk",
            constraint=models.UniqueConstraint(fields=("node", "start"), name="loop_chunk_unique"),
        ),
        migrations.AddIndex(
            model_name="logline",
            index=models.Index(fields=["run", "id"], name="log_by_run"),
        ),
        migrations.AddIndex(
            model_name="fileoperation",
            index=apps.core.db.indexes.TrigramIndex(
                fields=["operation", "connection", "path", "destination"], name="file_operation_search"
            ),
        ),
    ]
