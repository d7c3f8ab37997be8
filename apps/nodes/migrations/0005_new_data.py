from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("nodes", "0004_log_nodes")]

    operations = [migrations.AddField("node", "new_data_at", models.DateTimeField(null=True))]
