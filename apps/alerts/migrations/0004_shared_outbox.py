from typing import Any

from django.db import migrations


def move_entries(apps: Any, schema_editor: Any) -> None:
    schema_editor.execute(
        "INSERT INTO execution_runchange (consumer, run_id, is_deletion) "
        "SELECT 'alerts', run_id, false FROM alerts_unjudged ORDER BY id"
    )


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0003_findings"),
        ("execution", "0007_outbox_consumers"),
    ]

    operations = [
        migrations.RunPython(move_entries, migrations.RunPython.noop),
        migrations.DeleteModel(name="Unjudged"),
    ]
