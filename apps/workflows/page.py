"""The editor, a workflow's versions, and the archive."""

from functools import cached_property
from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.loader import render_to_string
from django.urls import reverse
from django.views import View
from django.views.decorators.http import require_GET, require_POST

from apps.connections.models import Connection
from apps.engine.definition.document import Problem
from apps.engine.definition.schema import make_schema
from apps.execution.starting import start_run
from apps.nodes.diagram import lay_out
from apps.permissions.actions import Action
from apps.runs.models import Scope
from apps.tenants.errors import Refused
from apps.ui.requests import TenantRequest
from apps.ui.views import Page, render_page
from apps.workflows.archiving import archive_workflow, restore_workflow
from apps.workflows.differences import compare_versions
from apps.workflows.forms import EditorForm
from apps.workflows.models import RUNS_ELSEWHERE, Workflow
from apps.workflows.parts import DataTransforms
from apps.workflows.services import Conflict, InvalidDefinition, apply_workflow, check_definition
from apps.workflows.streams import Unanswered
from apps.workflows.views import WorkflowDialog, get_workflow

VERSIONS_PER_PAGE = 10
STARTER = """name: orders
steps:
  - id: load
    copy:
      from: {{connection: {0}, table: orders}}
      to: {{connection: {1}, table: orders_copy, mode: replace}}
"""


class Editor(View):
    """Those who may only read the definition get the same page, with nothing to press."""

    request: TenantRequest

    @cached_property
    def workflow(self) -> Workflow | None:
        member = self.request.member
        if "name" not in self.kwargs:
            member.require_any(Action.EDIT)
            return None
        workflow = get_workflow(self.request, self.kwargs["name"])
        member.require(Action.VIEW_OBJECTS, workflow)
        return workflow

    def get(self, request: TenantRequest, **kwargs: Any) -> HttpResponse:
        if self.workflow and self.workflow.is_external:
            messages.info(request, RUNS_ELSEWHERE)
            return redirect("tenant:workflow", self.workflow.name)
        if self.workflow is None or (newest := self.workflow.version) is None:
            usable = Connection.objects.restrict(request.member, Action.EDIT).values_list("name", flat=True)
            names = list(usable) or ["source", "target"]
            return self._render(STARTER.format(names[0], names[-1]), 0)
        number = request.GET.get("version", "")[:9]
        if (
            number.isdecimal()
            and (old := get_object_or_404(self.workflow.versions, number=int(number))) != newest
        ):
            return self._render(old.source, newest.number, restoring=old, is_unsaved=True)
        return self._render(newest.source, newest.number)

    def post(self, request: TenantRequest, **kwargs: Any) -> HttpResponse:
        workflow, form = self.workflow, EditorForm(request.POST)
        if workflow:
            request.member.require(Action.EDIT, workflow)
        if not form.is_valid():
            refusal = " ".join(str(error) for errors in form.errors.values() for error in errors)
            return self._render(request.POST.get("source", ""), 0, refusal=refusal, is_unsaved=True)
        source, base, answer = (form.cleaned_data[key] for key in ("source", "base_version", "watermarks"))
        trouble: dict[str, Any]
        try:
            applied = apply_workflow(
                member=request.member, source=source, workflow=workflow, base_version=base, watermarks=answer
            )
        except InvalidDefinition:
            trouble = {"refusal": "Nothing was saved. Mend the problems listed under the text."}
        except Conflict as conflict:
            if workflow:
                trouble = {"conflict": conflict, "difference": _colour(conflict.difference)}
            else:
                trouble = {
                    "refusal": f"There is a workflow {conflict.newest.workflow} already. Choose another name."
                }
        except Unanswered as question:
            trouble = {"changes": question.changes}
        except Refused as refusal:
            trouble = {"refusal": str(refusal)}
        else:
            saved = applied.workflow
            if applied.change != "unchanged" or "test" not in request.POST:
                messages.success(request, f"{saved} is saved as {saved.version}.")
            return (
                self._test(saved) if "test" in request.POST else redirect("tenant:edit_workflow", saved.name)
            )
        return self._render(source, base, is_unsaved=True, **trouble)

    def _test(self, workflow: Workflow) -> HttpResponse:
        if any(parameter.is_required for parameter in workflow.definition.parameters.values()):
            messages.info(self.request, "Give the parameters their values, and choose a test.")
            return redirect("tenant:run_options", workflow.name)
        try:
            return redirect(
                "tenant:run", start_run(member=self.request.member, workflow=workflow, scope=Scope.TEST).pk
            )
        except Refused as refusal:
            messages.error(self.request, str(refusal))
            return redirect("tenant:edit_workflow", workflow.name)

    def _render(self, source: str, base_version: int, **more: Any) -> HttpResponse:
        member, workflow = self.request.member, self.workflow
        may_edit = not workflow or (member.may(Action.EDIT, workflow.type_id) and not workflow.archived_at)
        context: dict[str, Any] = {
            "title": ("Edit" if may_edit else "Definition") if workflow else "New workflow",
            "trail": _make_trail(workflow),
            "workflow": workflow,
            "source": source,
            "base_version": base_version,
            "may_edit": may_edit,
            "may_run": member.may(Action.RUN, workflow.type_id) if workflow else member.may(Action.RUN),
            "wants_test": "test" in self.request.POST,
        }
        if workflow and not may_edit:
            try:
                context["frame"] = lay_out(workflow.definition)
            except Refused as refusal:
                context["refusal"] = str(refusal)
        return render_page(self.request, "workflows/editor.html", context | more)


