from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0008_after"),
    ]

    operations = [
        migrations.AddField(
            model_name="backfill",
            name="is_unresolved",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="backfill",
            index=models.Index(
                condition=models.Q(("is_unresolved", True)), fields=["workflow"], name="backfill_unresolved"
            ),
        ),
    ]
