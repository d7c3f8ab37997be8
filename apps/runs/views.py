from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.shortcuts import get_object_or_404
from django.urls import reverse

from apps.nodes.parts import RunLog, RunNodes
from apps.runs.models import Run
from apps.runs.parts import ProcessedJobs, RunSummary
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
        return [panel(self.request, self.run) for panel in (RunSummary, RunNodes, RunLog)]

    def get_context(self) -> dict[str, Any]:
        return {"title": str(self.run), "trail": [(ProcessedJobs.title, reverse("tenant:runs"))]}
