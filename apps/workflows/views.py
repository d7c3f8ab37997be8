from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from apps.execution.starting import start_run
from apps.tenants.errors import Refused
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page, go_back
from apps.workflows.models import Workflow
from apps.workflows.parts import DataTransforms, WorkflowRuns


def get_workflow(request: TenantRequest, name: str) -> Workflow:
    return get_object_or_404(
        Workflow.objects.restrict(request.member, "view").select_related("version"), name=name
    )


class WorkflowPage(Page):
    request: TenantRequest
    template_name = "workflows/workflow.html"

    @cached_property
    def workflow(self) -> Workflow:
        return get_workflow(self.request, self.kwargs["name"])

    def get_panels(self) -> Sequence[Panel]:
        return [WorkflowRuns(self.request, self.workflow)]

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, self.workflow
        return {
            "title": workflow.name,
            "trail": [(DataTransforms.title, reverse("tenant:workflows"))],
            "workflow": workflow,
            "may_run": member.may("run", workflow.type_id),
            "may_view_objects": member.may("view_objects", workflow.type_id),
        }


@require_POST
def run_now(request: TenantRequest, name: str) -> HttpResponse:
    try:
        run = start_run(member=request.member, workflow=get_workflow(request, name))
    except Refused as refusal:
        messages.error(request, str(refusal))
        return go_back(request, otherwise="tenant:workflows")
    return redirect("tenant:run", run.pk)
