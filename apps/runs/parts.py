from typing import Any

from django.db.models import QuerySet

from apps.locks.waits import describe_waits
from apps.runs.filters import RunFilterSet, SiteRunFilterSet
from apps.runs.models import Run, RunQuerySet
from apps.runs.tables import RunTable, SiteRunTable, list_actions
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.panels import BUSY_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest

WAITS_SHOWN = 5


class RunGrid(Grid):
    template_name = "runs/grid.html"
    default_sort = "-id"
    nullable = ("started_at", "duration")
    empty_title = "No jobs have run yet"
    no_match_title = "No jobs found"

    def get_runs(self) -> RunQuerySet:
        raise NotImplementedError

    def get_queryset(self) -> QuerySet[Run]:
        return self.get_runs().history().select_related("tenant", "workflow").defer("trace")

    def is_busy(self, record: Run) -> bool:
        return record.is_active


class ProcessedJobs(RunGrid):
    request: TenantRequest
    id = "jobs"
    title = "Processed Data Transforms"
    table_class = RunTable
    filterset_class = RunFilterSet
    empty_hint = "Press Run Now beside a workflow, and its run appears here."

    def get_runs(self) -> RunQuerySet:
        return Run.objects.restrict(self.request.member, "view")


class AllJobHistories(RunGrid):
    """Every tenant's runs. It is for the site console alone, so it is no web part."""

    id = "jobs"
    title = "All Job Histories"
    table_class = SiteRunTable
    filterset_class = SiteRunFilterSet
    empty_hint = "Every tenant’s runs appear here. Add a tenant, give it a workflow and run it."

    def get_runs(self) -> RunQuerySet:
        return Run.objects.all()


class RunPanel(Panel):
    """A panel on a run's page. It updates until the run has ended.

    The run is read before anything that the panel shows, so the update that finds it ended is complete.
    """

    request: TenantRequest

    def __init__(self, request: TenantRequest, run: Run) -> None:
        super().__init__(request)
        self.run = run

    def get_context(self) -> dict[str, Any]:
        refresh_seconds = BUSY_REFRESH_SECONDS if self.run.is_active else None
        return {**super().get_context(), "run": self.run, "refresh_seconds": refresh_seconds}


class RunSummary(RunPanel):
    id = "summary"
    title = "Summary"
    template_name = "runs/summary.html"

    def get_context(self) -> dict[str, Any]:
        member, run = self.request.member, self.run
        return {
            **super().get_context(),
            "trace": run.trace if member.may("view_objects", run.type_id) else "",  # It can quote SQL.
            "actions": list_actions(member, run),
            "waits": describe_waits(member, run)[:WAITS_SHOWN] if run.is_active else [],
        }


webparts.register(webparts.WebPart("Data Transform Jobs", ProcessedJobs, home_position=20))
