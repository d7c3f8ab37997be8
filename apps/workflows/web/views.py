from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_GET, require_POST

from apps.cdc.services import describe_release
from apps.cdc.web.parts import WorkflowLog
from apps.core.errors import Refused
from apps.core.formats import format_watermark
from apps.execution.actions import alter_table, reset, undo
from apps.execution.actions.cursor_types import CursorType, explain_mixed_types, find_cursor_types
from apps.execution.actions.set_range import explain_no_range, list_cursor_types, start_range, warn_of_repeats
from apps.execution.actions.start import start_run
from apps.execution.orchestration.same_work import uses_date
from apps.health.web.status import WorkflowHealth
from apps.nodes.web.panels import WorkflowDiagram, WorkflowSteps
from apps.permissions.actions import Action
from apps.runs.models import Run
from apps.runs.web.backfills.panels import WorkflowCalendar
from apps.runs.web.menus import Link
from apps.ui.dialogs import Dialog
from apps.ui.panels import Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page, go_back
from apps.workflows.archive import archive_workflow, restore_workflow
from apps.workflows.confirmations import check_confirmation, fingerprint_loads, fingerprint_workflow
from apps.workflows.models import RUNS_ELSEWHERE, Workflow
from apps.workflows.replicas import explain_unknown_tables
from apps.workflows.schedules import switch_schedule
from apps.workflows.target_names import find_target, name_targets
from apps.workflows.validity import get_valid_definition
from apps.workflows.web.forms import AlterForm, OptionsForm, ParametersForm, RangeForm, WatermarkForm
from apps.workflows.web.links import WorkflowLinks
from apps.workflows.web.parts import DataTransforms, WorkflowRuns, WorkflowWatermarks
from apps.workflows.web.tables import list_buttons


def get_workflow(request: TenantRequest, name: str) -> Workflow:
    return get_object_or_404(
        Workflow.objects.restrict(request.member, "view").select_related("version"), name=name
    )


def make_trail(workflow: Workflow | None) -> list[tuple[str, str]]:
    own = [(workflow.name, reverse("tenant:workflow", args=[workflow.name]))] if workflow else []
    return [(DataTransforms.title, reverse("tenant:workflows")), *own]


class WorkflowPage(Page):
    request: TenantRequest
    template_name = "workflows/workflow.html"

    @cached_property
    def workflow(self) -> Workflow:
        return get_workflow(self.request, self.kwargs["name"])

    def get_panels(self) -> Sequence[Panel]:
        panels: list[Panel] = [
            WorkflowSteps(self.request, self.workflow),
            WorkflowRuns(self.request, self.workflow),
        ]
        if uses_date(self.workflow.version):
            panels.insert(1, WorkflowCalendar(self.request, self.workflow))
        definition = get_valid_definition(self.workflow)
        replicates = definition.replicates.values() if definition else ()
        if any(spec.follows_log for spec in replicates) or self.workflow.subscriptions.exists():
            panels.insert(0, WorkflowLog(self.request, self.workflow))
        links = WorkflowLinks(self.request, self.workflow)
        if links.inputs or links.started:
            panels.insert(0, links)
        if not self.workflow.archived_at:
            panels.insert(0, WorkflowHealth(self.request, self.workflow))
        if definition and definition.steps_with_watermarks:
            panels.append(WorkflowWatermarks(self.request, self.workflow))
        if self.workflow.version and self.request.member.may(Action.VIEW_OBJECTS, self.workflow.type_id):
            panels.append(WorkflowDiagram(self.request, self.workflow, links.make_boxes()))
        return panels

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, self.workflow
        buttons = list_buttons(member, workflow)
        for label, icon, page, action in (
            ("Edit", "edit", "tenant:edit_workflow", Action.EDIT),
            ("Change a table", "table_edit", "tenant:alter", AlterTable.action),
            ("Run with options", "tune", "tenant:run_options", RunWithOptions.action),
        ):
            refusal = member.explain_denial(action, workflow.type_id) if workflow.version else RUNS_ELSEWHERE
            buttons["lesser_buttons"].append((label, icon, reverse(page, args=[workflow.name]), refusal))
        return {
            "title": workflow.name,
            "trail": make_trail(None),
            "may_view_objects": member.may("view_objects", workflow.type_id),
            "may_edit": member.may(Action.EDIT, workflow.type_id),
            **buttons,
        }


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


class AlterTable(WorkflowDialog):
    template_name = "workflows/alter.html"
    title = "Change a table"
    verb = "Change the table"
    action = Action.EDIT
    is_busy = False

    def make_form(self, data: Any) -> AlterForm:
        return AlterForm(data, alter_table.list_tables(self.workflow))

    def get_context(self) -> dict[str, Any]:
        refusal = ""
        if not alter_table.list_tables(self.workflow):
            refusal = explain_unknown_tables(self.workflow) or "This workflow names no table that it writes."
        return {**super().get_context(), "refusal": refusal}

    def act(self, form: Any) -> HttpResponse:
        try:
            return self.queue_run(
                alter_table.alter_table,
                change=form.make_change(),
                when_free="when_free" in self.request.POST,
                confirmation=self.confirmation,
            )
        except alter_table.TableBusy:
            self.is_busy = True
            raise


