import django_tables2 as tables
from django.utils.html import format_html

from apps.runs.models import Run
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import CountColumn, DurationColumn, TextColumn, TimeColumn, styled
from apps.ui.sites import tenant_url


def run_url(record: Run) -> str:
    return tenant_url(record.tenant.slug, "run", record.pk)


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
