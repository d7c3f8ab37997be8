from typing import Any, Self

from django.conf import settings
from django.db import models
from django.utils import timezone

from apps.permissions.models import Member, WorkflowType
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow


class Kind(models.TextChoices):
    FAILED = "failed"
    LATE = "late"
    MISSING = "missing"
    STALE = "stale"
    TOO_LONG = "too_long", "Running too long"
    NO_ROWS = "no_rows", "No rows"
    FEWER_ROWS = "fewer_rows", "Far fewer rows"
    MORE_ROWS = "more_rows", "Far more rows"
    REJECTED = "rejected_rows", "Rejected rows"
    CHECK_WARNING = "check_warning", "Check warning"
    NO_WORK = "no_work", "No work"
    SKIPPED = "skipped_slots", "Skipped slots"
    BACKFILL_FAILED = "backfill_failed", "Back-fill failed"
    DIFFERENCES = "differences"
    VERIFY_FAILED = "verify_failed", "Verify failed"
    SCHEMA_LOSS = "schema_loss", "Lost table or column"
    SCHEMA_CHANGE = "schema_change", "Schema change"
    RETAINED_WAL = "retained_wal", "Retained WAL"
    SLOT_DROPPED = "slot_dropped", "Replication slot dropped"
    SLOT_LEFT = "slot_left", "Leftover replication slot"
    AGENT_SILENT = "agent_silent", "Silent agent"


VOLUME_KINDS = (Kind.NO_ROWS, Kind.FEWER_ROWS, Kind.MORE_ROWS)
# The kinds that are found in successful runs.
FINDING_KINDS = (Kind.REJECTED, Kind.CHECK_WARNING, *VOLUME_KINDS)
# The kinds that concern one run's work, so a run that did other work does not close them.
WORK_KINDS = (Kind.FAILED, Kind.SKIPPED, *FINDING_KINDS)
DISMISSABLE_KINDS = (
    *WORK_KINDS,
    Kind.DIFFERENCES,
    Kind.VERIFY_FAILED,
    Kind.SCHEMA_LOSS,
    Kind.SLOT_DROPPED,
    Kind.BACKFILL_FAILED,
)
# An archived workflow has no other incidents, but its slot can still fill a disk.
UNARCHIVED_KINDS = tuple(kind for kind in Kind if kind != Kind.SLOT_LEFT)
# A suspended tenant's slots can too, so the site's channels still get these.
SLOT_KINDS = (Kind.RETAINED_WAL, Kind.SLOT_DROPPED, Kind.SLOT_LEFT)
# These need no action, so they close at once, send no recovery, and go only to rules that name them.
NOTICE_KINDS = (Kind.SCHEMA_CHANGE,)


class Mute(models.Model):
    """A period in which a workflow's incidents are shown but not sent."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="+", db_index=False)
    kind = models.CharField(max_length=20, blank=True)  # empty for every kind
    until = models.DateTimeField()
    muted_by = models.CharField(max_length=200)

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = RestrictedQuerySet["Mute"].as_manager()

    class Meta:
        ordering = ["-id"]
        constraints = [models.UniqueConstraint(fields=["workflow", "kind"], name="mute_unique")]

    def __str__(self) -> str:
        return f"{self.workflow}: {self.kind or 'every kind'}"


class IncidentQuerySet(RestrictedQuerySet["Incident"]):
    def restrict(self, member: Member, action: str = "view") -> Self:
        """Also require access to the workflow's present type, since an incident describes its state."""
        rows = super().restrict(member, action)
        if member.role.is_admin:
            return rows
        return rows.filter(workflow__type__in=sorted(member.find_types(action)))

    def with_state(self) -> Any:
        kinds = models.Q(kind="") | models.Q(kind=models.OuterRef("kind"))
        mutes = Mute.objects.filter(kinds, workflow=models.OuterRef("workflow"), until__gt=timezone.now())
        state = models.Case(
            models.When(closed_at=None, then=models.Value("open")), default=models.Value("recovered")
        )
        is_suspended = models.Q(tenant__suspended_at__isnull=False) & ~models.Q(kind__in=SLOT_KINDS)
        is_muted = models.ExpressionWrapper(is_suspended | models.Exists(mutes), models.BooleanField())
        return self.annotate(is_muted=is_muted, state=state).select_related("workflow", "tenant")


