from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("execution", "0010_agent_requests"),
    ]

    operations = [
        migrations.AddField("tableload", "counts", models.JSONField(null=True)),
    ]
