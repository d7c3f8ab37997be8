"""The filters and sort keys of a list of runs, shared by pages, the API and exports."""

from datetime import timedelta
from functools import reduce
from operator import or_
from typing import Any

from django import forms
from django.db import connection
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import GreaterThanOrEqual, LessThanOrEqual
from django.utils import timezone
from django.utils.functional import cached_property

from apps.core.db.id_lists import IdTable
from apps.core.db.search import NOTHING, find_labelled, label_values, match_text
from apps.core.db.sorting import MostlyField
from apps.nodes.models import FILE_SEARCH_FIELDS, NODE_SEARCH_FIELDS, FileOperation, Node
from apps.nodes.nested_workflows import search_redacted
from apps.permissions.models import Member
from apps.permissions.restrict import allow_nested
from apps.runs.figures import (
    DISPLAY_STATUS,
    ELAPSED,
    RECORDS_LOADED,
    TIMED_FROM,
    match_display_status,
)
from apps.runs.models import PROBLEM_FIELDS, SEARCH_FIELDS, ExecutionType, Run, Scope, Trigger
from apps.runs.status import ACTIVE, DISPLAY_CHOICES
from apps.tenants.models import Tenant
from apps.ui import filters
from apps.ui.pagination import COUNT_LIMIT, MAX_GATHERED_ROWS, Total, among, count_rows
from apps.workflows.models import DEFAULT_AGENT, Agent, Version, Workflow

LISTED_SCOPES = (Scope.WORKFLOW, Scope.VERIFY, Scope.REPAIR)
FILTERED_COUNT_LIMIT = 100
STATUS_LABELS = [(match_display_status([value]), str(label)) for value, label in DISPLAY_CHOICES]
LABELS = [
    *STATUS_LABELS,
    *label_values("scope", Scope.choices),
    *label_values("execution_type", ExecutionType.choices),
    # The list beside a run's page shows the trigger if nobody started the run.
    *((Q(test, started_by=""), label) for test, label in label_values("trigger", Trigger.choices)),
]

Runs = QuerySet[Run]

SORT_KEYS = {
    "id": "id",
    "workflow": "workflow_name",
    "started": "started_at",
    "status": DISPLAY_STATUS,
    "duration": ELAPSED,
    "execution_type": "execution_type",
    "scope": MostlyField("scope", exceptions=~Q(scope=Scope.WORKFLOW), then=F("scope")),  # as its index is
    "for_date": "for_date",
    "restarts": "restarts",
    "version": "version__number",
    "external_id": "external_id",
    "finished": "finished_at",
    "note": "note",
    "started_by": "started_by",
    "records": RECORDS_LOADED,
}


def match_revealed(member: Member | None, text: str) -> Q:
    # As a subquery it would look so costly that PostgreSQL spent a second compiling the search.
    ids = search_redacted(member, text)
    return among(ids) if ids else NOTHING


def match_problem(member: Member | None, word: str) -> Q:
    """Match the runs whose error or warning, as the member sees it under a row, holds the word."""
    return match_text(PROBLEM_FIELDS, word) | match_revealed(member, word)


class RunSearch(filters.SearchFilter):
    """Also finds the words that lists show in place of stored values."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "fields": SEARCH_FIELDS, "labels": LABELS, "id_field": "pk"})

    def match_word(self, word: str) -> Q:
        found = super().match_word(word) | match_revealed(self.member, word) | self._match_day(word)
        found |= Q(agent__in=find_labelled(self._agents, word))  # The list beside a run's page names it.
        name, equals, value = word.partition("=")
        if name and equals:  # a parameter, as its column shows it
            for quote in ("", '"'):
                found |= match_text(["parameters"], f'{name}": {quote}{value}')
        return found

    @cached_property
    def _agents(self) -> list[tuple[str, str]]:
        agents = Agent.objects.open_to(self.member.tenant_id) if self.member else Agent.objects.all()
        return list(agents.exclude(name=DEFAULT_AGENT).values_list("name", "name"))

    def _match_day(self, word: str) -> Q:
        try:
            day = filters.DateRangeFilter().make_end().clean(word)
        except forms.ValidationError:
            return Q()
        zone = self.member.tenant.zone if self.member else timezone.get_current_timezone()
        return filters.match_days("started_at", day, day, zone) | Q(for_date=day)


class SiteRunSearch(RunSearch):
    def match_word(self, word: str) -> Q:
        # As a join or a subquery, this alternative would keep the others from using their indexes.
        tenants = Tenant.objects.filter(match_text(["name", "slug"], word)).values_list("pk", flat=True)
        return super().match_word(word) | Q(tenant__in=list(tenants))


class ElapsedFilter(filters.DurationFilter):
    """An active run has no duration yet. It is filtered by its time so far, which is what the table shows."""

    def match(self, value: Any) -> Q:
        now = timezone.now()
        latest, earliest = (None if end is None else now - timedelta(seconds=end) for end in value)
        return super().match(value) | Q(match_between(TIMED_FROM, earliest, latest), status__in=ACTIVE)


class DaysFilter(filters.DateRangeFilter):
    """Also bounds the id, from the index `run_dates`, so that an old period's list reads no later runs."""

    def match(self, value: Any) -> Q:
        days = super().match(value)
        if value[1] is None:
            return days
        newest = Run.objects.filter(days).order_by("-id").values_list("pk", flat=True).first()
        return days & Q(pk__lte=newest or 0)


