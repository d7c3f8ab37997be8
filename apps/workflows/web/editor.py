"""The editor, and a workflow's versions."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.utils.functional import cached_property
from django.views import View
from django.views.decorators.http import require_GET, require_POST

from apps.connections.models import Connection
from apps.core.errors import Invalid, Refused
from apps.engine.definition.document import Problem
from apps.engine.definition.schema import make_schema
from apps.execution.actions.test_run import start_test_run
from apps.execution.triggers.after.links import Links
from apps.nodes.web.diagram import lay_out
from apps.permissions.actions import Action
from apps.runs.models import Run
from apps.ui.requests import TenantRequest
from apps.ui.resends import only_once
from apps.ui.views import Page, render_page
from apps.workflows.diff import list_changes
from apps.workflows.keep_or_reset import Unanswered
from apps.workflows.models import RUNS_ELSEWHERE, Workflow
from apps.workflows.services import Conflict, apply_workflow
from apps.workflows.validation import InvalidDefinition, check_definition
from apps.workflows.web.forms import PREFIX, EditorForm, ParametersForm
from apps.workflows.web.views import get_workflow, make_trail

VERSIONS_PER_PAGE = 10
# What a new workflow starts from, by the kind of its step. The two connections are filled in.
STARTERS = {
    "copy": """name: orders
# expect: {{max_age: 26h, fresh_by: "07:00"}}  # Alerts you when its data is stale.
steps:
  - id: load
    copy:
      from: {{connection: {0}, table: orders}}
      to: {{connection: {1}, table: orders_copy, mode: replace}}
""",
    "replicate": """name: mirror
schedule: {{every: 15m}}
steps:
  - id: mirror
    # Copies each table, and keeps the copy equal to it.
    replicate:
      from: {{connection: {0}, tables: ["*"], except: ["*_tmp"]}}
      to: {{connection: {1}, prefix: copy_}}
      changes: compare  # or cursor, or log for PostgreSQL and MySQL
      deletes: remove  # or mark, or keep
