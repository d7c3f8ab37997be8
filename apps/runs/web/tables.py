import json
from datetime import date
from typing import Any

import django_tables2 as tables
from django.utils.html import format_html
from django.utils.text import Truncator

from apps.core.formats import format_ago, format_duration, format_prose, format_time
from apps.runs.models import MAX_NOTE_LENGTH, ExecutionType, Run, Scope
from apps.runs.status import TROUBLED
from apps.runs.templatetags.runs import status_badge, took
from apps.ui.columns import CountColumn, DurationColumn, ExactTimeColumn, NameColumn, TextColumn, styled
from apps.ui.sites import tenant_url
from apps.ui.templatetags.ui import icon

MAX_CELL_LENGTH = 300
MINOR = styled("tp-tight tp-minor")
WIDE = styled("tp-wrap tp-wide")


def run_url(record: Run) -> str:
    return tenant_url(record.tenant.slug, "run", record.pk)


class BaseRunTable(tables.Table):  # type: ignore[misc]
    id = tables.Column("Job ID", attrs=styled("tp-number"), initial_sort_descending=True)
    workflow = NameColumn("Workflow Name", accessor="workflow_name", linkify=run_url)
    started = ExactTimeColumn(
        "Start Date", accessor="started_at", empty_values=(), attrs=styled("tp-time tp-bare")
    )
    status = tables.Column("Status", attrs=styled("tp-status-cell"))
    duration = DurationColumn("Duration", accessor="elapsed")

    def render_started(self, record: Run, column: ExactTimeColumn) -> str:
        if record.started_at:
            return column.render(record.started_at)
        # Without a time, nobody could tell which slot was skipped, or how long a run has queued.
        return format_html(
            '<i class="tp-unstarted" aria-description="Queued, not started">{}</i>'
            '<small class="tp-ago">queued {}</small>',
            format_time(record.queued_at),
            format_ago(record.queued_at),
        )

    def render_duration(self, record: Run) -> str:
        return took(record)

    def render_records(self, record: Run, column: CountColumn) -> str:
        if not record.is_counted:
            return "—"
        records = record.records
        # A failed run's status does not say that it was undone.
        note = ", undone" if record.undone_in and not record.undo_status else ""
        return format_html(
            '<span title="{}">{}{}</span>', records.describe(), column.render(records.loaded), note
        )

    def render_status(self, record: Run) -> str:
        has_failed = record.status in TROUBLED
        trace_url = tenant_url(record.tenant.slug, "run_trace", record.pk) if has_failed else ""
        badge = status_badge(record.display_status, run_url(record), trace_url)
        if (progress := record.progress) is None:
            return badge
        if not (progress.usual and record.timed_from):
            markup = '{}<progress max="1" value="1" aria-label="Progress" title="{}"></progress>'
            return format_html(markup, badge, progress.describe())
        return format_html(
            '{}<progress max="{}" data-since="{}" aria-label="Progress" title="Usually takes {}"></progress>',
            *(badge, progress.usual.total_seconds(), record.timed_from.isoformat()),
            format_duration(progress.usual),
        )


class JobTable(BaseRunTable):
    workflow = NameColumn("Name", accessor="workflow_name", linkify=run_url)
    records = CountColumn("Records Processed", accessor="records__loaded")
    links = tables.Column("Links", empty_values=(), attrs=styled("tp-action"))

    class Meta:
        sequence = ("id", "workflow", "started", "records", "duration", "status", "links")

    def render_links(self, record: Run) -> str:
        return format_html('<a href="{0}#log">Log</a> <a href="{0}">Run Details</a>', run_url(record))


class RunTable(BaseRunTable):
    execution_type = tables.Column("Execution Type", attrs=MINOR)
    scope = tables.Column("Run Scope", attrs=MINOR)
    for_date = tables.Column("Current Date", attrs=styled("tp-time tp-minor"), initial_sort_descending=True)
    restarts = tables.Column("Restarted", attrs=MINOR, initial_sort_descending=True)
    version = tables.Column("Version", accessor="version__number", attrs=styled("tp-number"))
    external_id = TextColumn("External ID")
    finished = ExactTimeColumn("End Date", accessor="finished_at")
    parameters = TextColumn("Parameters", attrs=WIDE, empty_values=({},))
    error = tables.Column("Error Stack", attrs=WIDE)
    note = tables.Column("Note", empty_values=(), attrs=WIDE)
    started_by = TextColumn("Started By")
    records = CountColumn("Records", accessor="records__loaded")
    menu = tables.Column("Actions", empty_values=(), attrs=styled("tp-row-menu"))

    def render_execution_type(self, record: Run) -> str:
        return str(ExecutionType(record.execution_type).label)

    def render_scope(self, record: Run, value: str) -> str:
        return value if record.scope == Scope.WORKFLOW else format_html("<b>{}</b>", value)

    def render_for_date(self, value: date) -> str:
        return value.isoformat()

    def render_restarts(self, value: int) -> str:
        return format_html("<b>{}</b>", "Yes" if value == 1 else f"Yes, {value}×") if value else "No"

    def render_parameters(self, value: dict[str, Any]) -> str:
        text = ", ".join(f"{name}={json.dumps(one, ensure_ascii=False)}" for name, one in value.items())
        return format_html('<span title="{0}">{0}</span>', Truncator(text).chars(MAX_CELL_LENGTH))

    def render_error(self, record: Run, value: str) -> str:
        return format_html(
            '<a href="{}" data-details="{}" aria-haspopup="dialog" title="Show the error">{}</a>',
            run_url(record),
            tenant_url(record.tenant.slug, "run_trace", record.pk),
            format_prose(Truncator(value).chars(MAX_CELL_LENGTH)),
        )

    def render_note(self, record: Run) -> str:
        member = getattr(self.request, "member", None)  # The site console has none.
        if member and not member.may("run", record.type_id):
            return format_html('<span title="{0}">{0}</span>', record.note)
        return format_html(
            '<input id="note-{0}" class="tp-cell-input" value="{1}" title="{1}" maxlength="{2}" '
            'data-save="{3}" placeholder="Add a note" aria-label="Note on {4}" autocomplete="off">',
            record.pk,
            " ".join(record.note.splitlines()),
            MAX_NOTE_LENGTH,
            tenant_url(record.tenant.slug, "run_note", record.pk),
            record,
        )

    def render_menu(self, record: Run) -> str:
        return format_html(
            '<button class="tp-ghost" data-menu="{}" aria-haspopup="menu" '
            'aria-label="Actions on {}">{}</button>',
            tenant_url(record.tenant.slug, "run_menu", record.pk),
            record,
            icon("more_vert"),
        )


class SiteRunTable(RunTable):
    tenant = TextColumn(
        "Tenant", accessor="tenant__name", linkify=lambda record: tenant_url(record.tenant.slug)
    )

    class Meta:
        sequence = ("id", "tenant", "...")