class RecordsFilter(filters.RangeFilter):
    def match(self, value: Any) -> Q:
        return Q(match_between(RECORDS_LOADED, *value), is_counted=True)


def match_between(value: Any, low: object, high: object) -> Q:
    ends = ((GreaterThanOrEqual, low), (LessThanOrEqual, high))
    return Q(*(compare(value, end) for compare, end in ends if end is not None))


class DisplayStatusFilter(filters.ValueListFilter):
    def __init__(self, *, or_stored: bool = False, **options: Any) -> None:
        super().__init__("status", choices=DISPLAY_CHOICES, **options)
        self.or_stored = or_stored

    def match(self, value: list[str]) -> Q:
        return match_display_status(value, or_stored=self.or_stored)


class RestartedFilter(filters.ValueListFilter):
    def match(self, value: list[str]) -> Q:
        return reduce(or_, (Q(restarts__gt=0) if one == "yes" else Q(restarts=0) for one in value), Q())


def _find_workflows(runs: Any) -> QuerySet[Any]:
    newest = runs.of_outer_workflow().values("workflow_name")[:1]
    having = Workflow.objects.annotate(shown=Subquery(newest)).filter(shown__isnull=False)
    return having.order_by("shown").values_list("shown", "shown").distinct()


def _find_versions(runs: Runs) -> QuerySet[Any]:
    having = Version.objects.filter(Exists(runs.filter(version=OuterRef("pk"))))
    return having.order_by("number").values_list("number", "number").distinct()


def _find_tenants(runs: Runs) -> QuerySet[Any]:
    return Tenant.objects.filter(Exists(runs.filter(tenant=OuterRef("pk")))).values_list("slug", "name")


