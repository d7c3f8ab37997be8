from collections.abc import Iterable
from typing import Any

import django_tables2 as tables
from django.urls import reverse
from django.utils.html import format_html, format_html_join

from apps.core.formats import format_ago, format_prose
from apps.nodes.models import Node
from apps.runs.templatetags.runs import status_badge
from apps.ui.columns import CountColumn, NameColumn, TextColumn, TimeColumn, styled
from apps.ui.templatetags.ui import render_badge
from apps.verification.models import SchemaChange, Verification
from apps.verification.web.parts import render_verification


def link_workflows(names: Iterable[str]) -> str:
    links = [(reverse("tenant:workflow", args=[name]), name) for name in names]
    return format_html_join(", ", '<a href="{}">{}</a>', links) or "—"


def load_url(node: Node) -> str:
    return f"{reverse('tenant:run', args=[node.run_id])}?node={node.pk}"


class TableTable(tables.Table):  # type: ignore[misc]
    name = NameColumn("Table")
    writers = tables.Column("Written by", accessor="lineage", orderable=False, attrs=styled("tp-wrap"))
    readers = tables.Column("Read by", accessor="lineage", orderable=False, attrs=styled("tp-wrap"))
    loaded = tables.Column(
        "Last loaded", accessor="lineage__last_load", orderable=False, attrs=styled("tp-time")
    )
    verified = tables.Column("Verified", accessor="proof", orderable=False, attrs=styled("tp-time"))

    def render_verified(self, value: Any) -> str:
        url = reverse("tenant:run", args=[value.last.run_id])
        badge = (
            render_badge("muted", "history", "Outdated")
            if value.is_outdated
            else render_verification(value.last)
        )
        return format_html(
            '<a href="{}">{}</a><small>{}</small>', url, badge, format_ago(value.last.verified_at)
        )

    def render_name(self, record: Any) -> str:
        url = reverse("tenant:table", args=[record.identity])
        return format_html('<a href="{}">{}</a>', url, record.name)

    def render_writers(self, value: Any) -> str:
        return link_workflows(value.writers)

    def render_readers(self, value: Any) -> str:
        return link_workflows(value.readers)

    def render_loaded(self, value: Any) -> str:
        return format_html('<a href="{}">{}</a>', load_url(value), format_ago(value.finished_at))


class LoadTable(tables.Table):  # type: ignore[misc]
    run = NameColumn("Run", accessor="run_id", order_by="pk")
    path = TextColumn("Step", orderable=False)
    status = tables.Column(orderable=False, attrs=styled("tp-status-cell"))
    finished_at = TimeColumn("Ended")
    inserted = CountColumn("Inserted", accessor="table_inserted")
    updated = CountColumn("Updated", accessor="table_updated")
    deleted = CountColumn("Deleted", accessor="table_deleted")
    failed = CountColumn("Failed", accessor="table_failed")

    def render_run(self, record: Node) -> str:
        return format_html(
            '<a href="{}">{} #{}</a>', load_url(record), record.run.workflow_name, record.run_id
        )

    def render_status(self, record: Node) -> str:
        return status_badge(record.display_status)


def _link_run(record: SchemaChange | Verification) -> str:
    url = reverse("tenant:run", args=[record.run_id])
    return format_html('<a href="{}">{} #{}</a>', url, record.run.workflow_name, record.run_id)


class VerificationTable(tables.Table):  # type: ignore[misc]
    run = NameColumn("Run", accessor="run_id", order_by="pk")
    outcome = tables.Column(empty_values=(), orderable=False, attrs=styled("tp-status-cell"))
    verified_at = TimeColumn("Verified")
    rows = CountColumn()
    missing = CountColumn()
    extra = CountColumn()
    different = CountColumn()
    rejected = CountColumn()
    changed_since = CountColumn()

    def render_run(self, record: Verification) -> str:
        return _link_run(record)

    def render_outcome(self, record: Verification) -> str:
        return render_verification(record)


class SchemaChangeTable(tables.Table):  # type: ignore[misc]
    message = tables.Column("Change", orderable=False, attrs=styled("tp-wrap"))
    at = TimeColumn("When", order_by="pk")
    run = tables.Column("Run", accessor="run_id", orderable=False, attrs=styled("tp-wrap"))

    def render_message(self, value: str) -> str:
        return format_prose(value)

    def render_run(self, record: SchemaChange) -> str:
        return _link_run(record)
