from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from django.db.models import QuerySet
from django.http import QueryDict
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.safestring import SafeString

from apps.execution.actions.registry import list_run_actions
from apps.execution.wait_reasons import Audience, attach_waits
from apps.exports.services import MAX_ROWS
from apps.nodes.nested_workflows import reveal_errors
from apps.portal.web import watches as watch
from apps.runs.models import Run, RunQuerySet
from apps.runs.progress import attach_progress
from apps.runs.web.cards import find_cards
from apps.runs.web.filters import RunFilterSet, SiteRunFilterSet
from apps.runs.web.tables import BaseRunTable, JobTable, RunTable, SiteRunTable, run_url
from apps.ui import webparts
from apps.ui.bulk_actions import SelectionAction
from apps.ui.filters import MAX_TEXT_LENGTH
from apps.ui.grid import Grid
from apps.ui.live.watches import Watch
from apps.ui.pagination import count_rows, get_page
from apps.ui.panels import BUSY_REFRESH_SECONDS, IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest


def _watch_counts(grid: Grid) -> Iterable[Watch]:
    """Counts move all the time, and matter only if they are shown, or may be sorted or filtered by."""
    is_shown = any(column.name == "records" for column in grid.table.columns)
    return watch.counts(grid) if is_shown or grid.get_state() else ()


class RunGrid(Grid):
    id = "jobs"
    template_name = "runs/grid.html"
    table_class: type[BaseRunTable] = RunTable
    filterset_class = RunFilterSet
    default_sort = "-id"
    optional_columns: Sequence[str] = (
        *("version", "external_id", "finished", "parameters"),
        *("error", "note", "started_by", "records"),
    )
    fixed_columns = ("menu", "links")
    toolbar_filters: Sequence[str] = ("q", "all_scopes", "routine")
    is_dense = True
    reuses_rows = True
    is_exportable = True  # only if `get_export_query` can express every filter of `get_runs`
    empty_title = "No jobs have run yet"
    no_match_title = "No jobs found"
    watches: watch.Watchers = (*watch.RUNS, watch.processes, _watch_counts)

    @property
    def is_personal(self) -> bool:
        return bool(self.get_parameter("mine"))

    def get_runs(self) -> RunQuerySet:
        raise NotImplementedError

    def get_queryset(self) -> QuerySet[Run]:
        runs = self.get_runs().history().select_related("tenant", "workflow", "version")
        return runs.defer("trace", "version__source")

    def is_busy(self, record: Run) -> bool:
        return record.is_active

    def add_details(self, records: Sequence[Run]) -> None:
        attach_progress(records)
        reveal_errors(getattr(self.request, "member", None), records)
        attach_waits(getattr(self.request, "member", Audience.SITE), records)

    def get_row_url(self, record: Run) -> str:
        return run_url(record)

    def list_selection_actions(self) -> Sequence[SelectionAction]:
        return [
            SelectionAction(one.label, one.icon, reverse(f"{self.request.current_app}:{one.name}_runs"))
            for one in list_run_actions()
            if one.bulk_explanation
        ]

    def get_context(self) -> dict[str, Any]:
        context, filters = super().get_context(), self.filterset
        others = filters.count_other_scopes(is_list_long=not context["page"].total.is_exact)
        return {**context, "other_scopes": others, "routine": filters.count_routine()}

    def get_export_query(self) -> QueryDict:
        query, state = QueryDict(mutable=True), self.get_state()
        for name in self.filterset.list_parameters():
            query.setlist(name, state.getlist(self.prefix + name))
        return query

    def render_choices(self, name: str) -> SafeString:
        if name != "export":
            return super().render_choices(name)
        context = {
            "query": self.get_export_query().urlencode(),
            "columns": [one.name for one in self.table.columns if one.name not in self.fixed_columns],
            "total": count_rows(self.filterset.qs, MAX_ROWS),
            "on_page": len(get_page(self.filterset.qs, self.size, self.get_parameter("page")).rows),
        }
        return render_to_string("runs/export.html", context)


class TenantRuns(RunGrid):
    request: TenantRequest
    title = "Runs"
    empty_hint = "Press Run Now beside a workflow, and its run appears here."

    def get_runs(self) -> RunQuerySet:
        return Run.objects.restrict(self.request.member, "view")


class Runs(TenantRuns):
    def get_context(self) -> dict[str, Any]:
        search = self.get_parameter("card").replace("\0", "")[:MAX_TEXT_LENGTH]
        find = partial(find_cards, self.request.member, search, self.get_parameter("cards"))
        # Moving counts render the grid again, but do not change the cards.
        stamp = self.stamp and [self.stamp.get(one) for one in self.list_watches(watch.RUNS)]
        cards = self.reuse(stamp, find) if stamp else find()
        chosen = [name for name, _ in self.controls["workflow"].chosen]
        links = [
            (
                card,
                self.url_with(workflow=None if chosen == [card.name] else card.name, page=None),
                card.name in chosen,
            )
            for card in cards
        ]
        return {
            **super().get_context(),
            "cards": cards,
            "card_links": links,
            "card_search": search,
            "previous_cards_url": cards.has_previous() and self.url_with(cards=cards.number - 1),
            "next_cards_url": cards.has_next() and self.url_with(cards=cards.number + 1),
        }


class RunsPart(Runs):
    id = "runs"  # It can share a page with Processed Data Transforms.


class ProcessedJobs(TenantRuns):
    title = "Processed Data Transforms"
    table_class = JobTable
    optional_columns = ()


class AllJobHistories(RunGrid):
    """Every tenant's runs. Only the site console shows it, so it is not a web part."""

    title = "All Job Histories"
    table_class = SiteRunTable
    filterset_class = SiteRunFilterSet
    empty_hint = "Every tenant’s runs appear here. Add a tenant, give it a workflow and run it."

    def get_runs(self) -> RunQuerySet:
        return Run.objects.all()


class RunPanel(Panel):
    """A panel on a run's page. It updates after the run has ended too, since someone may retry or undo it."""

    request: TenantRequest
    watches: watch.Watchers = (watch.audit, watch.run, watch.sibling_runs)

    def __init__(self, request: TenantRequest, run: Run) -> None:
        super().__init__(request)
        self.run = run
        if run.is_active:  # Its page follows the clock, and tells what it waits for.
            self.max_age_seconds = min(self.max_age_seconds, IDLE_REFRESH_SECONDS)

    def get_context(self) -> dict[str, Any]:
        refresh_seconds = BUSY_REFRESH_SECONDS if self.run.is_active else IDLE_REFRESH_SECONDS
        return {**super().get_context(), "run": self.run, "refresh_seconds": refresh_seconds}


webparts.register(webparts.WebPart("Data Transform Jobs", ProcessedJobs, home_position=20))
webparts.register(webparts.WebPart(Runs.title, RunsPart))
