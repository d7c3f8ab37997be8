from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0004_verify")]

    operations = [
        migrations.AddField(model_name="run", name="is_poll", field=models.BooleanField(default=False)),
        migrations.AddField(model_name="run", name="is_routine", field=models.BooleanField(default=False)),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("is_routine", True)), fields=["tenant", "-id"], name="run_routine"
            ),
        ),
    ]
