import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("execution", "0005_rename_models"),
        ("tenants", "0002_remove_tenant_served_at"),
    ]

    operations = [
        migrations.CreateModel(
            name="TenantDispatch",
            fields=[
                (
                    "tenant",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="dispatch",
                        serialize=False,
                        to="tenants.tenant",
                    ),
                ),
                ("served_at", models.DateTimeField()),
            ],
        ),
    ]
