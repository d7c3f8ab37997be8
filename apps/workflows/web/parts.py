from collections.abc import Sequence
from typing import Any

from django.db.models import Q, QuerySet, Subquery
from django.http import HttpRequest, QueryDict
from django.urls import reverse

from apps.execution.agents import is_scheduler_running
from apps.execution.wait_reasons import attach_waits
from apps.health.web.status import assess_rows
from apps.nodes.nested_workflows import reveal_errors
from apps.portal.web import watches as watch
from apps.runs.figures import DISPLAY_STATUS
from apps.runs.latest import find_health_runs, find_last_run, find_latest_runs
from apps.runs.models import RunQuerySet
from apps.runs.status import SUCCEEDED
from apps.runs.web.parts import TenantRuns
from apps.ui import webparts
from apps.ui.bulk_actions import SelectionAction
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest
from apps.ui.sites import tenant_url
from apps.workflows.models import Schedule, Watermark, Workflow
from apps.workflows.web.filters import SiteScheduleFilterSet, WatermarkFilterSet, WorkflowFilterSet
from apps.workflows.web.tables import (
    ArchiveTable,
    ScheduleTable,
    SiteScheduleTable,
    WatermarkTable,
    WorkflowTable,
)


def list_switches(request: HttpRequest) -> list[SelectionAction]:
    return [
        SelectionAction("Switch on", "toggle_on", reverse(f"{request.current_app}:switch_on")),
        SelectionAction("Switch off", "toggle_off", reverse(f"{request.current_app}:switch_off")),
    ]


class DataTransforms(Grid):
    request: TenantRequest
    id = "transforms"
    title = "Data Transforms"
    template_name = "workflows/grid.html"
    table_class = WorkflowTable
    filterset_class = WorkflowFilterSet
    default_sort = "name"
    is_dense = True
    reuses_rows = True
    empty_title = "No workflows yet"
    no_match_title = "No workflows found"
    shows_archived = False
    watches = (*watch.HEALTH, watch.processes)

    def get_queryset(self) -> QuerySet[Workflow]:
        member = self.request.member
        runs = find_health_runs(member)
        successes = runs.filter(status__in=SUCCEEDED, undo_status=None)
        workflows = (
            Workflow.objects.restrict(member, "view")
            .filter(archived_at__isnull=not self.shows_archived)
            .select_related("version", "schedule")
            .defer("version__source", "version__routes")
        )
        return workflows.annotate(
            last_status=Subquery(find_last_run(member).values_list(DISPLAY_STATUS)[:1]),
            last_success_at=Subquery(successes.values("finished_at")[:1]),
        )

    def add_details(self, records: Sequence[Any]) -> None:
        latest = find_latest_runs(self.request.member, records)
        assessments = assess_rows(self.request, latest)
        for workflow in records:
            workflow.latest, workflow.assessment = latest[workflow.pk], assessments.get(workflow.pk)
        runs = [one.run for one in latest.values() if one.run]
        reveal_errors(self.request.member, runs)
        attach_waits(self.request.member, runs)

    def get_context(self) -> dict[str, Any]:
        awaits_data = Q(is_enabled=True, inputs__isnull=False, workflow__archived_at=None)
        schedules = Schedule.objects.restrict(self.request.member, "view")
        enabled = schedules.filter(Q(next_slot__isnull=False) | awaits_data)
        return {
            **super().get_context(),
            "is_scheduler_missing": not is_scheduler_running() and enabled.exists(),
            "may_write": self.request.member.may("edit"),
        }

    def get_row_url(self, record: Workflow) -> str:
        return reverse("tenant:workflow", args=[record.name])

    def is_busy(self, record: Any) -> bool:
        return record.latest.run is not None and record.latest.run.is_active


class ArchivedWorkflows(DataTransforms):
    id = "archived"
    title = "Archived workflows"
    template_name = "ui/grid.html"
    table_class = ArchiveTable
    is_dense = False
    empty_title = "No workflow is archived"
    empty_hint = "Archive one from its page to take it out of use and keep its history."
    shows_archived = True


class Schedules(DataTransforms):
    id = "schedules"
    title = "Schedules"
    template_name = "workflows/schedules.html"
    table_class = ScheduleTable
    default_sort = "next"
    empty_title = "No workflow has a schedule"
    no_match_title = "No schedules found"

    def get_queryset(self) -> QuerySet[Workflow]:
        return super().get_queryset().filter(schedule__isnull=False)

    def list_selection_actions(self) -> Sequence[SelectionAction]:
        return list_switches(self.request)


class AllSchedules(Grid):
    """Every tenant's schedules, for the site console."""

    id = "schedules"
    title = "Schedules"
    table_class = SiteScheduleTable
    filterset_class = SiteScheduleFilterSet
    default_sort = "next"
    empty_title = Schedules.empty_title
    no_match_title = Schedules.no_match_title
    watches = watch.RUNS

    def get_queryset(self) -> QuerySet[Workflow]:
        return Workflow.objects.filter(schedule__isnull=False, archived_at=None).select_related(
            "tenant", "schedule"
        )

    def get_row_url(self, record: Workflow) -> str:
        return tenant_url(record.tenant.slug, "workflow", record.name)

    def list_selection_actions(self) -> Sequence[SelectionAction]:
        return list_switches(self.request)


class WorkflowRuns(TenantRuns):
    empty_title = "This workflow has not run yet"
    empty_hint = "Press Run Now to start it."

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow

    def get_runs(self) -> RunQuerySet:
        return super().get_runs().filter(workflow=self.workflow)

    def get_export_query(self) -> QueryDict:
        query = super().get_export_query()
        query["workflow"] = self.workflow.name
        return query


class WorkflowWatermarks(Grid):
    request: TenantRequest
    id = "watermarks"
    title = "Watermarks"
    template_name = "workflows/watermarks.html"
    table_class = WatermarkTable
    filterset_class = WatermarkFilterSet
    no_match_title = "No watermarks found"
    default_sort = "stream"
    empty_title = "No watermarks"
    empty_hint = "The next run reads every row."
    watches = (*watch.RUNS, watch.steps)

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow
        copies = workflow.definition.settable_copies if request.member.may("reset", workflow.type_id) else {}
        self.settable = list(copies)

    def get_queryset(self) -> QuerySet[Watermark]:
        return Watermark.objects.restrict(self.request.member, "view").filter(workflow=self.workflow)

    def add_details(self, records: Sequence[Any]) -> None:
        workflow = self.workflow
        may_reset = self.request.member.may("reset", workflow.type_id)
        for watermark in records:
            watermark.action = None
            if watermark.stream in self.settable:
                watermark.action = "Edit", reverse("tenant:watermark", args=[workflow, watermark.stream])
            elif may_reset and watermark.stream.partition("[")[0] in workflow.definition.replicates:
                url = reverse("tenant:reset", args=[workflow], query={"table": watermark.target})
                watermark.action = "Reset", url

    def get_context(self) -> dict[str, Any]:
        known = set(self.get_queryset().filter(stream__in=self.settable).values_list("stream", flat=True))
        unset = [step for step in self.settable if step not in known]
        return {**super().get_context(), "workflow": self.workflow, "unset_steps": unset}


webparts.register(webparts.WebPart(DataTransforms.title, DataTransforms, home_position=10))
webparts.register(webparts.WebPart(Schedules.title, Schedules))
