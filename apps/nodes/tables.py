import django_tables2 as tables
from django.template.loader import render_to_string
from django.utils.html import format_html

from apps.nodes.models import Node
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import CountColumn, DurationColumn, TextColumn, TimeColumn, styled
from apps.ui.templatetags.ui import icon


class NodeTable(tables.Table):  # type: ignore[misc]
    step = TextColumn("Step", accessor="path", attrs=styled("tp-name"))
    kind = tables.Column("Kind", attrs=styled("tp-tight"))
    status = tables.Column("Status", attrs=styled("tp-status-cell"))
    started = TimeColumn("Started", accessor="started_at")
    duration = DurationColumn("Duration", accessor="elapsed", order_by="duration")
    received = CountColumn("Received")
    loaded = CountColumn("Loaded")
    skipped = CountColumn("Skipped")
    failed = CountColumn("Failed")
    actions = tables.Column("Actions", accessor="restart_url", default="", attrs=styled("tp-action"))

    class Meta:
        orderable = False  # Any other order would tear children from their parents.

    def render_step(self, record: Node) -> str:
        return render_to_string("nodes/step.html", {"node": record})

    def render_actions(self, record: Node, value: str) -> str:
        return format_html(
            '<a class="tp-button tp-square" href="{0}" title="{1}" aria-label="{1}">{2}</a>',
            value,
            f"Restart from {record.path}",
            icon("replay"),
        )

    def render_status(self, record: Node) -> str:
        return status_badge(record.status)
