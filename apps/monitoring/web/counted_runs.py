"""What a workflow's line of the dashboard opens on: its figures again, and each run's part of them."""

from typing import Any

from django.db.models import Exists, OuterRef, QuerySet, Subquery, Sum
from django.http import HttpRequest

from apps.monitoring.figures import Dashboard
from apps.monitoring.models import Share
from apps.portal.web import watches as watch
from apps.runs.models import Run, RunQuerySet
from apps.runs.web.filters import SORT_KEYS, RunFilterSet
from apps.runs.web.parts import TenantRuns
from apps.runs.web.tables import RunTable
from apps.ui import filters
from apps.ui.columns import CountColumn
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel

# By column, the field of a share.
FIGURES = {"received": "received", "ingested": "loaded", "skipped": "skipped", "failed": "failed"}


class LinePanel(Panel):
    watches: watch.Watchers = (*watch.RUNS, watch.outbox)

    def __init__(self, request: HttpRequest, dashboard: Dashboard, workflow_id: int) -> None:
        super().__init__(request, whole_page=True)
        self.dashboard, self.workflow_id = dashboard, workflow_id

    def find_shares(self) -> QuerySet[Share]:
        return self.dashboard.find_shares().filter(workflow=self.workflow_id)


class LineTotals(LinePanel):
    id = "line"
    title = "Totals"
    template_name = "monitoring/line.html"

    def get_context(self) -> dict[str, Any]:
        lines = [
            one for one in self.dashboard.list_lines(by="workflow") if one.workflow_id == self.workflow_id
        ]
        removed = self.find_shares().filter(~Exists(Run.objects.filter(pk=OuterRef("run_id"))))
        return {
            "total": self.dashboard.summarise(lines),
            "removed": removed.aggregate(received=Sum("received"), ingested=Sum("loaded")),
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }


class CountedRunTable(RunTable):
    received = CountColumn("Received", accessor="line_received")
    ingested = CountColumn("Ingested", accessor="line_ingested")
    skipped = CountColumn("Skipped", accessor="line_skipped")
    failed = CountColumn("Failed", accessor="line_failed")

    class Meta:
        sequence = ("id", "workflow", "started", "status", *FIGURES, "...")


class CountedRunFilterSet(RunFilterSet):
    # Every run that counts is listed.
    all_scopes = routine = None  # type: ignore[assignment]
    sort = filters.SortFilter({**SORT_KEYS, **{name: f"line_{name}" for name in FIGURES}}, default="-id")

    def filter_queryset(self, queryset: QuerySet[Run]) -> QuerySet[Run]:
        self._with_routine = self._in_any_scope = queryset.none()
        return filters.FilterSet.filter_queryset(self, queryset)


class CountedRuns(LinePanel, TenantRuns):
    template_name = "monitoring/counted_runs.html"
    table_class = CountedRunTable
    filterset_class = CountedRunFilterSet
    optional_columns = (*TenantRuns.optional_columns, "execution_type", "for_date", "restarts")
    toolbar_filters = ("q",)
    is_exportable = False
    empty_hint = "Go back to Monitoring and choose another period."

    @property
    def empty_title(self) -> str:  # type: ignore[override]
        return (
            "Retention has removed these runs"
            if self.find_shares().exists()
            else "No run ended in this period"
        )

    def get_runs(self) -> RunQuerySet:
        # A run may have read other sources too, or have nested a workflow that the member may not see.
        own = self.dashboard.read(Share).filter(run_id=OuterRef("pk")).values("run_id")
        figures = {
            f"line_{name}": Subquery(own.annotate(sum=Sum(field)).values("sum"))
            for name, field in FIGURES.items()
        }
        return super().get_runs().filter(pk__in=self.find_shares().values("run_id")).annotate(**figures)
