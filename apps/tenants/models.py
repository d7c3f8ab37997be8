from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from django.core.exceptions import ValidationError
from django.core.validators import MinValueValidator, RegexValidator
from django.db import models
from django.utils import timezone

from apps.core.errors import Refused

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


class Suspended(Refused):
    """The tenant is suspended, or is being deleted."""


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
    resumed_at = models.DateTimeField(null=True, blank=True, editable=False)
    deleting_since = models.DateTimeField(null=True, blank=True, editable=False)
    deletion_note = models.TextField(blank=True, editable=False)  # what the deletion is waiting for
    # One more than the number of deleted tenants that had this slug.
    generation = models.PositiveIntegerField(default=1, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)

    @property
    def state(self) -> str:
        return "deleting" if self.deleting_since else "suspended" if self.suspended_at else "active"

    @property
    def ledger_name(self) -> str:
        """Its name in targets' ledgers, which outlast a tenant. A slug cannot hold the tilde."""
        return self.slug if self.generation == 1 else f"{self.slug}~{self.generation}"

    def explain_inactive(self) -> str:
        """Return why nothing may start in this tenant, or "" if it is active."""
        if self.deleting_since:
            return f"The tenant {self.slug} is being deleted."
        return (
            f"The tenant {self.slug} is suspended. A site admin can resume it." if self.suspended_at else ""
        )

    def require_active(self) -> None:
        if reason := self.explain_inactive():
            raise Suspended(reason)