class Incident(models.Model):
    """One kind of problem with one workflow, from its detection until recovery."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="+")
    type = models.ForeignKey(WorkflowType, models.CASCADE, related_name="+", db_index=False)
    starter = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="+")
    kind = models.CharField(max_length=20, choices=Kind)
    reason = models.TextField()
    error_code = models.CharField(max_length=60, blank=True)  # of its run, if that failed
    opened_at = models.DateTimeField()
    closed_at = models.DateTimeField(null=True)
    recovery = models.TextField(blank=True)
    recovered_by = models.BigIntegerField(null=True)  # the id of the run that closed it, if history keeps it
    is_overtaken = models.BooleanField(default=False)  # later runs went well, but did other work
    is_announced = models.BooleanField(default=False)  # its opening has been routed
    has_news = models.BooleanField(default=True)  # its opening or its recovery awaits routing

    cause = ""  # not stored: see `attach_causes`

    ownership = Ownership(tenant="tenant", type="type", starter="starter")
    objects = IncidentQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]
        constraints = [
            models.UniqueConstraint(
                fields=["workflow", "kind"], condition=models.Q(closed_at=None), name="incident_open_once"
            )
        ]
        indexes = [models.Index(fields=["id"], condition=models.Q(has_news=True), name="incident_news")]

    def __str__(self) -> str:
        return f"{self.workflow}: {self.get_kind_display()}"

    @property
    def can_be_dismissed(self) -> bool:
        return self.closed_at is None and self.kind in DISMISSABLE_KINDS


class Finding(models.Model):
    """A problem in a successful run. It keeps its incident open until the work is redone without it."""

    incident = models.ForeignKey(Incident, models.CASCADE, related_name="findings")
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    reason = models.TextField()

    def __str__(self) -> str:
        return self.reason


class Medium(models.TextChoices):
    EMAIL = "email"
    SLACK = "slack"
    TEAMS = "teams"
    WEBHOOK = "webhook"


class Channel(models.Model):
    """A destination for alerts. A channel with no tenant belongs to the site, and covers every tenant."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, null=True, blank=True, related_name="+")
    name = models.CharField(max_length=100)
    medium = models.CharField(max_length=10, choices=Medium)
    recipients = models.JSONField(default=list, blank=True)
    sealed_url = models.TextField(blank=True, editable=False)

    ownership = Ownership(tenant="tenant")
    objects = RestrictedQuerySet["Channel"].as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Rule(models.Model):
    """A filter for the incidents that are sent to a channel. An empty list means all, except notices."""

    channel = models.ForeignKey(Channel, models.CASCADE, related_name="rules")
    kinds = models.JSONField(default=list, blank=True)
    types = models.JSONField(default=list, blank=True)

    ownership = Ownership(tenant="channel__tenant")
    objects = RestrictedQuerySet["Rule"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"Rule for {self.channel}"

    def matches(self, incident: Incident) -> bool:
        return (
            self.channel.tenant_id in (None, incident.tenant_id)
            and (incident.kind in self.kinds if self.kinds else incident.kind not in NOTICE_KINDS)
            and (not self.types or incident.workflow.type_id in self.types)
        )


class Delivery(models.Model):
    """One message to one channel."""

    class State(models.TextChoices):
        PENDING = "pending"
        SENT = "sent"
        FAILED = "failed"

    channel = models.ForeignKey(Channel, models.CASCADE, related_name="deliveries")
    subject = models.TextField(blank=True)
    events = models.JSONField(default=list)
    sent_to = models.JSONField(default=list)  # the recipients that the mail server has accepted
    is_test = models.BooleanField(default=False)
    state = models.CharField(max_length=10, choices=State, default=State.PENDING)
    attempts = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True)
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(null=True, db_index=True)  # empty once it is sent, or given up
    leased_until = models.DateTimeField(null=True)  # while a worker is sending it

    ownership = Ownership(tenant="channel__tenant")
    objects = RestrictedQuerySet["Delivery"].as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return self.subject


class Watch(models.Model):
    """The end of a workflow's latest evaluated run, and when to check next for missing runs."""

    workflow = models.OneToOneField(Workflow, models.CASCADE, primary_key=True, related_name="+")
    judged_until = models.DateTimeField()
    is_idle = models.BooleanField(default=False)  # its latest start found no work
    look_at = models.DateTimeField(null=True, db_index=True)

    def __str__(self) -> str:
        return str(self.workflow)


class Round(models.Model):
    """When an alert task is next due. The scheduler that advances `due_at` runs the task."""

    name = models.CharField(max_length=20, primary_key=True)
    due_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
