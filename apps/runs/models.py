from collections.abc import Sequence
from dataclasses import fields
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Self

from django.conf import settings
from django.db import connection, models
from django.utils import timezone

from apps.core.db.indexes import NonAsciiIndex, TrigramIndex
from apps.core.db.prepared import insert
from apps.core.db.time_of_day import UtcTime
from apps.core.errors import Refused
from apps.engine.monitor import Counts
from apps.permissions.models import WorkflowType
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.runs.backfills import Backfill
from apps.runs.figures import IS_UNDONE, RECORDS_LOADED, Figures
from apps.runs.status import ACTIVE, Status, UndoStatus
from apps.storage.services import discard_on_delete
from apps.tenants.models import Tenant
from apps.workflows.models import RUNS_ELSEWHERE, Version, Workflow

if TYPE_CHECKING:
    from apps.engine.definition.workflow import Definition
    from apps.execution.wait_reasons import WaitReason
    from apps.runs.progress import Progress

COUNT_FIELDS = tuple(field.name for field in fields(Counts))
OWN_FRAME = "\n  apps."  # in each trace that Towpath formats, and in no other tool's
HAS_ROUTINE_TRACE = models.Q(trace__contains=OWN_FRAME) & ~models.Q(error_code="internal_error")
PROBLEM_FIELDS = ("error", "error_step", "error_code", "warning")
SEARCH_FIELDS = ("workflow_name", "started_by", "note", "external_id", "parameters", *PROBLEM_FIELDS)
# Each has an index, for the list's sorts and filters.
LISTED_FIELDS = (
    *("started_at", "finished_at", "duration", "execution_type", "for_date", "restarts"),
    *("loaded", "trigger", "agent"),
)
# So have these. Their values differ by tenant, so a sort must pass over other tenants' runs in the index.
NAMING_FIELDS = ("workflow_name", "external_id", "note", "started_by")
MAX_NOTE_LENGTH = 500


class Tracked(Figures, models.Model):
    """The fields that runs and nodes share. A run's counts, like a parent node's, sum the latest attempts.

    What is shown to users comes from `Figures`.
    """

    status = models.CharField(max_length=15, choices=Status, default=Status.QUEUED)
    undo_status = models.CharField(max_length=15, choices=UndoStatus, null=True)  # noqa: DJ001 (it is indexed)
    queued_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    # Once it is restarted: its start, moved later by the time between each end and the restart that followed.
    shifted_start = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    duration = models.DurationField(null=True)  # set at the end, so that lists can sort by it

    received = models.BigIntegerField(default=0)
    loaded = models.BigIntegerField(default=0)
    inserted = models.BigIntegerField(default=0)
    updated = models.BigIntegerField(default=0)
    skipped = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    deleted = models.BigIntegerField(default=0)
    files = models.BigIntegerField(default=0)
    bytes = models.BigIntegerField(default=0)
    # The parts of `received` and `loaded` that come from the `sql` steps under it.
    sql_received = models.BigIntegerField(default=0, db_default=0)
    sql_loaded = models.BigIntegerField(default=0, db_default=0)
    is_counted = models.BooleanField(default=True)  # false for another tool's job that reported no counts
    new_data_at = models.DateTimeField(null=True)  # when it last brought any: see `orchestration/new_data.py`

    error_step = models.TextField(blank=True)  # the path of the node under it that `error` comes from
    error_code = models.CharField(max_length=60, blank=True)
    error = models.TextField(blank=True)
    trace = models.TextField(blank=True)
    warning = models.TextField(blank=True)

    class Meta:
        abstract = True

    @property
    def counts(self) -> Counts:
        return Counts(**{name: getattr(self, name) for name in COUNT_FIELDS})

    @property
    def is_trace_routine(self) -> bool:
        """Whether it only shows where Towpath met an expected failure, which the message already explains."""
        return OWN_FRAME in self.trace and self.error_code != "internal_error"

    def mark_ended(self, status: str, now: datetime) -> dict[str, Any]:
        """Set the final status, end time and duration, and return them for saving."""
        self.status, self.finished_at = status, now
        self.duration = now - self.timed_from if self.timed_from else None
        return {"status": status, "finished_at": now, "duration": self.duration}

    def mark_resumed(self, status: str, now: datetime) -> None:
        """Make it active again, with its duration counting on from where it ended."""
        if self.duration is not None:
            self.shifted_start = now - self.duration
        self.status, self.finished_at, self.duration = status, None, None


