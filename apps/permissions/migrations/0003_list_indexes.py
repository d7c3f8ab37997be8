from django.db import migrations, models

import apps.core.db.indexes


class Migration(migrations.Migration):
    dependencies = [
        ("permissions", "0002_site_tokens"),
        ("tenants", "0004_tenant_lifecycle"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="auditevent",
            index=models.Index(fields=["at"], name="audit_by_time"),
        ),
        migrations.AddIndex(
            model_name="auditevent",
            index=apps.core.db.indexes.TrigramIndex(
                fields=["actor", "action", "subject", "details"], name="audit_search"
            ),
        ),
    ]
