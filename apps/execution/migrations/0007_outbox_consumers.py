from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("execution", "0006_tenantdispatch"),
    ]

    operations = [
        migrations.AddField(
            model_name="runchange",
            name="consumer",
            field=models.CharField(default="rollups", max_length=20),
        ),
        migrations.AddIndex(
            model_name="runchange",
            index=models.Index(fields=["consumer", "id"], name="run_change_pending"),
        ),
        migrations.AlterField(
            model_name="processheartbeat",
            name="kind",
            field=models.CharField(choices=[("worker", "Worker"), ("clock", "Scheduler")], max_length=10),
        ),
    ]