class Trigger(models.TextChoices):
    BROWSER = "browser", "On demand"
    API = "api", "API"
    COMMAND = "command", "Command line"
    SCHEDULE = "schedule"
    AFTER = "after", "New data"
    LISTENER = "listener"
    WORKFLOW = "workflow", "Another workflow"
    EXTERNAL = "external", "Another tool"


class ExecutionType(models.TextChoices):
    AUTOMATIC = "automatic"
    MANUAL = "manual"


class Scope(models.TextChoices):
    WORKFLOW = "workflow"
    SINGLE_NODE = "single_node", "Single Node"  # one step, or a range of them
    TEST = "test"  # everything is rolled back
    SCHEMA = "schema_change", "Schema change"
    RESET = "reset"  # forgetting or setting watermarks, and emptying targets
    UNDO = "undo"
    RELOAD = "reload", "Rejected rows"
    VERIFY = "verify"  # comparing targets with their sources, and writing nothing
    REPAIR = "repair"  # loading the differences


DRY_SCOPES = (Scope.TEST, Scope.VERIFY)  # These change no target.
COMPARING_SCOPES = (Scope.VERIFY, Scope.REPAIR)


# The runs that do all of a workflow's work: no Set Range, test, reset, undo or run of chosen steps or rows.
WHOLE = models.Q(scope=Scope.WORKFLOW, window__isnull=True)
# Those of them that determine its health. A back-fill's runs make it neither fresh nor failing.
REGULAR = WHOLE & models.Q(backfill__isnull=True)


class _IsOnly(models.Func):
    """An equality that still uses an index, but that PostgreSQL does not take to fix the column's value."""

    template, arg_joiner = "%(expressions)s])", " = ANY(ARRAY["
    output_field = models.BooleanField()


class RunQuerySet(RestrictedQuerySet["Run"]):
    def active(self) -> Self:
        return self.filter(status__in=ACTIVE)

    def history(self) -> Self:
        """Exclude No Work runs, and a stream's polls that may be about to end as No Work.

        Those are kept briefly, only so that their starter can see the outcome.
        """
        return self.exclude(status=Status.NO_WORK).exclude(is_routine=True, status__in=ACTIVE)

    def of_outer_workflow(self) -> Self:
        """Return a subquery of the runs of the outer query's workflow, newest first."""
        if connection.vendor != "postgresql":
            return self.filter(workflow=models.OuterRef("pk")).order_by("-id")
        # With `=`, PostgreSQL may go by the primary key, and read the whole history for a quiet workflow.
        return self.filter(_IsOnly("workflow", models.OuterRef("pk"))).order_by("workflow_id", "-id")

    def whole(self) -> Self:
        return self.filter(WHOLE)

    def regular(self) -> Self:
        return self.filter(REGULAR)

    def unresolved(self, *, skipped: bool = False) -> Self:
        """Return the failed runs, or with `skipped` the skipped slots, whose work no later run has done."""
        runs = self.filter(is_unresolved=True)
        return runs.filter(status=Status.SKIPPED) if skipped else runs.exclude(status=Status.SKIPPED)


