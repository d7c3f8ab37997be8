import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("permissions", "0001_initial"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Version",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField(null=True)),
                ("source", models.TextField()),
                ("routes", models.JSONField(default=dict)),
                ("has_parameters", models.BooleanField(default=False)),
                ("undo", models.PositiveSmallIntegerField(default=0)),
                ("has_copies", models.BooleanField(default=False)),
                ("takes_range", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("created_by", models.CharField(max_length=150)),
            ],
            options={
                "ordering": ["-number"],
            },
        ),
        migrations.CreateModel(
            name="Agent",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="Workers join it with: towpath worker --agent NAME",
                        max_length=100,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[A-Za-z0-9_][A-Za-z0-9_-]*\\Z",
                                "Use letters, digits, - and _ in an agent's name.",
                            )
                        ],
                    ),
                ),
                (
                    "description",
                    models.CharField(blank=True, help_text="Its tenants see this.", max_length=300),
                ),
                (
                    "tenants",
                    models.ManyToManyField(
                        blank=True,
                        help_text="Those that may pin workflows to it.",
                        related_name="+",
                        to="tenants.tenant",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Workflow",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("description", models.TextField(blank=True)),
                ("source_module", models.CharField(blank=True, max_length=300)),
                ("stream_prefix", models.CharField(editable=False, max_length=200)),
                ("former_names", models.JSONField(default=list, editable=False)),
                ("managed_from", models.TextField(blank=True, editable=False)),
                ("archived_at", models.DateTimeField(editable=False, null=True)),
                (
                    "checked_at",
                    models.DateTimeField(help_text="When a start last looked for work.", null=True),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="workflows",
                        to="tenants.tenant",
                    ),
                ),
                (
                    "type",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="permissions.workflowtype",
                    ),
                ),
                (
                    "version",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="workflows.version",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Watermark",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("stream", models.TextField()),
                ("target", models.TextField()),
                ("column", models.TextField()),
                ("value", models.TextField()),
                ("moved_at", models.DateTimeField()),
                (
                    "workflow",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="watermarks",
                        to="workflows.workflow",
                    ),
                ),
            ],
            options={
                "ordering": ["stream"],
            },
        ),
        migrations.AddField(
            model_name="version",
            name="workflow",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="versions", to="workflows.workflow"
            ),
        ),
        migrations.CreateModel(
            name="TableUse",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("identity", models.CharField(db_index=True, max_length=64)),
                ("label", models.TextField()),
                ("name", models.TextField(blank=True)),
                ("lock_key", models.CharField(blank=True, max_length=64)),
                ("is_copy", models.BooleanField()),
                ("is_read", models.BooleanField(default=False)),
                ("used_at", models.DateTimeField()),
                (
                    "version",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="workflows.version"
                    ),
                ),
                (
                    "workflow",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="table_uses",
                        to="workflows.workflow",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("rule", models.JSONField()),
                ("words", models.TextField()),
                ("is_enabled", models.BooleanField(default=False)),
                ("time_zone", models.CharField(max_length=64)),
                ("next_slot", models.DateTimeField(db_index=True, null=True)),
                ("last_slot", models.DateTimeField(null=True)),
                (
                    "workflow",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="schedule",
                        to="workflows.workflow",
                    ),
                ),
            ],
        ),
        migrations.AddConstraint(
            model_name="workflow",
            constraint=models.UniqueConstraint(fields=("tenant", "name"), name="workflow_name_unique"),
        ),
        migrations.AddConstraint(
            model_name="watermark",
            constraint=models.UniqueConstraint(fields=("workflow", "stream"), name="watermark_unique"),
        ),
        migrations.AddConstraint(
            model_name="version",
            constraint=models.UniqueConstraint(fields=("workflow", "number"), name="version_number_unique"),
        ),
        migrations.AddConstraint(
            model_name="tableuse",
            constraint=models.UniqueConstraint(
                fields=("workflow", "identity", "is_copy", "is_read"), name="table_use_unique"
            ),
        ),
    ]