class CursorDialog(WorkflowDialog):
    """A dialog that takes cursor values, and reads times in the time zone that the page names."""

    action = Action.RESET

    @property
    def time_zone(self) -> str:
        return self.request.tenant.time_zone if self.request.tenant.time_zone != "UTC" else ""

    def describe_times(self, cursors: Sequence[CursorType]) -> str:
        zoned = {cursor.is_zoned for cursor in cursors if cursor.scale == "time"}
        if cursors and not zoned:
            return ""
        if zoned == {False}:
            return "The cursor has no time zone, so dates and times are compared as you type them."
        others = "" if zoned == {True} else " A cursor that has no time zone is compared with them as typed."
        return f"Dates and times are in {self.request.tenant.time_zone}, unless you give an offset.{others}"


class SetRange(CursorDialog):
    template_name = "workflows/range.html"
    title = "Set Range"
    verb = "Run this range"

    def make_form(self, data: Any) -> RangeForm:
        return RangeForm(data, self.workflow.definition.parameters)

    def get_context(self) -> dict[str, Any]:
        cursors = list_cursor_types(self.request.member, self.workflow)
        return {
            **super().get_context(),
            "refusal": explain_no_range(self.workflow) or explain_mixed_types(cursors),
            "time_help": self.describe_times(cursors),
            "repeats": warn_of_repeats(self.request.member, self.workflow),
        }

    def act(self, form: Any) -> HttpResponse:
        return self.queue_run(
            start_range,
            start=form.cleaned_data["start"],
            end=form.cleaned_data["end"],
            parameters=form.parameters,
            time_zone=self.time_zone,
            confirmation=self.confirmation,
        )


class Reset(WorkflowDialog):
    template_name = "workflows/reset.html"
    title = verb = "Reset"
    action = Action.RESET
    is_destructive = True
    truncate = False

    def fingerprint(self) -> str:
        return fingerprint_loads(self.workflow)

    @property
    def table(self) -> str:
        return self.request.GET.get("table", "")

    def get_context(self) -> dict[str, Any]:
        member, workflow, table = self.request.member, self.workflow, self.table
        refusal = reset.explain_no_reset(member, workflow, truncate=self.truncate, table=table)
        targets = []
        if self.truncate and not refusal:
            targets = reset.list_truncate_targets(member=member, workflow=workflow, table=table)
        return {
            **super().get_context(),
            "refusal": refusal,
            "table": table and ": ".join(find_target(workflow, table)),
            "choices": [] if table else sorted(name_targets(workflow), key=str.casefold),
            "repeats": reset.list_repeats(workflow, truncate=self.truncate, table=table),
            "targets": sorted(targets, key=lambda one: (one.connection, one.table.casefold())),
            "slots": [] if table else describe_release(workflow),
            "total_rows": sum(one.rows or 0 for one in targets),
        }

    def act(self, form: Any) -> HttpResponse:
        return self.queue_run(
            reset.reset_workflow, truncate=self.truncate, table=self.table, confirmation=self.confirmation
        )


class TruncateAndReset(Reset):
    title = verb = "Truncate and Reset"
    truncate = True


class UndoNewest(WorkflowDialog):
    """Redirects to the Undo dialog of the newest load, so that the confirmation is bound to that run."""

    title = verb = "Undo"
    action = Action.RESET
    http_method_names = ["get"]

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "refusal": "This workflow has no load left to undo."}

    def get(self, request: HttpRequest, **kwargs: Any) -> HttpResponse:
        run = undo.find_newest_load(self.request.member, self.workflow)
        return redirect("tenant:undo_run", run.pk) if run else super().get(request, **kwargs)


class SetWatermark(CursorDialog):
    template_name = "workflows/watermark.html"
    title = verb = "Set watermark"

    def fingerprint(self) -> str:
        return fingerprint_loads(self.workflow)

    def make_form(self, data: Any) -> WatermarkForm:
        present = self.workflow.watermarks.filter(stream=self.kwargs["step"]).first()
        return WatermarkForm(data, initial={"value": present and format_watermark(present.value)})

    def get_context(self) -> dict[str, Any]:
        copy = self.workflow.definition.settable_copies.get(self.kwargs["step"])
        if copy is None:
            raise Http404
        cursors = find_cursor_types(self.request.member, self.workflow, [self.kwargs["step"]])
        return {
            **super().get_context(),
            "step": self.kwargs["step"],
            "appends": copy.target.mode == "append",
            "time_help": self.describe_times(list(cursors.values())),
        }

    def act(self, form: Any) -> HttpResponse:
        return self.queue_run(
            reset.set_watermark,
            step=self.kwargs["step"],
            value=form.cleaned_data["value"],
            time_zone=self.time_zone,
            confirmation=self.confirmation,
        )


class Archive(WorkflowDialog):
    template_name = "workflows/archive.html"
    title = verb = "Archive"
    action = Action.EDIT
    service: Callable[..., None] = staticmethod(archive_workflow)

    def get_context(self) -> dict[str, Any]:
        return {**super().get_context(), "slots": describe_release(self.workflow)}

    def act(self, form: Any) -> HttpResponse:
        check_confirmation(self.confirmation, self.fingerprint())
        self.service(member=self.request.member, workflow=self.workflow)
        return redirect("tenant:workflow", self.workflow.name)


class Restore(Archive):
    title = verb = "Restore"
    service = staticmethod(restore_workflow)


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
