from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from django.core.exceptions import ValidationError
from django.core.validators import MinValueValidator, RegexValidator
from django.db import models
from django.utils import timezone

DEFAULT_RETENTION_DAYS = 400  # a year, and the same month a year before
RETENTION_INTERVAL = timedelta(hours=1)


def plan_retention() -> datetime:
    return timezone.now() + RETENTION_INTERVAL


@cache
def list_time_zones() -> list[str]:
    return sorted(available_timezones())  # cached, since each call opens hundreds of files


def validate_time_zone(name: str) -> None:
    if name not in list_time_zones():
        raise ValidationError("Use the name of a time zone, such as Europe/Paris or UTC.")


class Requirement(models.TextChoices):
    """How a tenant's members must have signed in."""

    NONE = "", "Any method"
    TOTP = "totp", "A code from an authenticator app"
    OIDC = "oidc", "Single sign-on (OpenID Connect)"


class Tenant(models.Model):
    """An organisation or folder. Everything that users make belongs to exactly one."""

    slug = models.SlugField(
        unique=True,
        validators=[RegexValidator(r"^[a-z0-9][a-z0-9_-]*\Z", "Use lower-case letters, digits, - and _.")],
        help_text="The tenant's site is at /t/SLUG/.",
    )
    name = models.CharField(max_length=100)
    time_zone = models.CharField(max_length=64, default="UTC", validators=[validate_time_zone])
    max_running_nodes = models.PositiveIntegerField(
        default=8,
        validators=[MinValueValidator(1)],
        help_text="How many of this tenant's steps may run at once.",
    )
    required_sign_in = models.CharField(max_length=4, choices=Requirement, blank=True, default="")
    # NULL keeps for ever.
    keep_runs_days = models.PositiveIntegerField(null=True, blank=True, default=DEFAULT_RETENTION_DAYS)
    keep_logs_days = models.PositiveIntegerField(null=True, blank=True, default=DEFAULT_RETENTION_DAYS)
    keep_rejects_days = models.PositiveIntegerField(null=True, blank=True, default=DEFAULT_RETENTION_DAYS)
    retention_due_at = models.DateTimeField(default=plan_retention, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    # While set, no run starts and members are turned away. A tenant that is being deleted is suspended too.
    suspended_at = models.DateTimeField(null=True, blank=True, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)
