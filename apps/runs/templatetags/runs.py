from typing import Any

from django import template
from django.utils.html import format_html

from apps.core.formats import format_duration, format_elapsed
from apps.permissions.models import Member
from apps.runs.figures import Figures
from apps.runs.status import LABELS, Status, UndoStatus
from apps.runs.web.cards import Bar
from apps.ui.templatetags.ui import icon, render_badge

register = template.Library()

# Each status has an icon of its own, so that colour is never the only sign.
LOOKS: dict[str, tuple[str, str]] = {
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
    UndoStatus.UNDONE: ("warning", "undo"),
    UndoStatus.PARTLY_UNDONE: ("warning", "history"),
}


@register.filter
def status_badge(value: str, url: str = "", trace_url: str = "") -> str:
    (tone, symbol), label = LOOKS[value], LABELS[value]
    if trace_url:
        return format_html(
            '<a class="tp-status tp-{}" href="{}" data-details="{}" aria-haspopup="dialog" '
            'title="Show the error">{}{}</a>',
            *(tone, url, trace_url, icon(symbol), label),
        )
    if url:
        return format_html('<a class="tp-status tp-{}" href="{}">{}{}</a>', tone, url, icon(symbol), label)
    return render_badge(tone, symbol, label)


@register.filter
def status_tone(value: str) -> str:
    return LOOKS[value][0]


@register.filter
def status_label(value: str) -> str:
    return LABELS[value]


@register.filter
def status_icon(value: str) -> str:
    markup = '<span class="tp-icon" data-icon="{}" role="img" aria-label="{}"></span>'
    return format_html(markup, LOOKS[value][1], LABELS[value])


@register.filter
def took(subject: Figures) -> str:
    """Render the duration of a run or a node. An active one's counts up in the browser."""
    if subject.is_active and subject.timed_from:
        return format_elapsed(subject.timed_from)
    return "" if subject.elapsed is None else format_duration(subject.elapsed)


@register.filter
def step_cell(node: Any, runs_url: str) -> str:
    status = node.undo_status or node.status
    tooltip = LABELS[status] + (f", {format_duration(node.duration)}" if node.duration else "")
    return format_html(
        '<a class="tp-{}" href="{}{}/?node={}" title="{}">{}{}</a>',
        *(status_tone(status), runs_url, node.run_id, node.id, tooltip, status_icon(status)),
        node.attempt if node.attempt > 1 else "",
    )


@register.filter
def run_bar(bar: Bar) -> str:
    tooltip = f"#{bar.id}: {LABELS[bar.status]}" + (
        f", {format_duration(bar.elapsed)}" if bar.elapsed else ""
    )
    return format_html(
        '<i class="tp-{}" style="height: {}%" title="{}"></i>', LOOKS[bar.status][0], bar.percent, tooltip
    )


@register.filter
def no_run_label(member: Member) -> str:
    """Stand in for a last status. For a role limited to its own runs, it says nothing of anyone else's."""
    return "No run of yours" if member.sees_only_own_runs else "Never run"
