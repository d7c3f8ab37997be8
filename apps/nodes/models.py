import logging
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Self

from django.db import models

from apps.core.db.indexes import TrigramIndex
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.runs.figures import Records
from apps.runs.models import DRY_SCOPES, Run, Tracked
from apps.storage.services import discard_on_delete
from apps.tenants.models import Tenant
from apps.workflows.models import Version, Workflow

if TYPE_CHECKING:
    from apps.engine.definition.step import Step
    from apps.engine.definition.workflow import Definition

THROUGH_RUN = Ownership(tenant="run__tenant", type="run__type", starter="run__starter", node="node__")
NODE_SEARCH_FIELDS = (
    *("path", "label", "watermark_after", "warning"),
    *("error", "error_code", "skip_reason", "waits_for"),
)
FILE_SEARCH_FIELDS = ("operation", "connection", "path", "destination")


class Kind:
    """The kinds of node that the orchestrator runs. Any other node has its step's kind, such as copy."""

    GROUP = "group"
    LOOP = "loop"
    WORKFLOW = "workflow"
    HANDLER = "handler"
    QUEUE = "queue"  # queues a run of another workflow
    PROBE = "probe"  # looks for work before a run's steps start
    VERIFY = "verify"  # compares a copy's target with its source
    LOG = "apply_log"  # applies the source's log to all tables of a replicate step
    EXTERNAL = "external"  # not a step: a job that another tool reported, or a dbt model or test


CONTAINERS = (Kind.GROUP, Kind.LOOP, Kind.WORKFLOW, Kind.HANDLER)
# The opposite of `Node.is_superseded`.
LATEST = models.Q(is_current=True) | models.Q(kind=Kind.EXTERNAL)
CHANGED_ROWS = ~models.Q(loaded=0, deleted=0)
# In the context of a loop with a log node: the `digest` of its tables, how many are `gone`, and those to
# `repair` because a restart began from them.
LISTING = "listing"
TABLES = models.Q(is_replicate=True, iteration__isnull=False) & ~models.Q(kind=Kind.LOG)
# A log node that failed on one table leaves it to that table's node to show the error.
REPEATS_TABLE_ERROR = models.Q(kind=Kind.LOG) & ~models.Q(error_step="")


class NodeQuerySet(RestrictedQuerySet["Node"]):
    def lock(self, *, skip_locked: bool = False) -> Self:
        """Lock the rows. A claim, a lease and a wake-up change a node without its run's lock."""
        return self.select_for_update(of=("self",), no_key=True, skip_locked=skip_locked)


