import django.core.validators
from django.db import migrations, models

import apps.tenants.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Tenant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "slug",
                    models.SlugField(
                        help_text="The tenant's site is at /t/SLUG/.",
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[a-z0-9][a-z0-9_-]*\\Z", "Use lower-case letters, digits, - and _."
                            )
                        ],
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                (
                    "time_zone",
                    models.CharField(
                        default="UTC", max_length=64, validators=[apps.tenants.models.validate_time_zone]
                    ),
                ),
                (
                    "max_running_nodes",
                    models.PositiveIntegerField(
                        default=8,
                        help_text="How many of this tenant's steps may run at once.",
                        validators=[django.core.validators.MinValueValidator(1)],
                    ),
                ),
                (
                    "required_sign_in",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("", "Any method"),
                            ("totp", "A code from an authenticator app"),
                            ("oidc", "Single sign-on (OpenID Connect)"),
                        ],
                        default="",
                        max_length=4,
                    ),
                ),
                ("keep_runs_days", models.PositiveIntegerField(blank=True, default=400, null=True)),
                ("keep_logs_days", models.PositiveIntegerField(blank=True, default=400, null=True)),
                ("keep_rejects_days", models.PositiveIntegerField(blank=True, default=400, null=True)),
                (
                    "retention_due_at",
                    models.DateTimeField(default=apps.tenants.models.plan_retention, editable=False),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("served_at", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
    ]
