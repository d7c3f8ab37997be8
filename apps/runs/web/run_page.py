"""A run's page: its header, the workflow's other runs, a tab's panel and the log."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.db.models import Count
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.functional import cached_property
from django.views.decorators.http import require_GET
from rest_framework.exceptions import ValidationError

from apps.core.errors import Invalid
from apps.execution.actions.restart.service import RESTART
from apps.execution.triggers.after.links import list_causes
from apps.execution.wait_reasons import attach_waits
from apps.nodes.metrics.replicated_tables import find_steps
from apps.nodes.models import TABLES, Node
from apps.nodes.nested_workflows import reveal_errors
from apps.nodes.rejects import find_parts
from apps.nodes.web.log_query import LogQuery
from apps.nodes.web.log_tail import RunLogTail
from apps.nodes.web.panels import NodePanel, RunDiagram, RunLog, RunTimeline
from apps.nodes.web.parts import RUN_VIEWS
from apps.nodes.web.replicated_tables import RunTables
from apps.portal.web import watches as watch
from apps.runs.figures import DISPLAY_STATUS
from apps.runs.models import COMPARING_SCOPES, Run, RunQuerySet, Scope, Trigger
from apps.runs.progress import attach_progress
from apps.runs.status import ENDED_BADLY
from apps.runs.targets import list_targets
from apps.runs.web.filters import RunFilterSet
from apps.runs.web.menus import link_actions
from apps.runs.web.parts import RunPanel, Runs, TenantRuns
from apps.runs.web.views import get_run
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest, is_from_htmx
from apps.ui.views import Page
from apps.verification.web.parts import RunVerification
from apps.workflows.models import Workflow

TARGETS_SHOWN = 100
RUNS_AT_A_TIME = 50
MAX_RUNS = 1000
# Tabs that only some runs have. Those that apply come first, and the page opens on the first of them.
LEADING_VIEWS: dict[str, Any] = {"verification": RunVerification, "tables": RunTables}
COMMON_VIEWS: dict[str, Any] = {"timeline": RunTimeline, "diagram": RunDiagram, **RUN_VIEWS}
VIEWS = LEADING_VIEWS | COMMON_VIEWS
METRICS = ("flat", "hierarchy")


class RunSummary(NodePanel):
    id = "summary"
    title = "Summary"
    template_name = "runs/summary.html"

    def get_context(self) -> dict[str, Any]:
        member, run = self.request.member, self.run
        attach_progress([run])
        reveal_errors(member, [run])
        attach_waits(member, [run])
        links = link_actions(member, run)
        restart = retry = links.pop(RESTART.name)
        if node := self.find_chosen():
            url = reverse("tenant:restart_from", args=[run.pk, node.pk])
            restart = replace(retry, url=url, refusal=RESTART.explain_refusal(member, run, node=node))
        nodes = Node.objects.restrict(member).filter(run=run, is_current=True)
        failures = nodes.filter(status__in=ENDED_BADLY).only(
            "step", "kind", "label", "iteration", "is_replicate"
        )
        failure = failures.filter(path=run.error_step).first() if run.error_step else None
        failed_tables = failures.filter(TABLES)
        targets = list_targets(member, run)
        return {
            **super().get_context(),
            "trace": run.trace if member.may("view_objects", run.type_id) else "",  # A trace can quote SQL.
            "node": node,
            "workflow": run.workflow if member.may("view", run.workflow.type_id) else None,
            "parameters": list(run.parameters.items()),
            "retry": retry,
            "sequel": self._find_sequel(),
            "causes": list_causes(member, run),
            "restart": restart,
            "actions": links.values(),
            "failure": failure,
            "other_failed_tables": failed_tables.count() - 1 if failure and failure.is_table else 0,
            "is_replicating": find_steps(nodes).exists(),
            "has_rejects": find_parts(run).restrict(member).exists(),
            "targets": targets and targets[:TARGETS_SHOWN],
            "more_targets": max(len(targets or ()) - TARGETS_SHOWN, 0),
        }

    def _find_sequel(self) -> Run | None:
        """Return the repair that was started from a verify run, or the verify run that follows the run."""
        if self.run.scope not in (*COMPARING_SCOPES, Scope.UNDO):
            return None
        sequels = Run.objects.restrict(self.request.member).filter(caused_by=self.run)
        return sequels.exclude(trigger=Trigger.AFTER).first()


class RunHistory(RunPanel, TenantRuns):
    id = "history"
    title = "Runs of this workflow"
    template_name = "runs/history.html"
    toolbar_filters = ("q", "workflow")
    optional_columns = ()
    watches = (watch.audit, watch.sibling_runs)

    def get_runs(self) -> RunQuerySet:
        return super().get_runs().filter(workflow=self.run.workflow_id)

    def get_context(self) -> dict[str, Any]:
        sizes = range(RUNS_AT_A_TIME, MAX_RUNS + 1, RUNS_AT_A_TIME)
        size = next((one for one in sizes if str(one) == self.get_parameter("count")), RUNS_AT_A_TIME)
        runs = list(self.filterset.qs.select_related(None).defer(None).defer("trace", "error")[: size + 1])
        return {
            **self._describe_filters([]),
            "run": self.run,
            "runs": runs[:size],
            "runs_url": reverse("tenant:runs"),
            "carried": self.get_state().urlencode(),
            "has_more": len(runs) > size,
            "more_url": size < MAX_RUNS and self.url_with(count=size + RUNS_AT_A_TIME),
            "slices": self._slice_pie(),
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }

    def _slice_pie(self) -> list[dict[str, Any]]:
        """Return the pie chart's slices. They ignore the status filter, so that another can be chosen."""
        state = self.get_state()
        chosen = state.pop(f"{self.prefix}status", [])
        runs = RunFilterSet(state, self.get_queryset(), request=self.request, prefix=self.id).qs
        counts = dict(runs.values_list(DISPLAY_STATUS).annotate(Count("pk")).order_by(DISPLAY_STATUS))
        slices, start = [], 0.0
        for status, count in counts.items():
            share = 100 * count / sum(counts.values())
            url = self.url_with(status=None if chosen == [status] else status, count=None)
            arc = {"share": f"{share:.2f}", "offset": f"{-start:.2f}"}
            slices.append(
                {"status": status, "count": count, "url": url, "is_chosen": status in chosen, **arc}
            )
            start += share
        return slices


