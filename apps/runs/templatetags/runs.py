from typing import Any

from django import template
from django.utils.html import format_html

from apps.core.formats import format_duration
from apps.runs.status import Status
from apps.runs.web.cards import Bar
from apps.ui.templatetags.ui import icon, render_badge

register = template.Library()

# Each status has an icon of its own, so that colour is never the only sign.
LOOKS = {
    Status.QUEUED: ("muted", "schedule"),
    Status.WAITING: ("muted", "lock_clock"),
    Status.RUNNING: ("busy", "progress_activity"),
    Status.RUNNING_ERROR: ("bad", "sync_problem"),
    Status.STOPPING: ("muted", "stop_circle"),
    Status.SUCCESS: ("good", "check_circle"),
    Status.WARNING: ("warning", "warning"),
    Status.FAILED: ("bad", "cancel"),
    Status.ERROR: ("bad", "report"),
    Status.CANCELLED: ("muted", "block"),
    Status.SKIPPED: ("muted", "skip_next"),
    Status.NO_WORK: ("muted", "do_not_disturb_on"),
}


@register.filter
def status_badge(value: str, url: str = "", trace_url: str = "") -> str:
    status = Status(value)
    tone, symbol = LOOKS[status]
    if trace_url:
        return format_html(
            '<a class="tp-status tp-{}" href="{}" data-details="{}" aria-haspopup="dialog" '
            'title="Show the stack trace">{}{}</a>',
            *(tone, url, trace_url, icon(symbol), status.label),
        )
    if url:
        return format_html(
            '<a class="tp-status tp-{}" href="{}">{}{}</a>', tone, url, icon(symbol), status.label
        )
    return render_badge(tone, symbol, status.label)


@register.filter
def status_tone(value: str) -> str:
    return LOOKS[Status(value)][0]


@register.filter
def status_label(value: str) -> str:
    return Status(value).label


@register.filter
def status_icon(value: str) -> str:
    status = Status(value)
    markup = '<span class="tp-icon" data-icon="{}" role="img" aria-label="{}"></span>'
    return format_html(markup, LOOKS[status][1], status.label)


@register.filter
def step_cell(node: Any, runs_url: str) -> str:
    tooltip = status_label(node.status) + (f", {format_duration(node.duration)}" if node.duration else "")
    return format_html(
        '<a class="tp-{}" href="{}{}/?node={}" title="{}">{}{}</a>',
        *(status_tone(node.status), runs_url, node.run_id, node.id, tooltip, status_icon(node.status)),
        node.attempt if node.attempt > 1 else "",
    )


@register.filter
def run_bar(bar: Bar) -> str:
    status = Status(bar.status)
    tooltip = f"#{bar.id}: {status.label}" + (f", {format_duration(bar.elapsed)}" if bar.elapsed else "")
    return format_html(
        '<i class="tp-{}" style="height: {}%" title="{}"></i>', LOOKS[status][0], bar.percent, tooltip
    )
