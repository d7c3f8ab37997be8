from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0005_polls")]

    operations = [migrations.AddField("run", "new_data_at", models.DateTimeField(null=True))]
