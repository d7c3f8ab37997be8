from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("nodes", "0003_replicate_nodes"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="listed_tables",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="rejectpart",
            name="table",
            field=models.TextField(blank=True),
        ),
    ]
