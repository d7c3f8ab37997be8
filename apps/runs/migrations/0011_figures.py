from django.db import migrations, models

from apps.core.db.operations import AddFieldInPlace


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0010_deleted_days"),
    ]

    operations = [
        migrations.RemoveIndex("run", "run_by_loaded"),
        migrations.AddField("run", "shifted_start", models.DateTimeField(null=True)),
        migrations.AddField(
            "run",
            "undo_status",
            models.CharField(
                choices=[("undone", "Undone"), ("partly_undone", "Partly undone")], max_length=15, null=True
            ),
        ),
        AddFieldInPlace("run", "sql_received", models.BigIntegerField(db_default=0, default=0)),
        AddFieldInPlace("run", "sql_loaded", models.BigIntegerField(db_default=0, default=0)),
        migrations.AddIndex(
            "run", models.Index(models.F("loaded") - models.F("sql_loaded"), name="run_by_records")
        ),
        migrations.AddIndex(
            "run",
            models.Index(
                condition=models.Q(("undo_status__isnull", False)),
                fields=["undo_status", "tenant"],
                name="run_undone",
            ),
        ),
    ]
