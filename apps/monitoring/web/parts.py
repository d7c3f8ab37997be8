import json
from collections.abc import Sequence
from datetime import UTC
from typing import Any
from urllib.parse import urlencode

from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from apps.execution.agents import check_site
from apps.execution.web.tables import health_badge
from apps.monitoring import lineage
from apps.monitoring.figures import CATEGORIES, Bar, Dashboard, Line, MemberDashboard, SiteDashboard
from apps.monitoring.rollups import update_rollups
from apps.monitoring.web.filters import TableFilterSet
from apps.monitoring.web.forms import PERIODS, DashboardForm
from apps.monitoring.web.tables import TableTable
from apps.portal.web import watches as watch
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.sites import tenant_url
from apps.verification.reports import find_proofs
from apps.workflows.models import TableUse

REFRESH_SECONDS = 15
# The columns that sort, by the line's attribute.
NUMBERS = {
    "received": "Received",
    "ingested": "Ingested",
    "skipped": "Skipped",
    "failed": "Failed",
    "rate": "Ingested rate",
}


class Monitoring(Panel):
    """The dashboard's chart, with its table below."""

    request: TenantRequest
    id = "monitoring"
    title = "Monitoring"
    template_name = "monitoring/dashboard.html"
    watches = (*watch.RUNS, watch.outbox)

    def __init__(self, request: HttpRequest, *, whole_page: bool = False, source: str = "") -> None:
        super().__init__(request, whole_page=whole_page)
        self.source = source
        self.is_in_utc = bool(self.get_parameter("utc"))
        zone = UTC if self.is_in_utc else timezone.get_current_timezone()
        self.form = DashboardForm(self.get_state(), zone, self.prefix.removesuffix("-") or None)

    def make_dashboard(self) -> Dashboard:
        category = self.form.cleaned_data["category"]
        return MemberDashboard(self.request.member, self.form.make_period(), self.source, category)

    def get_context(self) -> dict[str, Any]:
        problems, asked = self.form.list_problems(), self.form.cleaned_data
        by = "workflow" if self.source else asked.get("by") or "source"
        context = {"asked": asked, "by": by, "periods": PERIODS, "categories": CATEGORIES}
        if problems:
            return {**context, "problems": problems}
        update_rollups()  # The scheduler does this too, but it may be down, or a tick away.
        dashboard = self.make_dashboard()
        lines = self._sort(self.form.list_lines(dashboard, by))
        page = Paginator(lines, 50 if self.whole_page else 10).get_page(self.get_parameter("page"))
        dashboard.add_details(page)
        is_hidden = self.get_parameter("chart") == "hidden"
        return {
            **context,
            **(
                {}
                if is_hidden
                else _describe_chart(self.form.list_bars(dashboard, lines), dashboard.period.is_hourly)
            ),
            "chart_url": self.url_with(chart=None if is_hidden else "hidden"),
            "names_tenants": dashboard.names_tenants,
            "total": dashboard.summarise(lines),
            "headings": [self._describe_heading(name, title) for name, title in NUMBERS.items()],
            "rows": [(line, *self._link(line)) for line in page],
            "page": page,
            "previous_url": page.has_previous() and self.url_with(page=page.number - 1),
            "next_url": page.has_next() and self.url_with(page=page.number + 1),
            "is_filtered": self.form.is_filtered,
            "clear_url": self.url_with(q=None, failures=None, category=None, page=None),
            "refresh_seconds": REFRESH_SECONDS,
        }

    def _sort(self, lines: list[Line]) -> list[Line]:
        key = self.get_parameter("sort")
        if (name := key.removeprefix("-")) not in NUMBERS:
            return lines
        sign = 1 if key == name else -1
        return sorted(lines, key=lambda one: (getattr(one, name) is None, sign * (getattr(one, name) or 0)))

    def _describe_heading(self, name: str, title: str) -> tuple[str, str, str]:
        """Describe a sortable heading. Clicks cycle through descending, ascending and failures first."""
        turns = {f"-{name}": ("descending", name), name: ("ascending", None)}
        direction, following = turns.get(self.get_parameter("sort"), ("", f"-{name}"))
        return title, direction, self.url_with(sort=following, page=None)

    def _link(self, line: Line) -> tuple[str, str]:
        """Return the URLs of the row's drill-down for the same period, and of its latest failed run."""
        if line.tenant is None:
            return "", ""
        asked, slug = self.form.cleaned_data, line.tenant.slug
        names = ("period", "start", "end") if asked["period"] == "custom" else ("period",)
        query = {name: asked[name] for name in names}
        # The console's days are not the tenant's.
        is_in_utc = str(self.form.zone) == "UTC" != str(line.tenant.zone)
        narrowing = {
            "source": self.source,
            "category": line.workflow_id and asked["category"],
            "utc": int(is_in_utc),
        }
        query |= {name: value for name, value in narrowing.items() if value}
        page = tenant_url(slug, "monitored_workflow" if line.workflow_id else "source", line.name)
        failure = tenant_url(slug, "run", line.last_failure) if line.last_failure else ""
        return f"{page}?{urlencode(query)}", failure and failure + ("?view=errors" if line.failed else "")


