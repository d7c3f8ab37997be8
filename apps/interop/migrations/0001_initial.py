import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("nodes", "0001_initial"),
        ("runs", "0001_initial"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Report",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("host", models.BigIntegerField(default=0)),
                ("uid", models.CharField(max_length=200)),
                ("facts", models.JSONField(default=dict)),
                ("above", models.CharField(blank=True, max_length=200)),
                ("totals", models.JSONField(default=list)),
                ("below", models.JSONField(default=list)),
                ("heard_at", models.DateTimeField(null=True)),
                (
                    "node",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="nodes.node",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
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
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "host", "above"], name="report_by_parent"),
                    models.Index(
                        condition=models.Q(("heard_at__isnull", False)),
                        fields=["heard_at"],
                        name="report_open",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("tenant", "host", "uid"), name="report_unique")
                ],
            },
        ),
    ]
