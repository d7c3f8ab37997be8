from typing import Any

from django.db import migrations

NAMES = {"RunSource": "jobs", "AuditSource": "audit"}


def store_names(apps: Any, schema_editor: Any) -> None:
    for class_name, name in NAMES.items():
        apps.get_model("exports", "Export").objects.filter(source__endswith=f":{class_name}").update(
            source=name
        )


class Migration(migrations.Migration):
    dependencies = [("exports", "0001_initial")]

    operations = [migrations.RunPython(store_names)]
