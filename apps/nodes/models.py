import logging

from django.db import models

from apps.engine.definition.workflow import Step
from apps.permissions.restricting import Ownership, RestrictedQuerySet
from apps.runs.models import Run, Tracked
from apps.tenants.models import Tenant
from apps.workflows.models import Version

THROUGH_RUN = Ownership(tenant="run__tenant", type="run__type", starter="run__starter")


class Node(Tracked):
    """One execution of one step in a run: an attempt, or a loop's iteration."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="nodes", db_index=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False)
    parent = models.ForeignKey("self", models.CASCADE, null=True, related_name="children")
    ancestors = models.JSONField(default=list)  # ids, outermost first
    version = models.ForeignKey(Version, models.CASCADE, null=True, related_name="+")  # None for a chore
    step = models.CharField(max_length=300)
    kind = models.CharField(max_length=15)
    path = models.TextField()  # the execution path, the same for every attempt
    iteration = models.PositiveIntegerField(null=True)
    attempt = models.PositiveIntegerField(default=1)
    previous = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")  # the attempt before
    is_current = models.BooleanField(default=True)  # false once a later attempt has taken its place
    is_automatic = models.BooleanField(default=False)  # a retry that no person asked for
    skip_reason = models.TextField(blank=True)
    is_blocked = models.BooleanField(default=False)  # skipped because of a failure or Stop
    warning = models.TextField(blank=True)
    activity = models.CharField(max_length=15, blank=True)
    outputs = models.JSONField(default=dict)
    watermark_before = models.TextField(blank=True)
    watermark_after = models.TextField(blank=True)

    # Dispatch. A node can be claimed while it has `ready_at`, and is claimed while it has `lease_until`.
    agent = models.CharField(max_length=100)
    ready_at = models.DateTimeField(null=True)
    claim = models.UUIDField(null=True)
    lease_until = models.DateTimeField(null=True)
    worker = models.CharField(max_length=200, blank=True)
    has_begun = models.BooleanField(default=False)  # it got its locks, so it may have written
    lost_at = models.DateTimeField(null=True)  # from here on, only settling may end it
    losses = models.PositiveSmallIntegerField(default=0)  # workers lost by the attempts before it

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["Node"].as_manager()

    class Meta:
        ordering = ["id"]
        indexes = [
            models.Index(fields=["run", "parent", "id"], name="node_by_parent"),
            models.Index(fields=["run", "status"], name="node_by_status"),
            models.Index(
                fields=["agent", "tenant", "ready_at", "id"],
                name="node_ready",
                condition=models.Q(ready_at__isnull=False),
            ),
            models.Index(
                fields=["lease_until"], name="node_leased", condition=models.Q(lease_until__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return self.path

    @property
    def spec(self) -> Step:
        """The step that this node executes."""
        definition = self.version.definition if self.version else self.run.definition
        return definition.steps_by_id[self.step]


class Level(models.IntegerChoices):
    DEBUG = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class LogLine(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="log", db_index=False)
    node = models.ForeignKey(Node, models.CASCADE, null=True, related_name="log")
    at = models.DateTimeField()
    level = models.PositiveSmallIntegerField(choices=Level)
    message = models.TextField()

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["LogLine"].as_manager()

    class Meta:
        ordering = ["id"]
        indexes = [models.Index(fields=["run", "id"], name="log_by_run")]

    def __str__(self) -> str:
        return self.message


class FileOperation(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="file_operations")
    node = models.ForeignKey(Node, models.CASCADE, related_name="file_operations")
    at = models.DateTimeField()
    operation = models.CharField(max_length=15)
    connection = models.CharField(max_length=100)
    path = models.TextField()
    destination = models.TextField(blank=True)
    bytes = models.BigIntegerField(default=0)
    rows = models.BigIntegerField(null=True)

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["FileOperation"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.operation} {self.path}"


class RejectPart(models.Model):
    """Some of a node's rejected rows. Without diagnostics it has their causes but no file."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="reject_parts")
    node = models.ForeignKey(Node, models.CASCADE, related_name="reject_parts")
    causes = models.JSONField()  # a list of [code, column, reason, rows]
    file = models.FileField(upload_to="rejects", max_length=200, blank=True)

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["RejectPart"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.rows} rejected rows"

    @property
    def rows(self) -> int:
        return sum(cause[-1] for cause in self.causes)