class Node(Tracked):
    """One execution of one step in a run: an attempt, or a loop's iteration."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="nodes", db_index=False)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+", db_index=False)
    parent = models.ForeignKey("self", models.CASCADE, null=True, related_name="children", db_index=False)
    ancestors = models.JSONField(default=list)  # ids, outermost first
    version = models.ForeignKey(Version, models.CASCADE, null=True, related_name="+")  # None: a system step
    step = models.CharField(max_length=300)
    kind = models.CharField(max_length=15)
    path = models.TextField()  # the execution path, the same for every attempt
    context = models.JSONField(default=dict)  # loop items, a nested workflow's inputs, a handler's error
    skip_reason = models.TextField(blank=True)
    waits_for = models.TextField(blank=True)  # the file that it waits for
    is_blocked = models.BooleanField(default=False)  # skipped because of a failure or Stop
    activity = models.CharField(max_length=15, blank=True)
    outputs = models.JSONField(default=dict)
    watermark_before = models.TextField(blank=True)
    watermark_after = models.TextField(blank=True)

    # A nested workflow, a loop, and a loop's iteration.
    callee = models.ForeignKey(Version, models.CASCADE, null=True, related_name="+")
    # The types, other than the run's, of the nested workflows that contain the node. A space follows each.
    nested_types = models.TextField(blank=True)
    iterations = models.PositiveIntegerField(null=True)  # once its items are listed
    iterations_started = models.PositiveIntegerField(default=0)
    iteration = models.PositiveIntegerField(null=True)  # from 1
    label = models.TextField(blank=True)  # the key of its item, or what dbt calls it, such as model
    awaits_redo = models.BooleanField(default=False)  # a restart reruns it when its loop has a free slot
    is_replicate = models.BooleanField(default=False)  # a replicate step's loop, or one of its children
    # Set if the loop ends with a log node. Of these tables, the unchanged ones get no node.
    listed_tables = models.PositiveIntegerField(null=True)

    has_reports = models.BooleanField(default=False)  # it has external jobs as children

    # A leaf gets a new node for each attempt. A parent resumes in place, and keeps its successful children.
    attempt = models.PositiveIntegerField(default=1)
    previous = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    is_current = models.BooleanField(default=True)  # false once a later attempt supersedes it
    is_automatic = models.BooleanField(default=False)  # a retry that no person asked for
    is_excused = models.BooleanField(default=False)  # a failure that a parent ignored, or that awaits a rerun
    retries = models.PositiveSmallIntegerField(default=0)  # how many of the step's retries are used up
    losses = models.PositiveSmallIntegerField(default=0)  # workers lost by the attempts before it
    doubted_claims = models.JSONField(default=list)  # of earlier attempts whose outcome was unknown

    # Dispatch. A node can be claimed while it has `ready_at`, and is claimed while it has `lease_until`.
    agent = models.CharField(max_length=100)
    ready_at = models.DateTimeField(null=True)
    claim = models.UUIDField(null=True)
    lease_until = models.DateTimeField(null=True)
    worker = models.CharField(max_length=200, blank=True)
    # How many of its claim's log lines and file operations are stored. A report may be sent twice.
    saved_events = models.PositiveBigIntegerField(null=True)
    has_begun = models.BooleanField(default=False)  # a leaf may have written; a parent may have children
    lost_at = models.DateTimeField(null=True)  # once set, only recovery may end the node

    ownership = replace(THROUGH_RUN, node="")
    objects = NodeQuerySet.as_manager()

    class Meta:
        ordering = ["id"]
        indexes = [
            models.Index(fields=["parent", "run", "status"], name="node_by_parent"),
            models.Index(fields=["run", "status"], name="node_by_status"),
            models.Index(fields=["run", "kind"], name="node_by_kind"),
            models.Index(fields=["parent", "run", "iteration"], name="node_by_iteration"),
            models.Index(fields=["parent", "run", "attempt"], name="node_by_attempt"),
            TrigramIndex(fields=NODE_SEARCH_FIELDS, name="node_search"),
            models.Index(fields=["parent", "id"], name="node_redo", condition=models.Q(awaits_redo=True)),
            models.Index(
                fields=["agent", "tenant", "ready_at", "id"],
                name="node_ready",
                condition=models.Q(ready_at__isnull=False),
            ),
            models.Index(
                fields=["lease_until"], name="node_leased", condition=models.Q(lease_until__isnull=False)
            ),
            models.Index(
                fields=["tenant"], name="node_running", condition=models.Q(lease_until__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return self.path

    @property
    def for_date(self) -> date:
        """The run's date, or the one that was given to the nested workflow that the step belongs to."""
        return date.fromisoformat(self.context["date"]) if "date" in self.context else self.run.for_date

    @property
    def call_date(self) -> date:
        """The date of the workflow that this node nests."""
        given = self.context.get("call_date")
        return date.fromisoformat(given) if given else self.run.for_date

    @property
    def workflow(self) -> Workflow:
        """Return the workflow that the node's step belongs to: the run's, or a nested one."""
        return self.version.workflow if self.version and self.is_nested else self.run.workflow

    @property
    def definition(self) -> "Definition":
        return self.version.definition if self.version else self.run.definition

    @property
    def inner_definition(self) -> "Definition":
        """Return the definition that the steps of the node's children belong to."""
        return self.callee.definition if self.callee else self.definition

    @property
    def spec(self) -> "Step":
        """Return the step that the node executes. A handler and a probe have none."""
        return self.definition.steps_by_id[self.step]

    @property
    def name(self) -> str:
        """The node's display name, without its parents' path."""
        if self.kind == Kind.HANDLER:
            return "on error"
        if self.kind == Kind.EXTERNAL:
            return self.step
        if self.is_replicate and self.iteration:
            return self.label
        return f"{self.step} [{self.label or self.iteration}]" if self.iteration else self.step

    @property
    def is_external(self) -> bool:
        return self.kind == Kind.EXTERNAL

    @property
    def is_sql(self) -> bool:
        """Return whether the node is a `sql` step or a dbt model, whose rows are not records."""
        return self.kind == "sql" or (self.is_external and self.iteration is not None)

    @property
    def records(self) -> Records:
        return Records(sql_rows=self.loaded) if self.is_sql else super().records

    @property
    def is_table(self) -> bool:
        """Return whether the node copies one table of a replicate step."""
        return self.is_replicate and self.iteration is not None and not self.is_log

    @property
    def is_log(self) -> bool:
        """Return whether the node applies the source's log to the tables of a replicate step."""
        return self.kind == Kind.LOG

    @property
    def loop_size(self) -> int | None:
        """The number of a loop's items, or of a replicate step's tables, once they are listed."""
        return self.iterations if self.iterations is None else self.listed_tables or self.iterations

    @property
    def display_kind(self) -> str:
        """The kind that users see. A replicate step runs as a loop, but its definition does not say so."""
        if self.kind == Kind.EXTERNAL and self.label:
            return self.label
        return "replicate" if self.is_replicate and self.kind == Kind.LOOP else self.kind

    @property
    def iteration_noun(self) -> str:
        """What users call one of a loop's children."""
        return "table" if self.is_replicate else "node" if self.has_reports else "iteration"

    @property
    def needs(self) -> list[str]:
        """The names of what a dbt model or test depends on."""
        return list(self.context.get("needs", ())) if self.kind == Kind.EXTERNAL and self.iteration else []

    @property
    def is_superseded(self) -> bool:
        """Return whether a later attempt replaced the node. Jobs that a step reports are never current."""
        return not self.is_current and self.kind != Kind.EXTERNAL

    @property
    def depth(self) -> int:
        return len(self.ancestors)

    @property
    def is_nested(self) -> bool:
        return "parameters" in self.context

    @property
    def is_paused(self) -> bool:
        """Return whether the node is a loop that waits for a worker to plan its next iterations."""
        return self.iterations is not None and self.ready_at is not None

    @property
    def may_be_ignored(self) -> bool:
        return self.kind not in (Kind.HANDLER, Kind.PROBE) and not self.iteration and self.spec.ignore_errors

    @property
    def target_connection(self) -> str | None:
        """Return the connection whose ledger records the node's outcome. A test or verify run has none."""
        action = self.spec.action
        return action.target_connection if action and self.run.scope not in DRY_SCOPES else None


