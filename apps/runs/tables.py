from dataclasses import dataclass

import django_tables2 as tables
from django.utils.html import format_html

from apps.execution.deleting import explain_no_delete
from apps.execution.restarting import explain_no_restart
from apps.execution.stopping import explain_no_stop
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import CountColumn, DurationColumn, TextColumn, TimeColumn, styled
from apps.ui.sites import tenant_url


def run_url(record: Run) -> str:
    return tenant_url(record.tenant.slug, "run", record.pk)


@dataclass(frozen=True)
class RunAction:
    label: str
    icon: str
    url: str  # of its confirmation, which posts to itself
    refusal: str  # empty if the member may take it now


def list_actions(member: Member, run: Run) -> list[RunAction]:
    """All that can be done to a run. An action that is refused stays in the list, to show why."""
    return [
        RunAction(label, icon, tenant_url(member.tenant.slug, page, run.pk), explain(member, run))
        for label, icon, page, explain in (
            ("Stop", "stop", "stop", explain_no_stop),
            ("Restart", "replay", "restart", explain_no_restart),
            ("Delete", "delete", "delete_run", explain_no_delete),
        )
    ]


class RunTable(tables.Table):  # type: ignore[misc]
    id = tables.Column("Job ID", attrs=styled("tp-number"), initial_sort_descending=True)
    name = TextColumn("Name", accessor="workflow__name", linkify=run_url, attrs=styled("tp-name"))
    status = tables.Column("Status", attrs=styled("tp-status-cell"))
    started = TimeColumn("Start Date", accessor="started_at")
    records = CountColumn("Records Processed", accessor="loaded")
    duration = DurationColumn("Duration", accessor="elapsed", order_by="duration")
    links = tables.Column("Links", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_status(self, record: Run) -> str:
        return status_badge(record.status, run_url(record))

    def render_links(self, record: Run) -> str:
        return format_html('<a href="{0}#log">Log</a> <a href="{0}">Run Details</a>', run_url(record))


class SiteRunTable(RunTable):
    tenant = TextColumn(
        "Tenant", accessor="tenant__name", linkify=lambda record: tenant_url(record.tenant.slug)
    )

    class Meta:
        sequence = ("id", "tenant", "...")
