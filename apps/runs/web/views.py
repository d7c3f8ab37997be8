from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.functional import cached_property
from django.views.decorators.http import require_GET, require_POST

from apps.core.errors import Refused
from apps.execution.actions.registry import RunAction
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import RESTART
from apps.execution.actions.undo import UNDO, preview_undo
from apps.nodes.models import Node
from apps.nodes.nested_workflows import reveal_errors
from apps.runs.models import Run
from apps.runs.notes import set_note
from apps.runs.web.error_dialog import describe_error
from apps.runs.web.menus import list_menu
from apps.runs.web.parts import Runs
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.sites import View
from apps.ui.views import read_next_url


def get_run(request: TenantRequest, pk: int) -> Run:
    runs = Run.objects.restrict(request.member, "view").select_related("workflow", "version")
    return get_object_or_404(runs, pk=pk)


class ActionDialog(Dialog):
    """Confirms a run action, and then calls its service."""

    request: TenantRequest
    template_name = "runs/confirm.html"
    action: RunAction

    @cached_property
    def run(self) -> Run:
        return get_run(self.request, self.kwargs["pk"])

    def fingerprint(self) -> str:
        return self.action.fingerprint(self.run)

    def get_context(self) -> dict[str, Any]:
        trail = [
            (Runs.title, reverse("tenant:runs")),
            (str(self.run), reverse("tenant:run", args=[self.run.pk])),
        ]
        return {"run": self.run, "trail": trail, **self.preview()}

    def preview(self) -> dict[str, Any]:
        """Return the `refusal`, and whatever else the template shows of what would happen."""
        return {"refusal": self.action.explain_refusal(self.request.member, self.run)}

    def act(self, form: Any, **options: Any) -> HttpResponse:
        member = self.request.member
        result = self.action.service(member=member, run=self.run, confirmation=self.confirmation, **options)
        if result is None:
            messages.success(self.request, f"{self.run} was {self.action.done.lower()}.")
            return redirect(self.next_url or "tenant:runs")
        page = reverse("tenant:run", args=[result.pk])
        return redirect((self.next_url or page) if result == self.run else page)


class RestartDialog(ActionDialog):
    template_name = "runs/restart.html"

    @cached_property
    def node(self) -> Node | None:
        if "node_id" not in self.kwargs:
            return None
        return get_object_or_404(self.run.nodes.restrict(self.request.member), pk=self.kwargs["node_id"])

    def make_form(self, data: Any) -> forms.Form:
        """Ask which version to use, but only if the workflow has changed since the run started."""
        form, run = forms.Form(data), self.run
        has_changed = run.version_id != run.workflow.version_id and not run.system_steps
        if has_changed and self.request.member.may("run", run.workflow.type_id):
            choices = [("", f"Its own, {run.version}"), ("newest", f"The newest, {run.workflow.version}")]
            form.fields["definition"] = forms.ChoiceField(choices=choices, required=False)
        return form

    def preview(self) -> dict[str, Any]:
        refusal = RESTART.explain_refusal(self.request.member, self.run, node=self.node)
        preview = None if refusal else preview_restart(self.run, self.node, member=self.request.member)
        return {"refusal": refusal, "node": self.node, "preview": preview}

    def act(self, form: Any, **options: Any) -> HttpResponse:
        return super().act(form, node=self.node, newest=bool(form.cleaned_data.get("definition")))


class UndoDialog(ActionDialog):
    template_name = "runs/undo.html"

    def preview(self) -> dict[str, Any]:
        preview = preview_undo(member=self.request.member, run=self.run)
        return {"refusal": preview.refusal, "preview": preview}


def make_dialog(action: RunAction) -> View:
    base = {RESTART.name: RestartDialog, UNDO.name: UndoDialog}.get(action.name, ActionDialog)
    return bind_dialog(base, action).as_view()


def bind_dialog(base: type[Dialog], action: RunAction, **more: Any) -> type[Dialog]:
    """Return a subclass of the dialog that has the action and its labels."""
    labels = {"title": action.label, "verb": action.label, "is_destructive": action.is_destructive}
    return type(base.__name__, (base,), {"action": action, **labels, **more})


@require_POST
def reload(request: TenantRequest, pk: int, node_id: int) -> HttpResponse:
    node = get_object_or_404(Node.objects.restrict(request.member, "view"), run=pk, pk=node_id)
    try:
        pk = reload_rejects(member=request.member, node=node).pk
    except Refused as refusal:
        messages.error(request, str(refusal))
    return redirect("tenant:run", pk)


@require_GET
def show_menu(request: TenantRequest, pk: int) -> HttpResponse:
    actions = list_menu(request.member, get_run(request, pk), next_url=read_next_url(request))
    return render(request, "ui/grid/row_menu.html", {"actions": actions})


@require_GET
def show_trace(request: TenantRequest, pk: int) -> HttpResponse:
    run = get_run(request, pk)
    reveal_errors(request.member, [run])
    context = describe_error(request, run, run, may_see_trace=request.member.may("view_objects", run.type_id))
    return render(request, "runs/trace.html", context)


@require_POST
def save_note(request: TenantRequest, pk: int) -> HttpResponse:
    try:
        set_note(request.member, get_run(request, pk), request.POST.get("text", ""))
    except Refused as refusal:
        return HttpResponse(str(refusal), status=409, content_type="text/plain; charset=utf-8")
    return HttpResponse(status=204)
