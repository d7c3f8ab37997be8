from collections.abc import Sequence
from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery

from apps.runs.latest import find_latest_runs
from apps.runs.models import Run
from apps.runs.parts import ProcessedJobs
from apps.runs.status import Status
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest
from apps.workflows.filters import WorkflowFilterSet
from apps.workflows.models import Workflow
from apps.workflows.tables import WorkflowTable


class DataTransforms(Grid):
    request: TenantRequest
    id = "transforms"
    title = "Data Transforms"
    template_name = "workflows/grid.html"
    table_class = WorkflowTable
    filterset_class = WorkflowFilterSet
    default_sort = "name"
    nullable = ("last_status", "last_success_at", "checked_at")
    empty_title = "No workflows yet"
    no_match_title = "No workflows found"

    def get_queryset(self) -> QuerySet[Workflow]:
        member = self.request.member
        runs = Run.objects.restrict(member, "view").filter(workflow=OuterRef("pk")).order_by("-id")
        successes = runs.filter(status__in=[Status.SUCCESS, Status.WARNING])
        # An alias costs nothing unless the grid is sorted or filtered by it.
        return Workflow.objects.restrict(member, "view").alias(
            last_status=Subquery(runs.values("status")[:1]),
            last_success_at=Subquery(successes.values("finished_at")[:1]),
        )

    def add_details(self, records: Sequence[Any]) -> None:
        latest = find_latest_runs(self.request.member, records)
        for workflow in records:
            workflow.latest = latest[workflow.pk]

    def is_busy(self, record: Any) -> bool:
        return record.latest.run is not None and record.latest.run.is_active


class WorkflowRuns(ProcessedJobs):
    title = "Runs"
    empty_title = "This workflow has not run yet"
    empty_hint = "Press Run Now to start it."

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow

    def get_runs(self) -> QuerySet[Run]:
        return super().get_runs().filter(workflow=self.workflow)


webparts.register(webparts.WebPart(DataTransforms.title, DataTransforms, home_position=10))
