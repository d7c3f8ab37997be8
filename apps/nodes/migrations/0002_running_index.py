from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("nodes", "0001_initial"),
        ("runs", "0003_rename_system_steps"),
        ("tenants", "0002_remove_tenant_served_at"),
        ("workflows", "0001_initial"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                condition=models.Q(("lease_until__isnull", False)), fields=["tenant"], name="node_running"
            ),
        ),
    ]