class LoopChunk(models.Model):
    """A batch of a loop's items. Starting an iteration reads one batch, however long the loop is."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="chunks", db_index=False)
    start = models.PositiveIntegerField()
    items = models.TextField()  # JSON, as text: jsonb would reorder a row's columns

    class Meta:
        constraints = [models.UniqueConstraint(fields=["node", "start"], name="loop_chunk_unique")]

    def __str__(self) -> str:
        return f"Items from {self.start}"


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
        indexes = [TrigramIndex(fields=FILE_SEARCH_FIELDS, name="file_operation_search")]

    def __str__(self) -> str:
        return f"{self.operation} {self.path}"


class RejectPart(models.Model):
    """A batch of a node's rejected rows. With diagnostics off it has their causes but no file."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="reject_parts")
    node = models.ForeignKey(Node, models.CASCADE, related_name="reject_parts")
    causes = models.JSONField()  # a list of [code, column, reason, rows]
    file = models.FileField(upload_to="rejects", max_length=200, blank=True)
    table = models.TextField(blank=True)  # whose rows they are, if a log node rejected them
    batch = models.UUIDField(null=True)  # the worker's id for it, since it may be sent twice

    ownership = THROUGH_RUN
    objects = RestrictedQuerySet["RejectPart"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.rows} rejected rows"

    @property
    def rows(self) -> int:
        return sum(cause[-1] for cause in self.causes)


discard_on_delete(RejectPart, "file")
