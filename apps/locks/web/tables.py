from typing import Any

import django_tables2 as tables
from django.utils.html import format_html

from apps.locks.models import Lock
from apps.runs.web.tables import run_url
from apps.ui.columns import NameColumn, TextColumn, TimeColumn, styled
from apps.ui.sites import tenant_url
from apps.ui.templatetags.ui import href, render_badge

STATE_STYLES = {
    Lock.State.HELD: ("busy", "lock"),
    Lock.State.WAITING: ("muted", "lock_clock"),
    Lock.State.RELEASING: ("warning", "lock_open"),
    Lock.State.UNSETTLED: ("warning", "help"),
}


class LockTable(tables.Table):  # type: ignore[misc]
    label = NameColumn("Table")
    state = tables.Column("State", attrs=styled("tp-status-cell"))
    run = TextColumn(
        "Run", accessor="node__run", order_by="node__run_id", linkify=lambda record: run_url(record.node.run)
    )
    step = TextColumn("Step", accessor="node__path")
    since = TimeColumn("Since")
    actions = tables.Column("Actions", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_state(self, record: Lock) -> str:
        tone, symbol = STATE_STYLES[Lock.State(record.state)]
        return render_badge(tone, symbol, record.get_state_display())

    def render_actions(self, record: Any) -> str:
        url = tenant_url(record.node.run.tenant.slug, "release", record.pk)
        return format_html('<a class="tp-button" {}>Force release</a>', href(url, record.refusal))


class SiteLockTable(LockTable):
    tenant = TextColumn("Tenant", accessor="node__run__tenant__name")

    class Meta:
        sequence = ("label", "state", "tenant", "...")
