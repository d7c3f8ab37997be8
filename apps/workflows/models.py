from typing import TYPE_CHECKING

from django.core.validators import RegexValidator
from django.db import models

from apps.core.errors import Refused
from apps.engine.definition.document import DefinitionError
from apps.permissions.models import WorkflowType
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant
from apps.workflows.validity import get_valid_definition

# Definitions are slow to import, and many commands read none. So models import them where they are used.
if TYPE_CHECKING:
    from apps.engine.definition.schedule import ScheduleSpec
    from apps.engine.definition.workflow import Definition

DEFAULT_AGENT = "default"
EXTERNAL_TYPE = "external"
RUNS_ELSEWHERE = "This job runs in another tool, which only reports here. Control it there."


class Workflow(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="workflows")
    name = models.CharField(max_length=100)
    type = models.ForeignKey(WorkflowType, models.PROTECT, related_name="+")
    description = models.TextField(blank=True)
    source_module = models.CharField(max_length=300, blank=True)
    # The prefix of its streams in the targets' ledgers. It is made of names, so that it is the same after the
    # portal's database has been restored or rebuilt, and it never changes.
    stream_prefix = models.CharField(max_length=200, editable=False)
    former_names = models.JSONField(default=list, editable=False)
    # The file or named source that `towpath apply` took it from. Tenants never see this path.
    managed_from = models.TextField(blank=True, editable=False)
    archived_at = models.DateTimeField(null=True, editable=False)
    # The newest version. A workflow that another tool runs has none.
    version = models.ForeignKey("Version", models.SET_NULL, null=True, related_name="+")
    checked_at = models.DateTimeField(null=True, help_text="When a start last looked for work.")
    created_at = models.DateTimeField(auto_now_add=True)

    ownership = Ownership(tenant="tenant", type="type")
    objects = RestrictedQuerySet["Workflow"].as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="workflow_name_unique")]

    def __str__(self) -> str:
        return self.name

    @property
    def newest_number(self) -> int:
        return (self.version.number or 0) if self.version else 0

    @property
    def saved_versions(self) -> models.QuerySet["Version"]:
        return self.versions.filter(number__isnull=False)

    @property
    def is_external(self) -> bool:
        return self.version_id is None

    @property
    def definition(self) -> "Definition":
        if self.version is None:
            raise Refused(RUNS_ELSEWHERE)
        return self.version.definition

    @property
    def agent(self) -> str:
        return self.definition.agent or DEFAULT_AGENT

    def list_connections(self) -> set[str]:
        """Return the names of the workflow's connections. One that cannot run here has none."""
        definition = get_valid_definition(self)
        return definition.connections if definition else set()


