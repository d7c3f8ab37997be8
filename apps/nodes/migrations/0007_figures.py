from django.db import migrations, models

from apps.core.db.operations import AddFieldInPlace


class Migration(migrations.Migration):
    dependencies = [
        ("nodes", "0006_repeatable_reports"),
    ]

    operations = [
        migrations.AddField("node", "shifted_start", models.DateTimeField(null=True)),
        migrations.AddField(
            "node",
            "undo_status",
            models.CharField(
                choices=[("undone", "Undone"), ("partly_undone", "Partly undone")], max_length=15, null=True
            ),
        ),
        AddFieldInPlace("node", "sql_received", models.BigIntegerField(db_default=0, default=0)),
        AddFieldInPlace("node", "sql_loaded", models.BigIntegerField(db_default=0, default=0)),
    ]
