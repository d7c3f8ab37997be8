import django_tables2 as tables

from apps.nodes.models import Node
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import CountColumn, DurationColumn, TextColumn, TimeColumn, styled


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

    def render_step(self, record: Node, column: TextColumn) -> str:
        return column.render(
            record.path if record.attempt == 1 else f"{record.path} (attempt {record.attempt})"
        )

    def render_status(self, record: Node) -> str:
        return status_badge(record.status)