class RunFilterSet(filters.FilterSet):
    every_scope = False  # Without it, only `LISTED_SCOPES` show until `all_scopes` or `scope` is given.

    q = RunSearch(placeholder="Search jobs")
    id = filters.NumberFilter("pk", column="id", label="Job ID")
    workflow = filters.ValueListFilter(
        "workflow_name", column="workflow", label="Workflow Name", find=_find_workflows
    )
    started = DaysFilter("started_at", column="started", label="Start Date")
    status = DisplayStatusFilter(column="status", label="Status")
    duration = ElapsedFilter(column="duration", label="Duration")
    execution_type = filters.ValueListFilter(
        column="execution_type", label="Execution Type", choices=ExecutionType.choices
    )
    scope = filters.ValueListFilter(column="scope", label="Run Scope", choices=Scope.choices)
    for_date = DaysFilter(column="for_date", label="Current Date")
    restarted = RestartedFilter(column="restarts", label="Restarted", choices=[("yes", "Yes"), ("no", "No")])
    version = filters.ValueListFilter(
        "version__number",
        column="version",
        label="Version",
        each=forms.IntegerField(min_value=1, max_value=2**31 - 1),
        find=_find_versions,
    )
    external_id = filters.TextFilter(column="external_id", label="External ID")
    finished = DaysFilter("finished_at", column="finished", label="End Date")
    parameters = filters.TextFilter(column="parameters", label="Parameters")
    error = filters.TextFilter(column="error", label="Error", method="filter_error")
    note = filters.TextFilter(column="note", label="Note")
    started_by = filters.ValueListFilter(column="started_by", label="Started By")
    records = RecordsFilter(column="records", label="Records")

    time = filters.TimeOfDayFilter("started_at", label="Time of day")
    trigger = filters.ValueListFilter(label="Trigger", choices=Trigger.choices)
    mine = filters.SwitchFilter(label="Started by me", method="filter_mine")
    agent = filters.TextFilter(label="Agent description", method="filter_agent")
    metrics = filters.TextFilter(label="Text in metrics", method="filter_metrics")
    file_metrics = filters.TextFilter(label="Text in file metrics", method="filter_file_metrics")
    all_scopes = filters.SwitchFilter(label="Other scopes", method="filter_nothing")
    routine = filters.SwitchFilter(label="Routine stream runs", method="filter_nothing")
    sort = filters.SortFilter(SORT_KEYS, default="-id")

    def __init__(self, *args: Any, user_id: int | None = None, **options: Any):
        super().__init__(*args, **options)
        actor = self.member.user_id if self.member else self.request and self.request.user.pk
        self.user_id = user_id or actor

    def filter_queryset(self, queryset: Runs) -> Runs:
        self._with_routine = runs = super().filter_queryset(queryset)
        chosen = self.form.cleaned_data
        # A script that names a workflow wants its latest runs, whatever they are.
        if not (chosen.get("routine") or chosen.get("id") or (self.every_scope and chosen.get("workflow"))):
            runs = runs.filter(is_routine=False)
        self._in_any_scope = runs
        if self.every_scope or chosen.get("all_scopes") or chosen.get("scope"):
            return runs
        return runs.filter(scope__in=LISTED_SCOPES)

    def count_other_scopes(self, *, is_list_long: bool = False) -> Total:
        """Count the runs that `all_scopes` adds to those that the other filters find."""
        _ = self.qs
        # Finding a thousand that pass a broad filter takes longer than finding the page.
        is_filtered = set(self.form.changed_data) - {"sort", "all_scopes", "routine"}
        limit = FILTERED_COUNT_LIMIT if is_list_long and is_filtered else COUNT_LIMIT
        others = [scope for scope in Scope.values if scope not in LISTED_SCOPES]
        # SQLite uses the index of these runs only if the query repeats its condition.
        return count_rows(self._in_any_scope.filter(scope__in=others).exclude(scope=Scope.WORKFLOW), limit)

    def count_routine(self) -> Total:
        """Count the runs that `routine` adds to those that the other filters find."""
        _ = self.qs
        return count_rows(self._with_routine.filter(is_routine=True))

    def filter_nothing(self, runs: Runs, name: str, value: bool) -> Runs:
        return runs

    def filter_error(self, runs: Runs, name: str, text: str) -> Runs:
        return runs.filter(match_text(["error"], text) | match_revealed(self.viewer, text))

    def filter_mine(self, runs: Runs, name: str, value: bool) -> Runs:
        return runs.filter(starter__in=[self.user_id]) if value else runs

    def filter_agent(self, runs: Runs, name: str, text: str) -> Runs:
        agents = Agent.objects.open_to(self.member.tenant_id) if self.member else Agent.objects.all()
        names = agents.filter(match_text(["name", "description"], text)).values_list("name", flat=True)
        return runs.filter(agent__in=list(names))

    def filter_metrics(self, runs: Runs, name: str, text: str) -> Runs:
        nodes = self._keep_visible(Node.objects.filter(match_text(NODE_SEARCH_FIELDS, text)))
        # A page reads its list several times, and each would go through the index's matches again.
        if connection.vendor == "postgresql":
            found = list(nodes.order_by().values_list("run", "tenant")[: MAX_GATHERED_ROWS + 1])
            if len(found) <= MAX_GATHERED_ROWS:  # No index has a node's tenant.
                own = (run for run, tenant in found if not self.member or tenant == self.member.tenant_id)
                return runs.filter(pk__in=IdTable(own))
        return runs.filter(Exists(nodes.filter(run=OuterRef("pk"))))

    def filter_file_metrics(self, runs: Runs, name: str, text: str) -> Runs:
        files = self._keep_visible(FileOperation.objects.filter(match_text(FILE_SEARCH_FIELDS, text)))
        return runs.filter(Exists(files.filter(run=OuterRef("pk"))))

    def _keep_visible(self, parts: Any) -> Any:
        """A visible run can have steps that are hidden, in a nested workflow of another type."""
        if self.member is None or self.member.role.is_admin:
            return parts
        # The rest of `restrict` holds for the runs already, and would join them a second time.
        return parts.filter(allow_nested(parts.model.ownership.node, sorted(self.member.find_types("view"))))


class SiteRunFilterSet(RunFilterSet):
    q = SiteRunSearch(placeholder="Search jobs and tenants")
    tenant = filters.ValueListFilter("tenant__slug", column="tenant", label="Tenant", find=_find_tenants)
    sort = filters.SortFilter({**SORT_KEYS, "tenant": "tenant__name"}, default="-id")
