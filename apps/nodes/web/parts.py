"""The panels that show a run's metrics, running tasks and errors."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from django.db.models import Q, QuerySet
from django.http import QueryDict
from django.urls import reverse
from django.utils.http import urlencode

from apps.cdc.models import Subscription, SubscriptionQuerySet
from apps.cdc.web.parts import list_lags
from apps.core.db.search import MAX_SEARCH_LENGTH
from apps.execution.actions.reload_rejects import explain_no_reload
from apps.nodes.metrics import errors, hierarchy
from apps.nodes.metrics.flat import FlatMetrics, has_flat_metrics
from apps.nodes.metrics.running_tasks import describe_task, find_running
from apps.nodes.metrics.search import read_number
from apps.nodes.models import Node
from apps.nodes.rejects import find_parts, read_rejects
from apps.nodes.web.downloads import find_files
from apps.nodes.web.tables import HEADINGS, draw_rows, find_day, format_clock
from apps.permissions.models import Member
from apps.portal.web import watches as watch
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED
from apps.runs.web.parts import RunPanel
from apps.runs.web.tables import run_url
from apps.ui import webparts
from apps.ui.panels import BUSY_REFRESH_SECONDS, IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest

PAGE_SIZE = 100
MAX_PAGE = 1_000_000
MAX_FOLDS = 150  # Opened and closed rows are listed in the URL, whose length is limited.
REJECTS_SHOWN = 20
TASKS_SHOWN = 200


class RunView(RunPanel):
    """One of the tabs of a run's page."""

    @classmethod
    def explain_unavailable(cls, run: Run, member: Member) -> str:
        return ""

    @property
    def search(self) -> str:
        return self.request.GET.get(self.prefix + "q", "")[:MAX_SEARCH_LENGTH]


class PagedView(RunView):
    download_name: str

    def read(self, start: int, stop: int) -> Sequence[Any]:
        raise NotImplementedError

    def get_context(self) -> dict[str, Any]:
        page = min(read_number(self.request.GET.get(self.prefix + "page", "")) or 1, MAX_PAGE)
        start = (page - 1) * PAGE_SIZE
        rows = self.read(start, start + PAGE_SIZE + 1)
        download = reverse(self.download_name, args=[self.run.pk])
        return {
            **super().get_context(),
            "rows": rows[:PAGE_SIZE],
            "first": start + 1,
            "last": start + len(rows[:PAGE_SIZE]),
            "previous_url": page > 1 and self.url_with(page=page - 1),
            "next_url": len(rows) > PAGE_SIZE and self.url_with(page=page + 1),
            "download_url": f"{download}?{urlencode({'q': self.search})}",
        }


class Flat(PagedView):
    id = "flat"
    title = "Flat"
    template_name = "nodes/flat.html"
    download_name = "tenant:metrics_csv"
    headings = (
        *("Step", "Start", "End", "Duration", "Extracted", "Loaded"),
        *("Status", "Watermark", "Warning or exception"),
    )

    @classmethod
    def explain_unavailable(cls, run: Run, member: Member) -> str:
        return "" if has_flat_metrics(run, member) else "No step of this run moves records."

    def read(self, start: int, stop: int) -> Sequence[Any]:
        lines = FlatMetrics(self.run, self.request.member, self.search).read(start, stop)
        day = find_day(self.run)
        return [(one, format_clock(one.started_at, day), format_clock(one.finished_at, day)) for one in lines]


class Files(PagedView):
    id = "files"
    title = "File metrics"
    template_name = "nodes/files.html"
    download_name = "tenant:file_metrics_csv"
    headings = ("Time", "Step", "Operation", "Connection", "File", "Destination", "Size", "Rows")

    def read(self, start: int, stop: int) -> Sequence[Any]:
        files = find_files(self.run, self.request.member, self.search)
        fields = ("id", "at", "node", "node__path", "operation", "connection", "path", "destination")
        rows, day = files.values(*fields, "bytes", "rows")[start:stop], find_day(self.run)
        return [{**row, "clock": format_clock(row["at"], day)} for row in rows]