class Version(models.Model):
    """A workflow's definition as it was saved. It never changes, so a run can pin it."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField(null=True)  # none for a draft, which only its test runs
    source = models.TextField()
    routes = models.JSONField(default=dict)  # by step, the fields of a `streams.StreamBinding`
    # What lists need to know, so that they parse no YAML.
    has_parameters = models.BooleanField(default=False)
    undo = models.PositiveSmallIntegerField(default=0)
    has_copies = models.BooleanField(default=False)
    takes_range = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)
    created_by = models.CharField(max_length=150)

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = RestrictedQuerySet["Version"].as_manager()

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["workflow", "number"], name="version_number_unique")]

    def __str__(self) -> str:
        return f"v{self.number}" if self.number else "draft"

    @property
    def definition(self) -> "Definition":
        from apps.engine.definition.parser import load_definition

        try:
            return load_definition(self.source)
        except DefinitionError as error:
            # The site may have lost an extra, a task or a command that it had when this was saved.
            name = f"Version {self.number}" if self.number else "This draft"
            raise Refused(f"{name} of {self.workflow} is no longer valid. {error}") from None


class ScheduleQuerySet(RestrictedQuerySet["Schedule"]):
    def unsuspended(self) -> "ScheduleQuerySet":
        """Leave out the schedules of suspended tenants, whose `next_slot` stays at the first one missed."""
        return self.filter(workflow__tenant__suspended_at=None)


class Schedule(models.Model):
    """The newest definition's schedule, with its switch and the next slot that the scheduler will fire.

    `after` takes a schedule's place, and so has this row too. It has inputs, and never a next slot.
    """

    workflow = models.OneToOneField(Workflow, models.CASCADE, related_name="schedule")
    rule = models.JSONField()  # the definition's keys
    words = models.TextField()
    is_enabled = models.BooleanField(default=False)
    time_zone = models.CharField(max_length=64)  # the one in which `next_slot` was worked out
    next_slot = models.DateTimeField(null=True, db_index=True)  # empty while it is switched off
    last_slot = models.DateTimeField(null=True)
    switched_at = models.DateTimeField(null=True)  # when it was last switched on or off
    switched_by = models.CharField(max_length=150, blank=True)
    check_at = models.DateTimeField(null=True, db_index=True)  # when to look at its inputs unprompted
    held_since = models.DateTimeField(null=True)  # since when only loads under way have kept it from starting

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = ScheduleQuerySet.as_manager()

    def __str__(self) -> str:
        return self.words

    @property
    def is_timed(self) -> bool:
        """Whether it has slots. If not, it stands for `after`."""
        return "inputs" not in self.rule

    @property
    def spec(self) -> "ScheduleSpec":
        from apps.engine.definition.schedule import ScheduleSpec

        return ScheduleSpec.model_validate(self.rule)


class Input(models.Model):
    """A workflow or a table that a workflow's `after` names."""

    schedule = models.ForeignKey(Schedule, models.CASCADE, related_name="inputs")
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    connection = models.CharField(max_length=100, blank=True)  # empty for a workflow
    name = models.TextField()
    created_at = models.DateTimeField()
    # What a worker found the table to be, at the connection's `location` of the time.
    location = models.TextField(blank=True)
    identity = models.CharField(max_length=64, blank=True)  # as in TableUse
    full_name = models.TextField(blank=True)
    asked_at = models.DateTimeField(null=True)  # when a worker was last asked to find out

    ownership = Ownership(tenant="tenant", type="schedule__workflow__type")
    objects = RestrictedQuerySet["Input"].as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.connection}: {self.name}" if self.connection else self.name


class Arrival(models.Model):
    """New data that a run brought to an input. It outlives the run, which may be deleted."""

    class State(models.TextChoices):
        PARTIAL = "partial"  # the run failed or was stopped after it had written
        READY = "ready"
        USED = "used"  # kept, so that restarting the run does not count the same data again

    input = models.ForeignKey(Input, models.CASCADE, related_name="arrivals", db_index=False)
    run_number = models.BigIntegerField()
    state = models.CharField(max_length=10, choices=State)
    written_at = models.DateTimeField()
    # The workflow that wrote it, perhaps nested in the run. Its next success completes a partial load.
    writer = models.ForeignKey(Workflow, models.CASCADE, related_name="+")

    class Meta:
        ordering = ["run_number"]
        constraints = [models.UniqueConstraint(fields=["input", "run_number"], name="arrival_unique")]

    def __str__(self) -> str:
        return f"Run {self.run_number}"


class LastOutcome(models.TextChoices):
    """What last happened to a workflow's data."""

    NEW_DATA = "new_data"
    PAST_DATE = "past_date"
    SAME_FILE = "same_file"
    SAME_ROWS = "same_rows"
    NO_ROWS = "no_rows"
    NO_WORK = "no_work"
    FAILED = "failed"
    STOPPED = "stopped"
    REFUSED = "refused"  # a slot that could not be started
    UNDONE = "undone"
    EMPTIED = "emptied"


class Limit(models.TextChoices):
    """What makes a workflow stale."""

    MAX_AGE = "max_age"
    FRESH_BY = "fresh_by"
    SLOTS = "slots"
    SILENCE = "silence"  # another tool's job has been silent for longer than usual
    EMPTIED = "emptied"


