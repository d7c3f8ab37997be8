from datetime import datetime

import django_tables2 as tables
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from apps.execution.agents import LOST_AFTER
from apps.execution.models import ProcessHeartbeat
from apps.ui.columns import CountColumn, NameColumn, TextColumn, TimeColumn, styled
from apps.ui.templatetags.ui import render_badge
from apps.workflows.models import DEFAULT_AGENT, Agent

LOOKS = {
    "online": ("good", "check_circle", "Online"),
    "lost": ("bad", "report", "Not answering"),
    "offline": ("muted", "do_not_disturb_on", "No workers"),
    "wrong_version": ("bad", "report", "Wrong version"),
}


def health_badge(status: str, label: str = "") -> str:
    tone, symbol, word = LOOKS[status]
    return render_badge(tone, symbol, label or word)


class ContactColumn(TimeColumn):
    """A heartbeat's time. It is left out while they keep coming, or each one would change the panel."""

    def render(self, value: datetime) -> str:
        return "just now" if value > timezone.now() - LOST_AFTER else super().render(value)


class AgentTable(tables.Table):  # type: ignore[misc]
    name = NameColumn("Name")
    description = TextColumn("Description")
    kind = tables.Column("Kind", order_by="is_remote", attrs=styled("tp-tight"))
    health = tables.Column(
        "Health", accessor="health__status", orderable=False, attrs=styled("tp-status-cell")
    )
    workers = CountColumn("Workers", accessor="health__workers", orderable=False)
    concurrency = CountColumn("Concurrency", accessor="health__concurrency", orderable=False)
    running = CountColumn("Running", accessor="health__running", orderable=False)
    queued = CountColumn("Queued", accessor="health__queued", orderable=False)
    seen = ContactColumn("Last Contact", accessor="health__seen_at", orderable=False)
    links = tables.Column("Links", empty_values=(), orderable=False, attrs=styled("tp-action"))

    def render_kind(self, record: Agent) -> str:
        return f"{record.kind.capitalize()} {record.version}".strip()

    def render_health(self, value: str, record: Agent) -> str:
        return health_badge(value, "Not started" if record.is_remote and value == "offline" else "")

    def render_links(self, record: Agent) -> str:
        url = reverse(f"{self.request.current_app}:agent", args=[record.name])
        return format_html('<a href="{}" aria-label="Runs on {}">Runs</a>', url, record.name)


class SiteAgentTable(AgentTable):
    tenants = TextColumn("Tenants", empty_values=(), orderable=False)

    class Meta:
        exclude = ("concurrency",)  # The list of processes below it has that.
        sequence = ("name", "description", "tenants", "...")

    def render_tenants(self, record: Agent) -> str:
        names = "All" if record.name == DEFAULT_AGENT else ", ".join(map(str, record.tenants.all()))
        return names or "None yet"

    def render_links(self, record: Agent) -> str:
        url = reverse("admin:workflows_agent_change", args=[record.pk])
        links = format_html(
            '{} <a href="{}" aria-label="Edit {}">Edit</a>', super().render_links(record), url, record
        )
        if record.name == DEFAULT_AGENT:
            return links
        url = reverse("admin:agent_tokens", args=[record.name])
        return format_html('{} <a href="{}" aria-label="Tokens of {}">Tokens</a>', links, url, record)


class ProcessTable(tables.Table):  # type: ignore[misc]
    kind = NameColumn("Process")
    agent = TextColumn("Agent")
    host = TextColumn("Host")
    pid = tables.Column("PID", attrs=styled("tp-number"))
    version = TextColumn("Version", attrs=styled("tp-tight"))
    health = tables.Column("Health", accessor="is_living", orderable=False, attrs=styled("tp-status-cell"))
    concurrency = CountColumn("Concurrency")
    started = TimeColumn("Started", accessor="started_at")
    seen = ContactColumn("Last Seen", accessor="seen_at")

    def render_kind(self, value: str, record: ProcessHeartbeat) -> str:
        return "Remote agent" if record.version else value

    def render_health(self, value: bool, record: ProcessHeartbeat) -> str:
        return health_badge(
            "lost" if not value else "wrong_version" if record.has_wrong_version else "online"
        )