@require_POST
def check_text(request: TenantRequest) -> JsonResponse:
    request.member.require_any(Action.EDIT)
    try:
        definition = check_definition(member=request.member, source=request.POST.get("source", ""))
    except Refused as error:
        problems = error.problems if isinstance(error, InvalidDefinition) else [Problem(1, str(error))]
        return JsonResponse({"problems": [vars(problem) for problem in problems]})
    diagram = render_to_string("nodes/diagram_svg.html", {"frame": lay_out(definition)}, request)
    return JsonResponse({"problems": [], "diagram": diagram})


@require_GET
def show_schema(request: HttpRequest) -> JsonResponse:
    """It needs no sign-in: it is the same on every site, and text editors fetch it."""
    return JsonResponse(make_schema())


class Versions(Page):
    request: TenantRequest
    template_name = "workflows/versions.html"

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, get_workflow(self.request, self.kwargs["name"])
        member.require(Action.VIEW_OBJECTS, workflow)
        page = Paginator(workflow.versions.all(), VERSIONS_PER_PAGE).get_page(self.request.GET.get("page"))
        shown = list(page)
        earlier = [*shown[1:], workflow.versions.filter(number=shown[-1].number - 1).first()] if shown else []
        return {
            "title": "Versions",
            "trail": _make_trail(workflow),
            "workflow": workflow,
            "page": page,
            "versions": [
                (new, _colour(compare_versions(old, new))) for new, old in zip(shown, earlier, strict=True)
            ],
            "may_edit": member.may(Action.EDIT, workflow.type_id) and not workflow.archived_at,
        }


class Archive(WorkflowDialog):
    template_name = "workflows/archive.html"
    title = verb = "Archive"
    action = Action.EDIT

    def act(self, form: Any) -> HttpResponse:
        archive_workflow(member=self.request.member, workflow=self.workflow)
        return redirect("tenant:workflow", self.workflow.name)


class Restore(Archive):
    title = verb = "Restore"

    def act(self, form: Any) -> HttpResponse:
        restore_workflow(member=self.request.member, workflow=self.workflow)
        return redirect("tenant:workflow", self.workflow.name)


def _make_trail(workflow: Workflow | None) -> list[tuple[str, str]]:
    own = [(workflow.name, reverse("tenant:workflow", args=[workflow.name]))] if workflow else []
    return [(DataTransforms.title, reverse("tenant:workflows")), *own]


def _colour(difference: str) -> list[tuple[str, str]]:
    tones = {"+": "tp-good", "-": "tp-bad", "@": "tp-muted"}
    return [(tones.get(line[:1], ""), line) for line in difference.splitlines()[2:]]
