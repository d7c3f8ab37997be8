from itertools import islice
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.urls import reverse

from apps.execution.reloading import explain_no_reload
from apps.execution.restarting import explain_no_restart
from apps.nodes.models import LogLine, Node
from apps.nodes.rejects import find_parts, read_rejects, summarise_rejects
from apps.nodes.tables import NodeTable
from apps.nodes.tree import list_in_tree_order
from apps.runs.parts import RunPanel
from apps.runs.status import SUCCEEDED
from apps.ui.grid import Grid

LOG_PAGE_SIZE = 500
REJECTS_SHOWN = 20


class RunView(RunPanel):
    @classmethod
    def explain_unavailable(cls, run: Any, member: Any) -> str:
        return ""


class RunNodes(RunView, Grid):
    id = "nodes"
    title = "Steps"
    template_name = "nodes/grid.html"
    table_class = NodeTable
    shared_page_size = 50
    empty_title = "No step has started"

    def get_queryset(self) -> QuerySet[Node]:
        return (
            Node.objects.restrict(self.request.member, "view").filter(run=self.run).defer("trace", "outputs")
        )

    def get_page(self, rows: QuerySet[Any], size: int, number: str | None) -> "Page[Any]":
        ids = list_in_tree_order(rows)
        page: Page[Any] = Paginator(ids, size).get_page(number)
        found = rows.in_bulk(page.object_list)
        page.object_list = nodes = [found[pk] for pk in page.object_list if pk in found]
        origins = [node for node in nodes if node.is_current and not node.is_blocked]
        if origins and not explain_no_restart(self.request.member, self.run, origins[0]):
            for node in origins:
                node.restart_url = reverse("tenant:restart_from", args=[self.run.pk, node.pk])
        for node in nodes:
            if node.previous_id and node.previous_id in ids:
                there = ids.index(node.previous_id) // size + 1
                address = "" if there == page.number else self.url_with(page=there)
                node.previous_url = f"{address}#{self.id}-row-{node.previous_id}"
        return page


class RunRejects(RunView):
    id = "rejects"
    title = "Rejected rows"
    template_name = "nodes/rejects.html"

    def get_context(self) -> dict[str, Any]:
        member, context = self.request.member, super().get_context()
        causes = summarise_rejects(self.run, member=member)
        if not causes:
            return context
        parts = find_parts(self.run).restrict(member)
        readable = parts.restrict(member, "view_objects")
        nodes = self.run.nodes.filter(pk__in=parts.values("node"), status__in=SUCCEEDED)[:REJECTS_SHOWN]
        return {
            **context,
            "causes": causes[:REJECTS_SHOWN],
            "may_see_values": readable.exists(),
            "rejects": list(islice(read_rejects(readable), REJECTS_SHOWN)),
            "reloadable": [(node, explain_no_reload(member, node)) for node in nodes],
        }


class RunLog(RunPanel):
    id = "log"
    title = "Log"
    template_name = "nodes/log.html"

    def get_context(self) -> dict[str, Any]:
        lines = LogLine.objects.restrict(self.request.member, "view").filter(run=self.run)
        lines = lines.select_related("node").only("at", "level", "message", "node__path")
        # Pages count from the start, so that a page being read stays as it is while the log grows.
        paginator = Paginator(lines.order_by("id"), LOG_PAGE_SIZE, orphans=LOG_PAGE_SIZE // 2)
        page = paginator.get_page(self.get_state().get(self.prefix + "page", paginator.num_pages))
        # The last page has no number in the address, which makes it follow the log's end.
        later = page.number + 1 if page.number + 1 < paginator.num_pages else None
        return {
            **super().get_context(),
            "page": page,
            "previous_url": page.has_previous() and self.url_with(page=page.number - 1),
            "next_url": page.has_next() and self.url_with(page=later),
        }


RUN_VIEWS: dict[str, type[RunView]] = {
    **dict.fromkeys(("flat", "hierarchy", "files", "tasks"), RunNodes),
    "errors": RunRejects,
}
