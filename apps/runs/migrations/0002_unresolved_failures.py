from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("permissions", "0001_initial"),
        ("runs", "0001_initial"),
        ("tenants", "0001_initial"),
        ("workflows", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="found_no_work",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="is_unresolved",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="work_key",
            field=models.CharField(max_length=64, null=True),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("is_unresolved", True)), fields=["workflow", "-id"], name="run_unresolved"
            ),
        ),
    ]