class Tree(RunView):
    id = "hierarchy"
    title = "Hierarchy"
    template_name = "nodes/hierarchy.html"
    headings = HEADINGS

    def __init__(self, request: TenantRequest, run: Run) -> None:
        super().__init__(request, run)
        self.nodes = Node.objects.restrict(request.member).filter(run=run)
        self._state: QueryDict | None = None

    @classmethod
    def explain_unavailable(cls, run: Run, member: Member) -> str:
        return "" if Node.objects.restrict(member).filter(run=run).exists() else "No step has started."

    def get_state(self) -> QueryDict:
        if self._state is None:
            self._state = self._apply_request()
        return self._state.copy()

    def _apply_request(self) -> QueryDict:
        """Return the URL's state after applying the pressed button, or opening the way to the chosen node."""

        def read(name: str) -> str:
            return self.request.GET.get(self.prefix + name, "")

        others = read("all") or read("others")
        opened, shut = ([] if read("all") else read(name).split() for name in ("open", "shut"))
        opening, closing = read("unfold").split(), read("fold").split()
        has_pressed = opening or closing or read("all")
        if not has_pressed and (chosen := read_number(self.request.GET.get("node", ""))):
            opening = sorted(hierarchy.find_keys_to_open(self.nodes, chosen) - set(shut))
        moved = {*opening, *closing}
        values = {
            "q": self.search,
            "others": others if others in ("open", "shut") else "",
            "open": " ".join([*(key for key in opened if key not in moved), *opening][-MAX_FOLDS:]),
            "shut": " ".join([*(key for key in shut if key not in moved), *closing][-MAX_FOLDS:]),
        }
        state = QueryDict(mutable=True)
        state.update({self.prefix + name: value for name, value in values.items() if value})
        return state

    def get_context(self) -> dict[str, Any]:
        state = self.get_state()
        kept = {name: state.get(self.prefix + name, "") for name in ("open", "shut", "others")}
        opened, shut = frozenset(kept["open"].split()), frozenset(kept["shut"].split())
        tree = hierarchy.Hierarchy(self.nodes, hierarchy.Folding(opened, shut, kept["others"]), self.search)
        return {
            **super().get_context(),
            "kept": kept,
            "tree": tree,
            "rows": draw_rows(tree, self.run, self.request.member),
            "max_matches": hierarchy.MAX_MATCHES,
        }


class Errors(RunView):
    id = "errors"
    title = "Errors"
    template_name = "nodes/errors.html"

    def get_context(self) -> dict[str, Any]:
        run, member = self.run, self.request.member
        rejected, is_partial = errors.count_rejects(run, member)
        context = {**super().get_context(), "codes": [*errors.count_failures(run, member), *rejected]}
        if not rejected:
            return context
        parts = find_parts(run).restrict(member)
        readable = parts.restrict(member, "view_objects")
        nodes = run.nodes.filter(pk__in=parts.values("node"), status__in=SUCCEEDED)[:REJECTS_SHOWN]
        # The rows that made a step fail come before those that other steps could do without.
        kept = readable.exclude(file="").alias(is_tolerated=Q(node__status__in=SUCCEEDED))
        rejects = islice(read_rejects(kept.order_by("is_tolerated", "pk")[:REJECTS_SHOWN]), REJECTS_SHOWN)
        return {
            **context,
            "has_rejects": True,
            "is_partial": is_partial,
            "may_see_values": readable.exists(),
            "rejects": [(node, reject, list((reject.row or {}).items())) for node, reject in rejects],
            "reloadable": [(node, explain_no_reload(member, node)) for node in nodes],
            "api_url": self.request.build_absolute_uri(f"/api/v1/runs/{run.pk}/rejects/download/"),
        }


def _list_tasks(panel: Panel, nodes: QuerySet[Node]) -> dict[str, Any]:
    found, show_host = list(find_running(nodes)[: TASKS_SHOWN + 1]), panel.request.user.is_superuser
    for node in found:
        node.run.tenant = node.tenant
    tasks = [(describe_task(node, show_host=show_host), run_url(node.run)) for node in found[:TASKS_SHOWN]]
    return {"tasks": tasks, "has_more": len(found) > TASKS_SHOWN}


class RunTasks(RunView):
    id = "tasks"
    title = "Running tasks"
    template_name = "nodes/tasks.html"

    def get_context(self) -> dict[str, Any]:
        nodes = Node.objects.restrict(self.request.member).filter(run=self.run)
        return {**super().get_context(), **_list_tasks(self, nodes)}


class AllTasks(Panel):
    """Every tenant's running tasks, for the site console."""

    id = "running_tasks"
    title = "Running tasks"
    template_name = "nodes/tasks.html"
    shows_tenant = True
    watches = (*watch.RUNS, watch.steps, watch.counts, watch.subscriptions)

    def get_nodes(self) -> QuerySet[Node]:
        return Node.objects.all()

    def get_subscriptions(self) -> SubscriptionQuerySet:
        return Subscription.objects.all()

    def get_context(self) -> dict[str, Any]:
        # A stream's polls are too short to read, so its lag stands for them.
        context = _list_tasks(self, self.get_nodes().filter(run__is_routine=False))
        context |= list_lags(self.get_subscriptions())
        if context["tasks"]:
            self.max_age_seconds = IDLE_REFRESH_SECONDS  # Rates follow the clock.
        seconds = BUSY_REFRESH_SECONDS if context["tasks"] else IDLE_REFRESH_SECONDS
        return {**context, "refresh_seconds": seconds}


class TenantTasks(AllTasks):
    request: TenantRequest
    shows_tenant = False

    def get_nodes(self) -> QuerySet[Node]:
        return Node.objects.restrict(self.request.member)

    def get_subscriptions(self) -> SubscriptionQuerySet:
        return Subscription.objects.restrict(self.request.member)


RUN_VIEWS: dict[str, type[RunView]] = {view.id: view for view in (Flat, Tree, Files, RunTasks, Errors)}

webparts.register(webparts.WebPart(TenantTasks.title, TenantTasks))
