from typing import Any

from django.core.paginator import Paginator
from django.db.models import QuerySet

from apps.nodes.models import LogLine, Node
from apps.nodes.tables import NodeTable
from apps.runs.parts import RunPanel
from apps.ui.grid import Grid

LOG_PAGE_SIZE = 500


class RunNodes(RunPanel, Grid):
    id = "nodes"
    title = "Steps"
    template_name = "nodes/grid.html"
    table_class = NodeTable
    nullable = ("started_at", "duration")
    tie_breaker = "pk"
    shared_page_size = 25
    empty_title = "No step has started"

    def get_queryset(self) -> QuerySet[Node]:
        return (
            Node.objects.restrict(self.request.member, "view").filter(run=self.run).defer("trace", "outputs")
        )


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