class Run(Tracked):
    """One execution of a workflow. It pins the definition's version and the workflow's type."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="runs", db_index=False)
    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="runs", db_index=False)
    # The name to show. A rename updates it on runs of the workflow's present type, and not on others, since
    # some who see those may not see the workflow.
    workflow_name = models.CharField(max_length=100)
    version = models.ForeignKey(Version, models.CASCADE, null=True, related_name="runs")
    type = models.ForeignKey(WorkflowType, models.PROTECT, related_name="+", db_index=False)
    trigger = models.CharField(max_length=15, choices=Trigger)
    execution_type = models.GeneratedField(
        expression=models.Case(
            models.When(
                trigger__in=[Trigger.BROWSER.value, Trigger.API.value, Trigger.COMMAND.value],
                then=models.Value(ExecutionType.MANUAL.value),
            ),
            default=models.Value(ExecutionType.AUTOMATIC.value),
        ),
        output_field=models.CharField(max_length=10),
        choices=ExecutionType,
        db_persist=True,
    )
    external_id = models.CharField(max_length=200, blank=True)  # what the system that started it calls it
    note = models.CharField(max_length=MAX_NOTE_LENGTH, blank=True)
    starter = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    started_by = models.CharField(max_length=150, blank=True)  # a name, which outlives the user
    scope = models.CharField(max_length=15, choices=Scope, default=Scope.WORKFLOW)
    parameters = models.JSONField(default=dict)
    for_date = models.DateField(default=date.today)  # the date that it is for, in the tenant's time zone
    slot = models.DateTimeField(null=True)  # the time at which its schedule was due
    agent = models.CharField(max_length=100, default="default")
    payload = models.FileField(max_length=200, blank=True)  # the body of the listener's call
    caused_by = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    backfill = models.ForeignKey(Backfill, models.SET_NULL, null=True, related_name="runs", db_index=False)
    generation = models.PositiveIntegerField(default=0)  # how many runs queued one another to start it
    causes = models.JSONField(null=True)  # the ids of the runs whose new data started it, through `after`
    # The ids of the workflows whose runs led to it, through `after` or by queueing one another.
    upstreams = models.JSONField(null=True)
    only_steps = models.JSONField(null=True)  # the ids of the steps to run, with those around and inside them
    only_tables = models.JSONField(null=True)  # the names of the target tables to verify, repair or reload
    window = models.JSONField(null=True)  # the start and end of Set Range
    # Steps that Towpath wrote, to run in place of the definition's.
    system_steps = models.JSONField(null=True, db_column="chores")
    reloads = models.BigIntegerField(null=True)  # the node whose rejected rows it loads
    follows = models.ForeignKey("self", models.SET_NULL, null=True, related_name="followers")
    undone_in = models.JSONField(default=list)  # the connections in which its loads have been reverted
    undone_at = models.DateTimeField(null=True)  # set once they are reverted in every connection
    is_poll = models.BooleanField(default=False)  # a stream's schedule started it
    # A poll that is short and ends like the run before it. Lists hide it, and retention soon removes it.
    is_routine = models.BooleanField(default=False)
    is_probing = models.BooleanField(default=False)  # it is still checking whether there is work
    found_no_work = models.BooleanField(default=False)  # so only its checks run
    # A digest of its listener's body and the parameters that are not defaults. It is empty with neither.
    work_key = models.CharField(max_length=64, null=True)  # noqa: DJ001 (none where that is not known)
    # It failed, or was a skipped slot of a workflow that reads its date, and no run has done its work since.
    is_unresolved = models.BooleanField(default=False)
    restarts = models.PositiveIntegerField(default=0)  # automatic retries included
    own_restarts = models.PositiveIntegerField(default=0)  # by `restart_count`, since a person last acted
    log_lines = models.PositiveIntegerField(default=0)
    log_removed_at = models.DateTimeField(null=True)  # by retention
    rejects_removed_at = models.DateTimeField(null=True)
    # A lease that `towpath run` keeps renewing while it executes the run in the foreground.
    attended_until = models.DateTimeField(null=True)

    progress: "Progress | None" = None  # not stored: see `attach_progress`
    wait_reasons: "Sequence[WaitReason]" = ()  # not stored: see `attach_waits`

    ownership = Ownership(tenant="tenant", type="type", starter="starter")
    objects = RunQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]
        constraints = [
            models.UniqueConstraint(
                fields=["workflow", "slot"], condition=models.Q(slot__isnull=False), name="run_slot_unique"
            ),
            models.UniqueConstraint(
                fields=["workflow", "for_date", "work_key"],
                condition=models.Q(backfill__isnull=False, finished_at__isnull=True),
                name="run_backfill_day_unique",
            ),
        ]
        indexes = [
            models.Index(fields=["tenant", "-id"], name="run_by_tenant"),
            models.Index(fields=["workflow", "-id"], name="run_by_workflow"),
            models.Index(fields=["workflow", "status"], name="run_by_workflow_status"),
            models.Index(fields=["status", "tenant", "-id"], name="run_by_status"),
            # If it held Workflow runs too, SQLite would choose it for every list.
            models.Index(
                fields=["scope", "tenant"], name="run_by_scope", condition=~models.Q(scope="workflow")
            ),
            *(models.Index(fields=[name], name=f"run_by_{name}") for name in LISTED_FIELDS),
            *(models.Index(fields=[name, "tenant"], name=f"run_by_{name}") for name in NAMING_FIELDS),
            models.Index(fields=["id", "started_at", "finished_at", "for_date"], name="run_dates"),
            models.Index(RECORDS_LOADED, name="run_by_records"),
            models.Index(fields=["undo_status", "tenant"], name="run_undone", condition=IS_UNDONE),
            models.Index(fields=["tenant", "-id"], name="run_routine", condition=models.Q(is_routine=True)),
            models.Index(
                fields=["backfill"], name="run_by_backfill", condition=models.Q(backfill__isnull=False)
            ),
            models.Index(UtcTime("started_at"), name="run_by_time_of_day"),
            TrigramIndex(fields=SEARCH_FIELDS, name="run_search"),
            NonAsciiIndex(fields=SEARCH_FIELDS, name="run_non_ascii"),
            models.Index(
                fields=["attended_until"],
                name="run_attended",
                condition=models.Q(attended_until__isnull=False),
            ),
            models.Index(
                fields=["workflow", "-id"], name="run_unresolved", condition=models.Q(is_unresolved=True)
            ),
        ]

    def __str__(self) -> str:
        return f"{self.workflow_name or self.workflow} #{self.pk}"

    def save(self, *args: Any, **options: Any) -> None:
        if self.pk is None:
            self.workflow_name = self.workflow.name
            insert(self)  # Compiling the ORM's INSERT would slow every start.
        else:
            super().save(*args, **options)

    @property
    def is_external(self) -> bool:
        return self.trigger == Trigger.EXTERNAL

    @property
    def is_whole(self) -> bool:
        return self.scope == Scope.WORKFLOW and not self.window

    @property
    def is_regular(self) -> bool:
        return self.is_whole and self.backfill_id is None

    @property
    def lineage(self) -> list[int]:
        """Return the `upstreams` of a run that this one leads to."""
        return sorted({self.workflow_id, *(self.upstreams or ())})

    @property
    def undo_runs(self) -> int:
        """Return how many runs stay undoable after this run's loads. A repair can always be undone."""
        return max(self.version.undo if self.version else 0, int(self.scope == Scope.REPAIR))

    @property
    def definition(self) -> "Definition":
        from apps.engine.definition.system_steps import load_system_steps

        if self.version is None:
            raise Refused(RUNS_ELSEWHERE)
        return load_system_steps(self.system_steps) if self.system_steps else self.version.definition

    @property
    def purpose(self) -> str:
        """Return a sentence on how this run differs from a plain run, or "" if it does not."""
        if self.is_external:
            return "Another tool runs this job, and reports it through OpenLineage."
        if self.window:
            ends = zip(("from", "before"), (self.window["start"], self.window["end"]), strict=True)
            bounds = ", ".join(f"{word} {value}" for word, value in ends if value)
            return f"Set Range: {bounds}{_name_zone(self.window)}."
        if self.backfill_id:
            return f"Loads {self.for_date} for a back-fill."
        if self.found_no_work and self.status != Status.NO_WORK:
            return "There was nothing new to load, so only the checks ran."
        if self.scope == Scope.UNDO:
            return f"Undoes run {self.system_steps[0]['undo']['run']}."
        if self.scope == Scope.RELOAD:
            return "Loads rejected rows again."
        if self.scope == Scope.VERIFY:
            return f"Verifies {self._name_tables()} against the source."
        if self.scope == Scope.REPAIR:
            return f"Repairs {self._name_tables()} from the source."
        if self.scope == Scope.TEST:
            return "A test: each step is rolled back."
        if self.scope == Scope.SINGLE_NODE:
            return "Runs only the chosen steps."
        if self.scope == Scope.SCHEMA:
            from apps.engine.definition.alter import name_operation

            change = self.system_steps[0]["alter"]
            verb = name_operation(change["operation"])
            return f"Schema change: {verb} the column {change['column']} of {change['table']}."
        if self.scope != Scope.RESET:
            return ""
        if mark := self.system_steps[0].get("watermark"):
            return f"Sets the watermark of {self.system_steps[0]['id']} to {mark['value']}{_name_zone(mark)}."
        action = (
            "Truncate and Reset" if any(one["reset"]["truncate"] for one in self.system_steps) else "Reset"
        )
        table = self.system_steps[0]["reset"].get("table")
        return f"{action} of {table}." if table else f"{action}."

    def _name_tables(self) -> str:
        # No names, since some may be those of a nested workflow of another type.
        if self.only_tables:
            return f"{len(self.only_tables):,} table{'s' * (len(self.only_tables) > 1)}"
        return "the chosen steps' tables" if self.only_steps else "the tables"


def _name_zone(typed: dict[str, Any]) -> str:
    return f" ({typed['time_zone']})" if typed.get("time_zone") else ""


discard_on_delete(Run, "payload")
