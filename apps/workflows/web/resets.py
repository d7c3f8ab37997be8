"""The dialogs that load rows again or take them back: Set Range, Reset, Undo and Set watermark."""

from collections.abc import Sequence
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect

from apps.cdc.services import describe_release
from apps.core.formats import format_watermark
from apps.execution.actions import reset, undo
from apps.execution.actions.cursor_types import CursorType, explain_mixed_types, find_cursor_types
from apps.execution.actions.set_range import explain_no_range, list_cursor_types, start_range, warn_of_repeats
from apps.permissions.actions import Action
from apps.workflows.confirmations import fingerprint_loads
from apps.workflows.target_names import find_target, name_targets
from apps.workflows.web.forms import RangeForm, WatermarkForm
from apps.workflows.web.views import WorkflowDialog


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
