from functools import cached_property
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_POST

from apps.core.errors import Refused
from apps.execution.actions.confirmations import fingerprint_restart, fingerprint_run, fingerprint_undo
from apps.execution.actions.delete import delete_run, explain_no_delete
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.preview import foresee_restart
from apps.execution.actions.restart.service import explain_no_restart, restart_run
from apps.execution.actions.stop import explain_no_stop, stop_run
from apps.execution.actions.undo import preview_undo, undo_run
from apps.nodes.models import Node
from apps.nodes.nested_workflows import reveal_errors
from apps.runs.models import Run
from apps.runs.notes import set_note
from apps.runs.web.forms import RestartForm
from apps.runs.web.menus import list_menu
from apps.runs.web.parts import Runs
from apps.ui.dialogs import Dialog
from apps.ui.requests import TenantRequest
from apps.ui.views import read_next_url


def get_run(request: TenantRequest, pk: int) -> Run:
    runs = Run.objects.restrict(request.member, "view").select_related("workflow", "version")
    return get_object_or_404(runs, pk=pk)


class RunDialog(Dialog):
    request: TenantRequest

    @cached_property
    def run(self) -> Run:
        return get_run(self.request, self.kwargs["pk"])

    def get_context(self) -> dict[str, Any]:
        trail = [
            (Runs.title, reverse("tenant:runs")),
            (str(self.run), reverse("tenant:run", args=[self.run.pk])),
        ]
        return {"run": self.run, "trail": trail}

    def leave(self) -> HttpResponse:
        return redirect(self.next_url or reverse("tenant:run", args=[self.run.pk]))


class Stop(RunDialog):
    template_name = "runs/stop.html"
    title = verb = "Stop"
    is_destructive = True

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "refusal": explain_no_stop(self.request.member, self.run)}

    def act(self, form: Any) -> HttpResponse:
        stop_run(member=self.request.member, run=self.run)
        return self.leave()


class Restart(RunDialog):
    template_name = "runs/restart.html"
    title = verb = "Restart"

    @cached_property
    def node(self) -> Node | None:
        if "node_id" not in self.kwargs:
            return None
        return get_object_or_404(self.run.nodes.restrict(self.request.member), pk=self.kwargs["node_id"])

    def fingerprint(self) -> str:
        return fingerprint_restart(self.run)

    def make_form(self, data: Any) -> RestartForm:
        return RestartForm(data, self.run, self.request.member)

    def get_context(self) -> dict[str, Any]:
        refusal = explain_no_restart(self.request.member, self.run, self.node)
        redo = None if refusal else foresee_restart(self.run, self.node, member=self.request.member)
        return {**super().get_context(), "refusal": refusal, "node": self.node, "redo": redo}

    def act(self, form: Any) -> HttpResponse:
        newest = bool(form.cleaned_data.get("definition"))
        restart_run(
            member=self.request.member,
            run=self.run,
            node=self.node,
            newest=newest,
            confirmation=self.confirmation,
        )
        return self.leave()


class Undo(RunDialog):
    template_name = "runs/undo.html"
    title = verb = "Undo"
    is_destructive = True

    def fingerprint(self) -> str:
        return fingerprint_undo(self.run)

    def get_context(self) -> dict[str, Any]:
        preview = preview_undo(member=self.request.member, run=self.run)
        return {**super().get_context(), "refusal": preview.refusal, "preview": preview}

    def act(self, form: Any) -> HttpResponse:
        undo = undo_run(member=self.request.member, run=self.run, confirmation=self.confirmation)
        return redirect("tenant:run", undo.pk)


class Delete(RunDialog):
    template_name = "runs/delete.html"
    title = verb = "Delete"
    is_destructive = True

    def fingerprint(self) -> str:
        return fingerprint_run(self.run)

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "refusal": explain_no_delete(self.request.member, self.run)}

    def act(self, form: Any) -> HttpResponse:
        name = str(self.run)
        delete_run(member=self.request.member, run=self.run, confirmation=self.confirmation)
        messages.success(self.request, f"{name} was deleted.")
        return redirect(self.next_url or "tenant:runs")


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
    return render(request, "runs/menu.html", {"actions": actions})


@require_GET
def show_trace(request: TenantRequest, pk: int) -> HttpResponse:
    run = get_run(request, pk)
    reveal_errors(request.member, [run])
    trace = run.trace if request.member.may("view_objects", run.type_id) else ""  # It can quote SQL.
    return render(request, "runs/trace.html", {"run": run, "trace": trace})


@require_POST
def save_note(request: TenantRequest, pk: int) -> HttpResponse:
    try:
        set_note(request.member, get_run(request, pk), request.POST.get("text", ""))
    except Refused as refusal:
        return HttpResponse(str(refusal), status=409, content_type="text/plain; charset=utf-8")
    return HttpResponse(status=204)
