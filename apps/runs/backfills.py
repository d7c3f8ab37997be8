"""The models of back-fills. `apps/execution/backfills/` starts and drives them."""

from django.conf import settings
from django.db import models

from apps.permissions.models import WorkflowType
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.runs.status import Status
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow


class Backfill(models.Model):
    """A request to run a workflow once for each day of a range. Its runs are made as it has room for them."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="backfills")
    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="backfills")
    type = models.ForeignKey(WorkflowType, models.PROTECT, related_name="+", db_index=False)
    first_day = models.DateField()
    last_day = models.DateField()
    parallel = models.PositiveSmallIntegerField(default=1)
    stop_on_error = models.BooleanField(default=False)
    # Whether days that are loaded already run again. None does so only where the steps make it harmless.
    reload = models.BooleanField(null=True)
    parameters = models.JSONField(default=dict)  # only those that differ from their defaults
    trigger = models.CharField(max_length=15)  # that of its runs
    starter = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    started_by = models.CharField(max_length=150)
    queued_at = models.DateTimeField()
    stopped_at = models.DateTimeField(null=True)  # from then on it starts no day
    finished_at = models.DateTimeField(null=True)
    error = models.TextField(blank=True)  # why Towpath stopped it
    # It ended with a failure, and its days have been neither loaded nor given up since.
    is_unresolved = models.BooleanField(default=False)
    # A lease that `towpath backfill` keeps renewing while it executes the days in the foreground.
    attended_until = models.DateTimeField(null=True)

    ownership = Ownership(tenant="tenant", type="type", starter="starter")
    objects = RestrictedQuerySet["Backfill"].as_manager()

    class Meta:
        ordering = ["-id"]
        indexes = [
            models.Index(fields=["workflow"], name="backfill_active", condition=models.Q(finished_at=None)),
            models.Index(
                fields=["workflow"], name="backfill_unresolved", condition=models.Q(is_unresolved=True)
            ),
        ]

    def __str__(self) -> str:
        return f"Back-fill {self.pk}"

    @property
    def is_active(self) -> bool:
        return self.finished_at is None


class DayState(models.TextChoices):
    PENDING = "pending"
    RUNNING = "running"
    LOADED = "loaded"
    SKIPPED = "skipped"  # it needed no run
    FAILED = "failed"
    STOPPED = "stopped"  # its run was stopped, or the back-fill ended before it began
    UNDONE = "undone"
    # In place of LOADED, once the run that could tell has been deleted:
    WARNING = "warning"
    NO_ROWS = "no_rows"


class BackfillDay(models.Model):
    backfill = models.ForeignKey(Backfill, models.CASCADE, related_name="days", db_index=False)
    date = models.DateField()
    # As the back-fill last saw it. Its run may have been restarted or undone since.
    state = models.CharField(max_length=10, choices=DayState, default=DayState.PENDING)
    run = models.ForeignKey("runs.Run", models.SET_NULL, null=True, related_name="backfill_days")
    note = models.TextField(blank=True)  # why it was given no run

    class Meta:
        ordering = ["date"]
        constraints = [models.UniqueConstraint(fields=["backfill", "date"], name="backfill_day_unique")]

    def __str__(self) -> str:
        return str(self.date)


class DeletedRun(models.Model):
    """What is kept of a deleted run whose workflow reads its date, so that the day is not loaded twice."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="+", db_index=False)
    run_id = models.BigIntegerField()
    for_date = models.DateField(null=True)  # none for a Truncate and Reset, which emptied every day
    work_key = models.CharField(max_length=64, blank=True)
    status = models.CharField(max_length=15, choices=Status)
    has_no_rows = models.BooleanField(default=False)  # it succeeded, and its copies read nothing
    finished_at = models.DateTimeField()

    class Meta:
        indexes = [models.Index(fields=["workflow", "for_date"], name="deleted_run_by_date")]

    def __str__(self) -> str:
        return f"Run {self.run_id}"
