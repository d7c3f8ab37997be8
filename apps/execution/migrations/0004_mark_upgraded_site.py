from typing import Any

from django.db import migrations


def mark_upgraded_site(apps: Any, schema_editor: Any) -> None:
    """A state with no location says that the site has run before it kept one."""
    states = apps.get_model("execution", "SiteState").objects
    last_run = (
        apps.get_model("runs", "Run").objects.order_by("-pk").values_list("queued_at", flat=True).first()
    )
    if last_run and not states.exists():
        states.create(location={}, advanced_at=last_run)


class Migration(migrations.Migration):
    dependencies = [("execution", "0003_reconciled_at"), ("runs", "0001_initial")]

    operations = [migrations.RunPython(mark_upgraded_site, migrations.RunPython.noop)]