class SiteMonitoring(Monitoring):
    def make_dashboard(self) -> Dashboard:
        return SiteDashboard(self.form.make_period(), category=self.form.cleaned_data["category"])


def _describe_chart(bars: list[Bar], is_hourly: bool) -> dict[str, Any]:
    # The zone's name tells apart the two readings of the hour in which clocks go back.
    short, full = ("%H:%M", "%Y-%m-%d %H:%M %Z") if is_hourly else ("%b %d", "%a %Y-%m-%d")
    titles = [bar.start.strftime(full) for bar in bars]
    series = {name: [getattr(bar, name) for bar in bars] for name in NUMBERS}
    series["has_failed"] = [bool(bar.failing) for bar in bars]
    chart = {"labels": [bar.start.strftime(short) for bar in bars], "titles": titles, **series}
    return {"chart": json.dumps(chart), "bars": list(zip(titles, bars, strict=True))}


class Health(Panel):
    """The state of the workers, the scheduler and the queue, for the site console."""

    id = "health"
    title = "Health"
    template_name = "monitoring/health.html"
    watches = watch.AGENTS

    def get_context(self) -> dict[str, Any]:
        site = check_site()
        scheduler = ("online", "Running") if site.is_scheduler_running else ("lost", "Not running")
        online = ("online", f"{site.workers} online") if site.workers else ("lost", "None")
        return {
            "scheduler": health_badge(*scheduler),
            "workers": health_badge(*online),
            "unserved": [
                health_badge("lost", f"{name} has no worker") for name in site.unserved_agents if site.workers
            ],
            "running": site.running,
            "places": site.concurrency,
            "queued": site.queued,
            "queued_since": site.oldest_queued_at,
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }


class Tables(Grid):
    request: TenantRequest
    id = "tables"
    title = "Tables"
    table_class = TableTable
    filterset_class = TableFilterSet
    default_sort = "name"
    empty_title = "No table has been written or read yet"
    empty_hint = "Run a workflow, and its tables appear here."
    no_match_title = "No tables found"
    watches = (*watch.RUNS, watch.steps)

    def get_queryset(self) -> QuerySet[TableUse]:
        return lineage.find_tables(self.request.member)

    def add_details(self, records: Sequence[Any]) -> None:
        found = lineage.trace(self.request.member, records)
        proofs = find_proofs(self.request.member, list(found))
        for table in records:
            table.lineage, table.proof = found[table.identity], proofs.get(table.identity)


webparts.register(webparts.WebPart(Monitoring.title, Monitoring))
webparts.register(webparts.WebPart(Tables.title, Tables))