class Freshness(models.Model):
    """How recent a workflow's data is, and when it turns stale. It outlives the runs that it tells of."""

    workflow = models.OneToOneField(Workflow, models.CASCADE, primary_key=True, related_name="freshness")
    # Copied from the definition and the schedule, so that this row's lock covers all that `stale_at` needs.
    max_age = models.CharField(max_length=50, blank=True)
    fresh_by = models.CharField(max_length=5, blank=True)
    rule = models.JSONField(default=dict)
    slots_since = models.DateTimeField(null=True)  # empty unless its schedule is on

    data_as_of = models.DateTimeField(null=True)
    data_run = models.BigIntegerField(null=True)
    ended_well_at = models.DateTimeField(null=True)  # with a success, or with No Work
    emptied_at = models.DateTimeField(null=True)  # by Truncate and Reset
    last_run = models.BigIntegerField(null=True)
    last_outcome = models.CharField(max_length=15, blank=True)
    differences_dismissed_at = models.DateTimeField(null=True)
    invalid_version = models.BigIntegerField(null=True)  # the id of one that this site cannot read

    time_zone = models.CharField(max_length=64, blank=True)  # the one in which the rest was worked out
    due_slot = models.DateTimeField(null=True)  # without `expect`, the first slot that no run has served
    stale_at = models.DateTimeField(null=True, db_index=True)
    limit = models.CharField(max_length=15, blank=True)

    def __str__(self) -> str:
        return f"Workflow {self.workflow_id}"


class AgentQuerySet(models.QuerySet["Agent"]):
    def open_to(self, tenant_id: int) -> "AgentQuerySet":
        granted = Agent.tenants.through.objects.filter(tenant=tenant_id).values("agent")
        return self.filter(models.Q(name=DEFAULT_AGENT) | models.Q(pk__in=granted))


class Agent(models.Model):
    """A named group of workers, local or remote. It belongs to the site, which grants it to tenants."""

    name = models.CharField(
        max_length=100,
        unique=True,
        validators=[
            RegexValidator(
                r"^[A-Za-z0-9_][A-Za-z0-9_-]*\Z", "Use letters, digits, - and _ in an agent's name."
            )
        ],
        help_text="A workflow is pinned to it with: agent: NAME",
    )
    description = models.CharField(max_length=300, blank=True, help_text="Its tenants see this.")
    tenants = models.ManyToManyField(
        Tenant, blank=True, related_name="+", help_text="Those that may pin workflows to it."
    )
    is_remote = models.BooleanField(
        "remote",
        default=False,
        help_text="It calls the portal with a token, and needs no database or keys.",
    )
    # Of a remote agent's latest poll. They outlast its process's heartbeat.
    version = models.CharField(max_length=40, blank=True, editable=False)
    seen_at = models.DateTimeField(null=True, editable=False)

    objects = AgentQuerySet.as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def kind(self) -> str:
        return "remote" if self.is_remote else "workers"


class Watermark(models.Model):
    """How far a step has read, as its last write reported."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="watermarks")
    stream = models.TextField()  # the step, then any loop item
    target = models.TextField()
    column = models.TextField()
    value = models.TextField()
    moved_at = models.DateTimeField()

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = RestrictedQuerySet["Watermark"].as_manager()

    class Meta:
        ordering = ["stream"]
        constraints = [models.UniqueConstraint(fields=["workflow", "stream"], name="watermark_unique")]

    def __str__(self) -> str:
        return f"{self.stream}: {self.value}"


class TableList(models.Model):
    """The tables that a replicate step last listed, without those that have gone from its source."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="table_lists", db_index=False)
    stream = models.TextField()  # the step's name in the ledger, then any loop item
    selection = models.TextField()  # The list is out of date once the step has another.
    items = models.JSONField()  # as `ReplicateSpec.make_copy` takes them
    version = models.ForeignKey(Version, models.SET_NULL, null=True, related_name="+")  # that listed them

    class Meta:
        constraints = [models.UniqueConstraint(fields=["workflow", "stream"], name="table_list_unique")]

    def __str__(self) -> str:
        return self.stream


class TableUse(models.Model):
    """A real table that a workflow has written or read, and the last version that did."""

    workflow = models.ForeignKey(Workflow, models.CASCADE, related_name="table_uses")
    version = models.ForeignKey(Version, models.CASCADE, related_name="+")
    identity = models.CharField(max_length=64, db_index=True)
    label = models.TextField()
    name = models.TextField(blank=True)  # empty for a file, and for Towpath's own ledger
    lock_key = models.CharField(max_length=64, blank=True)
    is_copy = models.BooleanField()  # as the target of a copy, and not by SQL
    is_read = models.BooleanField(default=False)
    used_at = models.DateTimeField()

    ownership = Ownership(tenant="workflow__tenant", type="workflow__type")
    objects = RestrictedQuerySet["TableUse"].as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["workflow", "identity", "is_copy", "is_read"], name="table_use_unique"
            )
        ]

    def __str__(self) -> str:
        return self.label
