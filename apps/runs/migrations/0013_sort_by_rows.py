from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0012_wider_search"),
    ]

    operations = [
        migrations.AddIndex("run", models.Index(fields=["loaded"], name="run_by_loaded")),
    ]
