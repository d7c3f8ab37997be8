from typing import Any

import django_tables2 as tables
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html

from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import TextColumn, TimeColumn, styled
from apps.workflows.models import Watermark, Workflow


class WorkflowTable(tables.Table):  # type: ignore[misc]
    name = TextColumn("Name", linkify=("tenant:workflow", [tables.A("name")]), attrs=styled("tp-name"))
    source = TextColumn("Source Module", accessor="source_module")
    status = tables.Column(
        "Last Status",
        accessor="latest__run",
        order_by="last_status",
        default="Never run",
        attrs=styled("tp-status-cell"),
    )
    success = TimeColumn(
        "Successful Run",
        accessor="latest__success__finished_at",
        order_by="last_success_at",
        linkify=("tenant:run", [tables.A("latest__success__pk")]),
    )
    checked = TimeColumn("Checked", accessor="checked_at")
    actions = tables.Column("Actions", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_status(self, value: Run) -> str:
        return status_badge(value.status, reverse("tenant:run", args=[value.pk]))

    def render_actions(self, record: Workflow) -> str:
        context = {"compact": True, **list_buttons(self.request.member, record)}
        return render_to_string("workflows/buttons.html", context, self.request)


def list_buttons(member: Member, workflow: Workflow) -> dict[str, Any]:
    """The context of workflows/buttons.html. A button without an address does not apply to the workflow."""
    version = workflow.version
    assert version is not None
    refusal = (
        ""
        if member.may("reset", workflow.type_id)
        else f"Your role may not reset {workflow.type_id} workflows."
    )
    range_url = version.takes_range and reverse("tenant:range", args=[workflow.name])
    reset_url = version.has_copies and reverse("tenant:reset", args=[workflow.name])
    return {
        "workflow": workflow,
        "may_run": member.may("run", workflow.type_id),
        "lesser_buttons": [
            ("Set Range", "date_range", range_url, refusal),
            ("Reset State", "restart_alt", reset_url, refusal),
        ],
    }


class WatermarkTable(tables.Table):  # type: ignore[misc]
    stream = TextColumn("Step", attrs=styled("tp-name"))
    target = TextColumn("Target")
    column = TextColumn("Cursor")
    value = tables.Column("Watermark", attrs=styled("tp-wrap"))
    moved = TimeColumn("Moved", accessor="moved_at")
    actions = tables.Column(
        "Actions", accessor="edit_url", orderable=False, default="", attrs=styled("tp-action")
    )

    def render_actions(self, record: Watermark, value: str) -> str:
        return format_html(
            '<a href="{}" aria-label="Edit the watermark of {}">Edit</a>', value, record.stream
        )
