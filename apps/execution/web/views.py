from collections.abc import Sequence
from typing import Any

from django.http import Http404
from django.urls import reverse

from apps.execution.web.parts import AgentRuns, Agents, Processes, SiteAgents
from apps.ui.panels import Panel
from apps.ui.views import Page


class SiteAgentsPage(Page):
    title = "Agents"
    template_name = "execution/agents.html"

    def get_panels(self) -> Sequence[Panel]:
        return [SiteAgents(self.request), Processes(self.request)]


class AgentPage(Page):
    agents_class: type[Agents | SiteAgents] = Agents
    runs_class: type[AgentRuns] = AgentRuns

    def get_panels(self) -> Sequence[Panel]:
        agents = self.agents_class(self.request, only=self.kwargs["name"])
        if not agents.get_queryset().exists():
            raise Http404
        return [agents, self.runs_class(self.request, self.kwargs["name"])]

    def get_context(self) -> dict[str, Any]:
        return {
            "title": self.kwargs["name"],
            "trail": [("Agents", reverse(f"{self.request.current_app}:agents"))],
        }
