"""What a workflow's dialogs share, and those that run, archive and switch it."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.http import HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.functional import cached_property
from django.views.decorators.http import require_GET, require_POST

from apps.cdc.services import describe_release
from apps.core.errors import Refused
from apps.execution.actions.start import start_run
from apps.permissions.actions import Action
from apps.runs.models import Run
from apps.runs.web.menus import Link
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.views import go_back
from apps.workflows.archive import archive_workflow, restore_workflow
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow
from apps.workflows.schedules import switch_schedule
from apps.workflows.web.forms import OptionsForm, ParametersForm
from apps.workflows.web.parts import DataTransforms
from apps.workflows.web.tables import list_buttons


def get_workflow(request: TenantRequest, name: str) -> Workflow:
    return get_object_or_404(
        Workflow.objects.restrict(request.member, "view").select_related("version"), name=name
    )


def make_trail(workflow: Workflow | None) -> list[tuple[str, str]]:
    own = [(workflow.name, reverse("tenant:workflow", args=[workflow.name]))] if workflow else []
    return [(DataTransforms.title, reverse("tenant:workflows")), *own]


class WorkflowDialog(Dialog):
    request: TenantRequest
    action: str

    @cached_property
    def workflow(self) -> Workflow:
        workflow = get_workflow(self.request, self.kwargs["name"])
        self.request.member.require(self.action, workflow)
        return workflow

    def fingerprint(self) -> str:
        return fingerprint_workflow(self.workflow)

    def get_context(self) -> dict[str, Any]:
        return {"workflow": self.workflow, "trail": make_trail(self.workflow)}

    def queue_run(self, service: Callable[..., Run], **options: Any) -> HttpResponse:
        """Call a service that queues a run of the workflow, and redirect to that run."""
        run = service(member=self.request.member, workflow=self.workflow, **options)
        return redirect("tenant:run", run.pk)


class RunNow(WorkflowDialog):
    """Asks for a run's parameters. For a workflow without any, the button posts here directly."""

    title = verb = "Run Now"
    action = Action.RUN

    def make_form(self, data: Any) -> ParametersForm:
        return ParametersForm(data, self.workflow.definition.parameters)

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        return self.queue_run(start_run, parameters=form.parameters)


class RunWithOptions(WorkflowDialog):
    template_name = "workflows/options.html"
    title = "Run with options"
    verb = "Run"
    action = Action.RUN

    def make_form(self, data: Any) -> OptionsForm:
        return OptionsForm(data, self.workflow.definition)

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        return self.queue_run(start_run, parameters=form.parameters, **form.options)


class Archive(WorkflowDialog):
    template_name = "workflows/archive.html"
    title = verb = "Archive"
    action = Action.EDIT
    service: Callable[..., None] = staticmethod(archive_workflow)

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "slots": describe_release(self.workflow)}

    def check_applies(self) -> None:
        if self.workflow.archived_at:
            raise Refused(f"{self.workflow} is archived already.")

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        self.service(member=self.request.member, workflow=self.workflow)
        return redirect("tenant:workflow", self.workflow.name)


class Restore(Archive):
    title = verb = "Restore"
    service = staticmethod(restore_workflow)

    def check_applies(self) -> None:
        if not self.workflow.archived_at:
            raise Refused(f"{self.workflow} is not archived.")


@require_GET
def show_menu(request: TenantRequest, name: str) -> HttpResponse:
    """Render the menu of a workflow's row in Data Transforms."""
    buttons = list_buttons(request.member, get_workflow(request, name))["lesser_buttons"]
    links = [Link("View", "visibility", reverse("tenant:workflow", args=[name]))]
    links += [Link(*button) for button in buttons]
    return render(request, "ui/grid/row_menu.html", {"actions": [link for link in links if link.url]})


@require_POST
def switch(request: TenantRequest, name: str) -> HttpResponse:
    workflow = get_workflow(request, name)
    # The form says which state is wanted, so that a second press on a stale page does not undo the first.
    if (wanted := request.POST.get("enabled")) not in ("true", "false"):
        return HttpResponseBadRequest("Say whether `enabled` is true or false.")
    try:
        switch_schedule(member=request.member, workflow=workflow, enabled=wanted == "true")
    except Refused as refusal:
        messages.error(request, str(refusal))
    else:
        messages.success(request, f"The schedule of {workflow} is {'on' if wanted == 'true' else 'off'}.")
    return go_back(request, otherwise="tenant:schedules")