class RunPage(Page):
    request: TenantRequest
    template_name = "runs/run.html"
    gone_message = "The run that you had open has been deleted."
    gone_url_name = "runs"

    @cached_property
    def run(self) -> Run:
        return get_run(self.request, self.kwargs["pk"])

    @cached_property
    def refusals(self) -> dict[str, str]:
        """Return why each tab is empty. An active run's metrics tabs stay enabled, since they may fill."""
        asked = ["diagram"] if self.run.is_active else ["diagram", *RUN_VIEWS]
        return {name: VIEWS[name].explain_unavailable(self.run, self.request.member) for name in asked}

    @cached_property
    def leading(self) -> list[str]:
        return [name for name, one in LEADING_VIEWS.items() if one.applies_to(self.run, self.request.member)]

    @cached_property
    def view(self) -> str:
        name = self.request.GET.get("view", "")
        if name == "flat" and self.refusals.get("flat") and not self.refusals["hierarchy"]:
            return "hierarchy"
        offered = [*self.leading, *COMMON_VIEWS]
        return name if name in offered else offered[0]

    @property
    def shows_history(self) -> bool:
        return self.request.GET.get("runs") == "1"

    def get_panels(self) -> Sequence[Panel]:
        if is_from_htmx(self.request):
            classes = [RunSummary, RunHistory, RunLogTail, *VIEWS.values()]
        else:
            classes = [RunSummary, VIEWS[self.view], RunLog, *[RunHistory] * self.shows_history]
        return [panel(self.request, self.run) for panel in classes]

    def get_context(self) -> dict[str, Any]:
        tabs = {name: self._make_tab(name) for name in COMMON_VIEWS}
        switch = [tabs.pop(name) for name in METRICS]
        usable = [tab for tab in switch if not tab["refusal"]]
        metrics = {**(usable or switch)[0], "title": "Metrics", "is_current": self.view in METRICS}
        timeline, diagram, *others = tabs.values()
        return {
            "title": str(self.run),
            "trail": [(Runs.title, reverse("tenant:runs"))],
            "pane": VIEWS[self.view].id,
            "tabs": [*map(self._make_tab, self.leading), timeline, diagram, metrics, *others],
            "switch": switch if self.view in METRICS and not self.refusals.get("hierarchy") else [],
            "history_url": self._url_with("runs", "" if self.shows_history else "1"),
        }

    def _make_tab(self, name: str) -> dict[str, Any]:
        return {
            "title": VIEWS[name].title,
            "url": self._url_with("view", name),
            "refusal": self.refusals.get(name, ""),
            "is_current": name == self.view,
        }

    def _url_with(self, name: str, value: str) -> str:
        query = self.request.GET.copy()
        query.setlist(name, [value] if value else [])
        return f"{self.request.path}?{query.urlencode()}"


@require_GET
def show_log(request: TenantRequest, pk: int, as_file: bool = False) -> HttpResponseBase:
    try:
        query = LogQuery(request.member, get_run(request, pk), request.GET)
    except (Invalid, ValidationError) as error:
        reason = str(error) if isinstance(error, Invalid) else f"Check {', '.join(map(str, error.detail))}."
        return HttpResponse(reason, status=400, content_type="text/plain; charset=utf-8")
    return query.download() if as_file else render(request, "nodes/log_lines.html", query.read_page())


@require_GET
def show_latest(request: TenantRequest, name: str, scheduled: bool = False) -> HttpResponse:
    """Redirect to the workflow's newest run. The address is stable, so a runbook can link to it."""
    workflow = get_object_or_404(Workflow.objects.restrict(request.member), name=name)
    runs = Run.objects.restrict(request.member).history().filter(workflow=workflow, scope=Scope.WORKFLOW)
    if run := (runs.filter(trigger=Trigger.SCHEDULE) if scheduled else runs).first():
        return redirect(f"{reverse('tenant:run', args=[run.pk])}?{request.GET.urlencode()}".removesuffix("?"))
    whose = " of yours" * request.member.sees_only_own_runs
    messages.info(request, f"{name} has no {'scheduled ' * scheduled}run{whose} to show yet.")
    return redirect("tenant:workflow", name)
