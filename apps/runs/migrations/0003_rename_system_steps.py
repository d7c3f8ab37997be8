from django.db import migrations, models


class Migration(migrations.Migration):
    """The column keeps its name, so no table changes."""

    dependencies = [("runs", "0002_unresolved_failures")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameField("run", "chores", "system_steps"),
                migrations.AlterField("run", "system_steps", models.JSONField(null=True, db_column="chores")),
            ]
        )
    ]
