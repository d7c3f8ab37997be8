from django.db import migrations, models

from apps.core.db.operations import AddFieldInPlace


class Migration(migrations.Migration):
    dependencies = [
        ("monitoring", "0001_initial"),
    ]

    operations = [
        AddFieldInPlace("share", "undone", models.BigIntegerField(db_default=0, default=0)),
        AddFieldInPlace("rollup", "undone", models.BigIntegerField(db_default=0, default=0)),
    ]
