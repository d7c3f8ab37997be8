from collections.abc import Sequence
from typing import Any, cast

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.views.decorators.http import require_POST

from apps.execution.parts import AgentRuns, Agents, Processes, SiteAgentRuns, SiteAgents
from apps.tenants.errors import Refused
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page, go_back
from apps.workflows.models import Workflow
from apps.workflows.schedules import switch_schedule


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


class SiteAgentPage(AgentPage):
    agents_class = SiteAgents
    runs_class = SiteAgentRuns


@require_POST
def switch(request: HttpRequest, name: str) -> HttpResponse:
    member = cast(TenantRequest, request).member
    workflow = get_object_or_404(Workflow.objects.restrict(member, "view"), name=name)
    # The form says which state is wanted, so that a second press on a stale page does not undo the first.
    if (wanted := request.POST.get("enabled")) not in ("true", "false"):
        return HttpResponseBadRequest("Say whether `enabled` is true or false.")
    try:
        switch_schedule(member=member, workflow=workflow, enabled=wanted == "true")
    except Refused as refusal:
        messages.error(request, str(refusal))
    else:
        messages.success(request, f"The schedule of {workflow} is {'on' if wanted == 'true' else 'off'}.")
    return go_back(request, otherwise="tenant:schedules")
