from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="delivery",
            name="sent_to",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="incident",
            name="is_overtaken",
            field=models.BooleanField(default=False),
        ),
        migrations.AlterField(
            model_name="incident",
            name="kind",
            field=models.CharField(
                choices=[
                    ("failed", "Failed"),
                    ("late", "Late"),
                    ("missing", "Missing"),
                    ("too_long", "Running too long"),
                    ("no_rows", "No rows"),
                    ("fewer_rows", "Far fewer rows"),
                    ("more_rows", "Far more rows"),
                    ("rejected_rows", "Rejected rows"),
                    ("check_warning", "Check warning"),
                    ("no_work", "No work"),
                    ("skipped_slots", "Skipped slots"),
                ],
                max_length=20,
            ),
        ),
    ]