""",
}


class Editor(View):
    """The YAML editor. A member who may only read the definition gets the same page, read-only."""

    request: TenantRequest

    @cached_property
    def workflow(self) -> Workflow | None:
        member = self.request.member
        if "name" not in self.kwargs:
            member.require_any(Action.EDIT)
            return None
        workflow = self._find_workflow(self.kwargs["name"])
        member.require(Action.VIEW_OBJECTS, workflow)
        return workflow

    def _find_workflow(self, name: str) -> Workflow:
        """Find the workflow even if it was renamed while the editor was open, and its name reused."""
        visible = Workflow.objects.restrict(self.request.member, "view").select_related("version")
        if (opened := self.request.POST.get("workflow", "")[:18]).isdecimal():
            return get_object_or_404(visible, pk=int(opened))
        if found := visible.filter(name=name).first():
            return found
        if found := next((one for one in visible.exclude(former_names=[]) if name in one.former_names), None):
            return found
        raise Http404

    def get(self, request: TenantRequest, **kwargs: Any) -> HttpResponse:
        if self.workflow and self.workflow.is_external:
            messages.info(request, RUNS_ELSEWHERE)
            return redirect("tenant:workflow", self.workflow.name)
        if self.workflow is None or (newest := self.workflow.version) is None:
            usable = Connection.objects.restrict(request.member, Action.EDIT).values_list("name", flat=True)
            names = list(usable) or ["source", "target"]
            starter = STARTERS.get(request.GET.get("example", ""), STARTERS["copy"])
            return self._render(starter.format(names[0], names[-1]), 0)
        number = request.GET.get("version", "")[:9]
        if (
            number.isdecimal()
            and (old := get_object_or_404(self.workflow.versions, number=int(number))) != newest
        ):
            return self._render(old.source, self.workflow.newest_number, restoring=old)
        return self._render(newest.source, self.workflow.newest_number)

    def post(self, request: TenantRequest, **kwargs: Any) -> HttpResponse:
        try:
            return self._process_form()
        except (PermissionDenied, Http404) as error:
            # A colleague may have moved the workflow out of reach, and the text is nowhere else.
            is_denied = isinstance(error, PermissionDenied)
            reason = str(error) if is_denied else "This workflow is not there, or you may not see it."
            context = {"title": "Not saved", "refusal": reason, "source": request.POST.get("source", "")}
            response = render_page(request, "workflows/not_saved.html", context)
            response.status_code = 403 if is_denied else 404
            return response

    def _process_form(self) -> HttpResponse:
        request = self.request
        workflow, form = self.workflow, EditorForm(request.POST)
        if workflow:
            request.member.require(Action.EDIT, workflow)
        elif "open" in request.POST:  # Another page has written the text.
            return self._render(request.POST.get("source", "").replace("\r\n", "\n"), 0)
        is_valid, values = form.is_valid(), form.cleaned_data
        source, base = values.get("source", request.POST.get("source", "")), values.get("base_version", 0)
        context: dict[str, Any]
        try:
            if not is_valid:
                raise Invalid(" ".join(str(error) for errors in form.errors.values() for error in errors))
            if workflow and "test" in request.POST:
                return self._test(workflow, source, base, values["watermarks"])
            return self._save(source, base, values["watermarks"])
        except InvalidDefinition:
            context = {"refusal": "Nothing was saved or run. Fix the problems listed under the text."}
        except Conflict as conflict:
            if workflow:
                context = {"conflict": conflict, "difference": _highlight_diff(conflict.difference)}
            else:
                context = {
                    "refusal": f"There is a workflow {conflict.newest.workflow} already. Choose another name."
                }
        except Unanswered as question:
            context = {"question": question}
        except Refused as refusal:
            context = {"refusal": str(refusal)}
        return self._render(source, base, **context)

    def _save(self, source: str, base: int, watermarks: str) -> HttpResponse:
        member = self.request.member
        saved = apply_workflow(
            member=member,
            source=source,
            workflow=self.workflow,
            base_version=base,
            watermarks=watermarks,
            confirmation=self.request.POST.get("confirmation", ""),
        ).workflow
        messages.success(self.request, f"{saved} is saved as {saved.version}.")
        for warning in Links(member).list_warnings(saved):
            messages.warning(self.request, warning)
        return redirect("tenant:edit_workflow", saved.name)

    def _test(self, workflow: Workflow, source: str, base: int, watermarks: str) -> HttpResponse:
        """Start a test run and stay in the editor, which holds the only copy of the text."""
        member, posted = self.request.member, self.request.POST
        declared = check_definition(member=member, source=source).parameters
        is_given = all(PREFIX + name in posted for name in declared)
        form = ParametersForm(posted if is_given else None, declared)
        context: dict[str, Any] = {"parameters": form}
        if form.is_valid() or not any(one.is_required for one in declared.values()):
            values = form.parameters if form.is_valid() else {}
            try:
                with only_once(
                    self.request, "This test has been started already. Press Test run for another."
                ):
                    context["test"] = start_test_run(
                        member=member,
                        workflow=workflow,
                        source=source,
                        watermarks=watermarks,
                        parameters=values,
                    )
            except Unanswered as question:
                context["question"] = question
            except Refused as refusal:
                context["refusal"] = str(refusal)
        return self._render(source, base, **context)

    def _render(self, source: str, base_version: int, **more: Any) -> HttpResponse:
        member, workflow = self.request.member, self.workflow
        saved = workflow.version if workflow else None
        may_edit = not workflow or (member.may(Action.EDIT, workflow.type_id) and not workflow.archived_at)
        context: dict[str, Any] = {
            "title": ("Edit" if may_edit else "Definition") if workflow else "New workflow",
            "trail": make_trail(workflow),
            "workflow": workflow,
            "source": source,
            "base_version": base_version,
            "may_edit": may_edit,
            "may_test": workflow and member.may(Action.RUN, workflow.type_id),
            "is_unsaved": source != saved.source if saved else self.request.method == "POST",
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
def watch_test(request: TenantRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run.objects.restrict(request.member), pk=pk)
    return render(request, "workflows/test.html", {"run": run})


@require_GET
def show_schema(request: HttpRequest) -> JsonResponse:
    """Serve the JSON Schema without sign-in: it is the same on every site, and text editors fetch it."""
    return JsonResponse(make_schema())


class Versions(Page):
    request: TenantRequest
    template_name = "workflows/versions.html"

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, get_workflow(self.request, self.kwargs["name"])
        member.require(Action.VIEW_OBJECTS, workflow)
        page = Paginator(workflow.saved_versions, VERSIONS_PER_PAGE).get_page(self.request.GET.get("page"))
        return {
            "title": "Versions",
            "trail": make_trail(workflow),
            "workflow": workflow,
            "page": page,
            "versions": [(one, _highlight_diff(difference)) for one, difference in list_changes(list(page))],
            "may_edit": member.may(Action.EDIT, workflow.type_id) and not workflow.archived_at,
        }


def _highlight_diff(difference: str) -> list[tuple[str, str]]:
    tones = {"+": "tp-good", "-": "tp-bad", "@": "tp-muted"}
    return [(tones.get(line[:1], ""), line) for line in difference.splitlines()[2:]]
