"""The Fleet page: every tenant's workflows by health, and the causes of their failures."""

from collections import Counter
from dataclasses import replace
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse

from apps.core.db.locks import database_now
from apps.core.formats import spell_time
from apps.execution.agents import check_health, explain_absence, is_scheduler_running
from apps.health.assess import Health, classify, explain
from apps.health.causes import Cause, group_failures
from apps.health.web.fleet_rows import Layout, choose_columns, list_rows, search_rows, sort_rows
from apps.health.web.status import LOOKS
from apps.portal.web import watches as watch
from apps.ui.panels import Panel
from apps.ui.views import Page
from apps.workflows.agents import find_agents
from apps.workflows.models import Workflow

PAGE_TENANTS = 25
REFRESH_SECONDS = 15
SHOWN_CAUSES, LISTED_CAUSES = 4, 50
MAX_SEARCH_LENGTH = 200
MAX_AGENTS_NAMED = 3


def list_outages() -> list[str]:
    """Return a sentence for each of the site's own processes that is down."""
    outages = []
    if not is_scheduler_running():
        outages.append(
            "The scheduler is not running, so no schedule fires and no alert is sent. "
            "Start it with `towpath beat`."
        )
    agents = list(find_agents())
    health = check_health(agents, None)
    groups = {agent.name: health[agent.name] for agent in agents if not agent.is_remote}
    if not any(one.workers for one in health.values()):
        outages.append("No worker is running, so every run waits. Start one with `towpath worker`.")
    elif unserved := [name for name, one in groups.items() if one.queued and not one.workers]:
        outages.append(f"Runs are waiting for agents that have no worker: {', '.join(unserved)}.")
    # One that has never called is still being set up, unless runs wait for it.
    started = [agent for agent in agents if agent.is_remote and (agent.seen_at or health[agent.name].queued)]
    reasons = (explain_absence(agent, health[agent.name], spell_time) for agent in started)
    if absent := list(filter(None, reasons)):
        more = f" Other agents like this: {len(absent) - MAX_AGENTS_NAMED:,}."
        outages.append(" ".join(absent[:MAX_AGENTS_NAMED]) + more * (len(absent) > MAX_AGENTS_NAMED))
    return outages


def _outline(cause: Cause) -> dict[str, Any]:
    restarts = len(cause.failures) if cause.is_restartable else 0
    return {"id": cause.id, "text": str(cause), "summary": cause.summary, "restarts": restarts}


class Fleet(Panel):
    id = "fleet"
    title = "Fleet"
    template_name = "health/fleet.html"
    watches = (*watch.HEALTH, watch.processes)

    def get_context(self) -> dict[str, Any]:
        now = database_now()
        assessments = classify(Workflow.objects.order_by(), now)
        causes = group_failures(assessments)
        everyone = list_rows(assessments)

        search, slug = self.get_parameter("q")[:MAX_SEARCH_LENGTH], self.get_parameter("tenant")
        chosen = self.get_parameter("health") if self.get_parameter("health") in Health.values else ""
        rows = search_rows([row for row in everyone if slug in ("", row.slug)], search)
        totals = Counter(cell.health for row in rows for cell in row.cells)
        if chosen:
            rows = [row for row in (row.keep_health(chosen) for row in rows) if row.cells]
        # A context lives until the next garbage collection, so it gets only the rows and causes shown.
        page = Paginator(range(len(rows)), PAGE_TENANTS).get_page(self.get_parameter("page"))
        listed = [_outline(cause) for cause in causes[:LISTED_CAUSES]]
        ranked = sort_rows(rows)
        shown = [ranked[index] for index in page]
        columns = choose_columns(rows, shown)
        layout = Layout(columns, is_narrowed=len(rows) <= Layout.FEW_TENANTS, chosen=chosen)
        explained = iter(explain([cell for row in shown for cell in row.cells], now))
        shown = [replace(row, cells=[next(explained) for _ in row.cells]) for row in shown]
        lines = [layout.draw(row, self.url_with(tenant=row.slug, page=None)) for row in shown]
        has_others = not columns or any(line.others for line in lines)
        return {
            "outages": list_outages(),
            "causes": listed[:SHOWN_CAUSES],
            "more_causes": listed[SHOWN_CAUSES:],
            "unlisted_causes": len(causes[LISTED_CAUSES:]),
            "totals": [self._make_total(health, totals[health], chosen) for health in Health],
            "tenant_count": len(everyone),
            "unhealthy_count": sum(row.is_unhealthy for row in everyone),
            "search": search,
            "tenant": next((row.name for row in everyone if row.slug == slug), slug),
            "every_tenant_url": self.url_with(tenant=None, page=None),
            "is_filtered": bool(search or slug or chosen),
            "columns": columns,
            "has_others": has_others,
            "span": len(columns) + has_others,
            "lines": lines,
            "page": page,
            "previous_url": page.has_previous() and self.url_with(page=page.number - 1),
            "next_url": page.has_next() and self.url_with(page=page.number + 1),
            "refresh_seconds": REFRESH_SECONDS,
        }

    def _make_total(self, health: Health, count: int, chosen: str) -> dict[str, Any]:
        url = self.url_with(health=None if health == chosen else health.value, page=None)
        return {
            "health": health,
            "look": LOOKS[health],
            "count": count,
            "url": url,
            "is_on": health == chosen,
        }


class FleetPage(Page):
    template_name = "health/fleet_page.html"
    title = Fleet.title

    def get_panels(self) -> list[Panel]:
        return [Fleet(self.request)]

    def get(self, request: HttpRequest, **kwargs: Any) -> HttpResponse:
        # Links to a filtered All Job Histories have this address too. Fleet's own parameters have a prefix.
        is_ours = [key.startswith(f"{Fleet.id}-") for key in request.GET]
        if is_ours and not any(is_ours):
            return HttpResponseRedirect(f"{reverse('admin:runs')}?{request.GET.urlencode()}")
        return super().get(request, **kwargs)
