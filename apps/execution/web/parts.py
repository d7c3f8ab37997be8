from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest

from apps.core.formats import spell_time
from apps.execution.agents import (
    check_health,
    explain_absence,
    is_scheduler_running,
    list_processes,
    write_start_command,
)
from apps.execution.models import ProcessHeartbeat
from apps.execution.web.tables import AgentTable, ProcessTable, SiteAgentTable, health_badge
from apps.portal.web import watches as watch
from apps.runs.models import RunQuerySet
from apps.runs.status import Status
from apps.runs.web.parts import AllJobHistories, TenantRuns
from apps.ui import webparts
from apps.ui.grid import Grid
from apps.ui.requests import TenantRequest
from apps.workflows.agents import find_agents
from apps.workflows.models import Agent


class AgentGrid(Grid):
    is_dense = True
    id = "agents"
    title = "Agents"
    template_name = "execution/agent_grid.html"
    default_sort = "name"
    shared_page_size = 25
    watches = (watch.audit, *watch.AGENTS)

    def __init__(self, request: HttpRequest, *, whole_page: bool = False, only: str = "") -> None:
        super().__init__(request, whole_page=whole_page)
        self.agents = find_agents().filter(name=only) if only else find_agents()
        if only:
            self.title = "Agent"

    def add_details(self, records: Sequence[Any]) -> None:
        health = check_health(records, getattr(self.request, "member", None))
        for agent in records:
            agent.health = health[agent.name]
            agent.problem = explain_absence(agent, agent.health, spell_time) if agent.seen_at else ""
            agent.command = write_start_command(agent, self.request.build_absolute_uri("/"))

    def is_busy(self, record: Any) -> bool:
        return bool(record.health.running)


class Agents(AgentGrid):
    request: TenantRequest
    table_class = AgentTable

    def get_queryset(self) -> QuerySet[Agent]:
        return self.agents.open_to(self.request.tenant.pk)


class SiteAgents(AgentGrid):
    table_class = SiteAgentTable

    def get_queryset(self) -> QuerySet[Agent]:
        return self.agents.prefetch_related("tenants")


class Processes(Grid):
    """It names hosts, so it is for the site console alone."""

    id = "processes"
    title = "Workers and schedulers"
    template_name = "execution/processes.html"
    table_class = ProcessTable
    is_dense = True
    default_sort = "kind"
    shared_page_size = 25
    empty_title = "No worker or scheduler is running"
    empty_hint = "Start them with towpath worker and towpath beat, or both with towpath up."
    watches = (watch.processes, watch.silences)

    def get_queryset(self) -> QuerySet[ProcessHeartbeat]:
        return list_processes()

    def get_context(self) -> dict[str, Any]:
        running = is_scheduler_running()
        look = ("online", "The scheduler is running") if running else ("lost", "The scheduler is not running")
        return {**super().get_context(), "is_scheduler_running": running, "scheduler": health_badge(*look)}


class AgentRuns(TenantRuns):
    is_exportable = False
    empty_title = "Nothing has run on this agent"
    empty_hint = "A workflow is pinned to it by the key agent in its definition."

    def __init__(self, request: HttpRequest, agent: str) -> None:
        super().__init__(request)
        self.agent = agent

    def get_runs(self) -> RunQuerySet:
        return super().get_runs().filter(agent=self.agent).exclude(status=Status.SKIPPED)


class SiteAgentRuns(AgentRuns, AllJobHistories):
    def get_runs(self) -> RunQuerySet:
        return AllJobHistories.get_runs(self).filter(agent=self.agent).exclude(status=Status.SKIPPED)


webparts.register(webparts.WebPart(Agents.title, Agents))
