from typing import Any

import django.db.models.deletion
from django.db import migrations, models


def add_findings(apps: Any, schema_editor: Any) -> None:
    """Each open incident of these kinds stands for the run that it names."""
    kinds = ("rejected_rows", "check_warning", "no_rows", "fewer_rows", "more_rows")
    incidents = apps.get_model("alerts", "Incident").objects.filter(closed_at=None, kind__in=kinds)
    for incident in incidents.exclude(run=None):
        incident.findings.create(run_id=incident.run_id, reason=incident.reason.partition(" It was for ")[0])


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0002_check_warnings_and_recipients"),
        ("runs", "0002_unresolved_failures"),
    ]

    operations = [
        migrations.CreateModel(
            name="Finding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("reason", models.TextField()),
                (
                    "incident",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="findings",
                        to="alerts.incident",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="runs.run"
                    ),
                ),
            ],
        ),
        migrations.RunPython(add_findings, migrations.RunPython.noop),
    ]
