from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0007_stale_kind"),
    ]

    operations = [
        migrations.AlterField(
            model_name="incident",
            name="kind",
            field=models.CharField(
                choices=[
                    ("failed", "Failed"),
                    ("late", "Late"),
                    ("missing", "Missing"),
                    ("stale", "Stale"),
                    ("too_long", "Running too long"),
                    ("no_rows", "No rows"),
                    ("fewer_rows", "Far fewer rows"),
                    ("more_rows", "Far more rows"),
                    ("rejected_rows", "Rejected rows"),
                    ("check_warning", "Check warning"),
                    ("no_work", "No work"),
                    ("skipped_slots", "Skipped slots"),
                    ("backfill_failed", "Back-fill failed"),
                    ("differences", "Differences"),
                    ("verify_failed", "Verify failed"),
                    ("schema_loss", "Lost table or column"),
                    ("schema_change", "Schema change"),
                    ("retained_wal", "Retained WAL"),
                    ("slot_dropped", "Replication slot dropped"),
                    ("slot_left", "Leftover replication slot"),
                ],
                max_length=20,
            ),
        ),
    ]
