from typing import Any

import django_tables2 as tables
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html

from apps.core.formats import format_due, format_watermark
from apps.execution.actions.verify import explain_nothing_to_verify
from apps.health.assess import Assessment
from apps.health.web.status import render_age, render_health
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.templatetags.runs import no_run_label, status_badge
from apps.ui.columns import DueColumn, NameColumn, TextColumn, TimeColumn, styled
from apps.ui.sites import tenant_url
from apps.workflows.models import RUNS_ELSEWHERE, Schedule, Watermark, Workflow


class WorkflowTable(tables.Table):  # type: ignore[misc]
    name = NameColumn("Name", linkify=("tenant:workflow", [tables.A("name")]))
    health = tables.Column("Health", accessor="assessment", orderable=False, attrs=styled("tp-status-cell"))
    source = TextColumn("Source Module", accessor="source_module", attrs=styled("tp-wrap tp-minor"))
    schedule = TextColumn("Schedule", order_by="schedule__next_slot", attrs=styled("tp-wrap tp-bare"))
    enabled = tables.Column(
        "Enabled", accessor="schedule", order_by="schedule__is_enabled", default="", attrs=styled("tp-tight")
    )
    status = tables.Column(
        "Last Status",
        accessor="latest__run",
        order_by="last_status",
        empty_values=(),
        attrs=styled("tp-tight"),
    )
    success = TimeColumn(
        "Successful Run",
        accessor="latest__success__finished_at",
        order_by="last_success_at",
        linkify=("tenant:run", [tables.A("latest__success__pk")]),
        attrs=styled("tp-time tp-minor"),
    )
    checked = TimeColumn("Checked", accessor="checked_at", attrs=styled("tp-time tp-minor"))
    actions = tables.Column("Actions", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_source(self, record: Workflow, value: str) -> str:
        return format_html("{}<small>Managed from files</small>", value) if record.managed_from else value

    def render_schedule(self, value: Schedule) -> str:
        if value.next_slot:
            then = format_html("Next run {}", format_due(value.next_slot))
        elif value.is_enabled:
            then = format_html("{}", "No more times" if value.is_timed else "On new data")
        else:
            then = format_html("{}", "Switched off")
        return format_html("{}<small>{}</small>", value.words, then)

    def render_enabled(self, record: Workflow) -> str:
        context = {"workflow": record, "refusal": self.request.member.explain_denial("run", record.type_id)}
        return render_to_string("workflows/switch.html", context, self.request)

    def render_health(self, value: Assessment) -> str:
        badge = render_health(value.health, value.find_url(self.request.tenant.slug), title=value.reason)
        return format_html("{}<small>{}</small>", badge, render_age(value.data_as_of))

    def render_status(self, value: Run | None) -> str:
        if value is None:
            return no_run_label(self.request.member)
        return status_badge(value.display_status, reverse("tenant:run", args=[value.pk]))

    def render_actions(self, record: Workflow) -> str:
        member = self.request.member
        refusal = member.explain_denial("run", record.type_id) if record.version else RUNS_ELSEWHERE
        context = {"workflow": record, "run_refusal": refusal, "has_menu": True}
        return render_to_string("workflows/buttons.html", context, self.request)


class ArchiveTable(tables.Table):  # type: ignore[misc]
    name = NameColumn("Name", linkify=("tenant:workflow", [tables.A("name")]))
    source = TextColumn("Source Module", accessor="source_module")
    archived_at = TimeColumn("Archived")


class ScheduleTable(WorkflowTable):
    schedule = TextColumn("Schedule", accessor="schedule__words", attrs=styled("tp-wrap tp-bare"))
    next = DueColumn("Next Run", accessor="schedule__next_slot")
    last = TimeColumn("Last Fired", accessor="schedule__last_slot")
    actions = tables.Column("Links", empty_values=(), orderable=False, attrs=styled("tp-action"))

    class Meta:
        exclude = ("source", "health", "success", "checked")
        sequence = ("name", "schedule", "enabled", "next", "last", "status", "actions")

    def render_schedule(self, value: str) -> str:  # type: ignore[override]
        return value

    def render_actions(self, record: Workflow) -> str:
        url = reverse("tenant:workflow", args=[record.name])
        return format_html('<a href="{}#jobs" aria-label="Runs of {}">Runs</a>', url, record.name)


class SiteScheduleTable(tables.Table):  # type: ignore[misc]
    tenant = TextColumn("Tenant", accessor="tenant__name")
    name = NameColumn("Name", linkify=lambda record: tenant_url(record.tenant.slug, "workflow", record.name))
    schedule = TextColumn("Schedule", accessor="schedule__words")
    enabled = tables.Column("Enabled", accessor="schedule__is_enabled", attrs=styled("tp-tight"))
    next = DueColumn("Next Run", accessor="schedule__next_slot")
    last = TimeColumn("Last Fired", accessor="schedule__last_slot")

    def render_enabled(self, value: bool) -> str:
        return "On" if value else "Off"


def list_buttons(member: Member, workflow: Workflow) -> dict[str, Any]:
    """Return the context of workflows/buttons.html. A button without an address does not apply."""
    version = workflow.version
    if version is None:
        return {"workflow": workflow, "run_refusal": RUNS_ELSEWHERE, "lesser_buttons": []}
    refusal = member.explain_denial("reset", workflow.type_id)
    run_refusal = member.explain_denial("run", workflow.type_id)
    verify_url = reverse("tenant:verify", args=[workflow.name])
    verify_refusal = explain_nothing_to_verify(workflow)
    range_url = version.takes_range and reverse("tenant:range", args=[workflow.name])
    undo_url = version.undo and reverse("tenant:undo_newest", args=[workflow.name])
    reset_url = version.has_copies and reverse("tenant:reset", args=[workflow.name])
    return {
        "workflow": workflow,
        "run_refusal": run_refusal,
        "lesser_buttons": [
            ("Set Range", "date_range", range_url, refusal),
            ("Undo", "undo", undo_url, refusal),
            ("Verify", "fact_check", verify_url, run_refusal or verify_refusal),
            ("Reset State", "restart_alt", reset_url, refusal),
        ],
    }


class WatermarkTable(tables.Table):  # type: ignore[misc]
    stream = NameColumn("Step")
    target = TextColumn("Target")
    column = TextColumn("Cursor")
    value = tables.Column("Watermark", attrs=styled("tp-wrap"))
    moved = TimeColumn("Moved", accessor="moved_at")
    actions = tables.Column(
        "Actions", accessor="action", orderable=False, default="", attrs=styled("tp-action")
    )

    def render_value(self, value: str) -> str:
        return format_watermark(value)

    def render_actions(self, record: Watermark, value: tuple[str, str]) -> str:
        return format_html(
            '<a href="{1}" aria-label="{0} the watermark of {2}">{0}</a>', *value, record.stream
        )
