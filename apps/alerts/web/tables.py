from typing import Any

import django_tables2 as tables
from django.middleware.csrf import get_token
from django.urls import reverse
from django.utils.html import format_html

from apps.alerts.models import Channel, Delivery, Incident, Kind, Mute, Rule
from apps.ui.columns import CountColumn, DueColumn, NameColumn, TextColumn, TimeColumn, styled
from apps.ui.sites import tenant_url
from apps.ui.templatetags.ui import render_badge


def page_url(request: Any, name: str, *args: object) -> str:
    """Return the URL of a page on the request's own site: the tenant's or the console."""
    return reverse(f"{request.admin_site.name}:{name}", args=args)


def cause_url(record: Any) -> str:
    slug = record.tenant.slug
    if record.run_id:
        return tenant_url(slug, "run", record.run_id)
    return tenant_url(slug, "workflow", record.workflow.name)


def render_open_badge(incident: Incident, label: str) -> str:
    return render_badge("bad" if incident.kind == Kind.FAILED else "warning", "notifications_active", label)


def _button(url: str, label: str) -> str:
    return format_html('<a class="tp-button" href="{}">{}</a>', url, label)


class ActionTable(tables.Table):  # type: ignore[misc]
    actions = tables.Column("Actions", empty_values=(), orderable=False, attrs=styled("tp-action"))

    leading: tuple[str, ...] = ()

    def __init__(self, data: Any) -> None:
        super().__init__(data, sequence=(*self.leading, "...", "actions"))


class IncidentTable(ActionTable):
    state = tables.Column("State", attrs=styled("tp-status-cell"))
    kind = tables.Column("Alert", attrs=styled("tp-bare"))
    workflow = NameColumn("Workflow", accessor="workflow__name", linkify=cause_url)
    opened_at = TimeColumn("Opened")
    closed_at = TimeColumn("Recovered")

    def render_state(self, record: Any) -> str:
        if record.closed_at:
            return render_badge("good", "check_circle", "Recovered")
        if record.is_muted:
            return render_badge("muted", "notifications_off", "Open, muted")
        return render_open_badge(record, "Open")

    def render_actions(self, record: Any) -> str:
        member = getattr(self.request, "member", None)
        if record.closed_at or (member and not member.may("run", record.workflow.type_id)):
            return ""
        url = tenant_url(record.tenant.slug, "mute", record.workflow.name)
        query, label = ("hours=0", "Unmute") if record.is_muted else (f"kind={record.kind}", "Mute")
        mute = _button(f"{url}?{query}", label)
        if not record.can_be_dismissed:
            return mute
        dismiss = _button(tenant_url(record.tenant.slug, "dismiss", record.pk), "Dismiss")
        return format_html("{} {}", dismiss, mute)


class SiteIncidentTable(IncidentTable):
    tenant = TextColumn("Tenant", accessor="tenant__name")
    leading = ("state", "kind", "tenant")


class MuteTable(ActionTable):
    workflow = NameColumn("Workflow", accessor="workflow__name")
    kind = tables.Column("Alert", empty_values=())
    until = TimeColumn("Ends")
    muted_by = TextColumn("By")

    def render_kind(self, value: str) -> str:
        return str(Kind(value).label) if value else "Every kind"

    def render_actions(self, record: Mute) -> str:
        if not self.request.member.may("run", record.workflow.type_id):
            return ""
        url = page_url(self.request, "mute", record.workflow.name)
        return _button(f"{url}?hours=0&kind={record.kind}", "Unmute")


class ChannelTable(ActionTable):
    name = NameColumn("Channel")
    medium = tables.Column("Sends by")
    recipients = TextColumn("To", empty_values=(), orderable=False)
    rule_count = CountColumn("Rules")

    def render_recipients(self, value: list[str]) -> str:
        return ", ".join(value) or "A secret URL"

    def render_actions(self, record: Channel) -> str:
        return format_html(
            '<form method="post" action="{}"><input type="hidden" name="csrfmiddlewaretoken" value="{}">'
            '<button class="tp-button">Send test</button> {} {}</form>',
            page_url(self.request, "test_channel", record.pk),
            get_token(self.request),
            _button(page_url(self.request, "change_channel", record.pk), "Change"),
            _button(page_url(self.request, "delete_channel", record.pk), "Delete"),
        )


class RuleTable(ActionTable):
    kinds = NameColumn("Alerts", empty_values=(), orderable=False)
    types = TextColumn("Workflow types", empty_values=(), orderable=False)
    channel = TextColumn("Channel", accessor="channel__name")

    def render_kinds(self, value: list[str]) -> str:
        return ", ".join(str(Kind(one).label) for one in value) or "Every kind but Schema change"

    def render_types(self, value: list[str]) -> str:
        return ", ".join(value) or "Every type"

    def render_actions(self, record: Rule) -> str:
        change, delete = (page_url(self.request, f"{verb}_rule", record.pk) for verb in ("change", "delete"))
        return format_html("{} {}", _button(change, "Change"), _button(delete, "Delete"))


class DeliveryTable(tables.Table):  # type: ignore[misc]
    state = tables.Column("State", attrs=styled("tp-status-cell"))
    channel = TextColumn("Channel", accessor="channel__name")
    subject = NameColumn("Message")
    attempts = CountColumn("Attempts")
    created_at = TimeColumn("Queued")
    due_at = DueColumn("Next attempt")

    def render_state(self, record: Delivery) -> str:
        if record.state == Delivery.State.SENT:
            return render_badge("good", "check_circle", "Sent")
        if record.state == Delivery.State.FAILED:
            return render_badge("bad", "cancel", "Failed")
        if record.error:
            return render_badge("warning", "replay", "Retrying")
        return render_badge("muted", "schedule", "Queued")
