from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from apps.execution.reloading import reload_rejects
from apps.nodes.models import Node
from apps.nodes.parts import RunLog, RunNodes, RunRejects
from apps.runs.models import Run
from apps.runs.parts import ProcessedJobs, RunSummary
from apps.tenants.errors import Refused
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page


class RunPage(Page):
    request: TenantRequest
    template_name = "runs/run.html"

    @cached_property
    def run(self) -> Run:
        runs = Run.objects.restrict(self.request.member, "view").select_related("workflow", "version")
        return get_object_or_404(runs, pk=self.kwargs["pk"])

    def get_panels(self) -> Sequence[Panel]:
        return [panel(self.request, self.run) for panel in (RunSummary, RunNodes, RunRejects, RunLog)]

    def get_context(self) -> dict[str, Any]:
        return {"title": str(self.run), "trail": [(ProcessedJobs.title, reverse("tenant:runs"))]}


@require_POST
def reload(request: TenantRequest, pk: int, node_id: int) -> HttpResponse:
    node = get_object_or_404(Node.objects.restrict(request.member, "view"), run=pk, pk=node_id)
    try:
        pk = reload_rejects(member=request.member, node=node).pk
    except Refused as refusal:
        messages.error(request, str(refusal))
    return redirect("tenant:run", pk)
