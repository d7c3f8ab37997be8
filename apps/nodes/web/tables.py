"""Render the hierarchy's rows. A template would take most of a second for a search's thousand rows."""

from collections.abc import Iterable
from datetime import date, datetime
from functools import cache

from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from apps.core.formats import format_duration
from apps.engine.definition.kinds import load_step_kinds
from apps.nodes.metrics.hierarchy import Row
from apps.nodes.models import Kind, Node
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.templatetags.runs import status_badge
from apps.ui.templatetags.ui import icon
from apps.workflows.models import Workflow

HEADINGS = (
    *("Status", "Name", "Step", "Loop", "Attempt", "Started", "Finished", "Duration"),
    *("Extracted", "Loaded", "Execution Path"),
)
ICONS = {
    **{name: kind.icon for name, kind in load_step_kinds().items()},
    Kind.VERIFY: "fact_check",
    Kind.EXTERNAL: "open_in_new",
    **dict.fromkeys(("model", "seed", "snapshot", "source"), "database"),
    **dict.fromkeys(("test", "unit test"), "rule"),
    Kind.GROUP: "folder",
    Kind.LOOP: "repeat",
    "replicate": "sync",
    Kind.LOG: "sync",
    Kind.WORKFLOW: "account_tree",
    Kind.QUEUE: "outbound",
    Kind.HANDLER: "emergency_home",
}
NODE_ROW = (
    '<tr id="hierarchy-{key}" class="{look}" style="--tp-depth: {depth}">'
    '<td class="tp-status-cell">{status}</td><td class="tp-name"><div class="tp-twig">{fold}{symbol}'
    '<button type="button" data-node="{pk}" title="{hint}">{name}</button>{error}'
    '<small title="{aside}">{aside}</small></div></td>'
    '<td class="tp-minor">{step}</td><td class="tp-minor">{loop}</td><td class="tp-minor">{attempt}</td>'
    '<td data-label="Started">{started}</td><td class="tp-minor">{finished}</td>'
    '<td data-label="Duration">{duration}</td>'
    '<td data-label="Extracted">{received}</td><td data-label="Loaded">{loaded}</td>'
    '<td class="tp-minor" title="{path}">{path}</td></tr>'
)
HEADING_ROW = (
    '<tr id="hierarchy-{}" style="--tp-depth: {}"><td class="tp-action">{}</td>'
    '<td class="tp-name" colspan="10"><div class="tp-twig">{}</div></td></tr>'
)

_badge, _icon = cache(status_badge), cache(icon)


def find_day(run: Run) -> date:
    return timezone.localdate(run.started_at or run.queued_at)


def format_clock(moment: datetime | None, day: date) -> str:
    """Render only the time of day, to save space, with the number of days since `day` if there are any."""
    if moment is None:
        return ""
    local = timezone.localtime(moment)
    days = (local.date() - day).days
    text = f"{local:%H:%M:%S}" + (f" {days:+}d" if days else "")
    return format_html(
        '<time datetime="{0}" title="{0}">{1}</time>', local.isoformat(timespec="seconds"), text
    )


def draw_rows(rows: Iterable[Row], run: Run, member: Member) -> SafeString:
    shown = list(rows)
    callees = {row.node.callee_id for row in shown if row.node and row.node.callee_id}
    visible = Workflow.objects.restrict(member, "view").filter(versions__in=callees)
    editors = {
        pk: reverse(
            "tenant:edit_workflow" if member.may("view_objects", type) else "tenant:workflow", args=[name]
        )
        for pk, name, type in visible.values_list("versions", "name", "type")
    }
    _load_needs([row.node for row in shown if row.node])
    base, day = reverse("tenant:run", args=[run.pk]), find_day(run)
    drawn = (
        _draw_node(row, row.node, base, editors, day) if row.node else _draw_heading(row) for row in shown
    )
    return mark_safe("".join(drawn))


def _load_needs(nodes: list[Node]) -> None:
    """Read the context of dbt's nodes in one query. The tree leaves it out, since a loop's may be large."""
    if reported := [node for node in nodes if node.kind == Kind.EXTERNAL and node.iteration]:
        found = Node.objects.filter(pk__in=[node.pk for node in reported]).order_by()
        contexts = dict(found.values_list("pk", "context"))
        for node in reported:
            node.context = contexts.get(node.pk, {})


def _draw_heading(row: Row) -> str:
    failures = ""
    if row.failures:
        failures = format_html('<span class="tp-status tp-bad">{} failed</span>', f"{row.failures:,}")
    return format_html(HEADING_ROW, row.key, row.depth, failures, _draw_fold(row, row.title, row.title))


def _draw_fold(row: Row, name: str, text: str = "") -> str:
    if not row.can_open:
        return mark_safe('<span class="tp-fold"></span>')
    return format_html(
        '<button class="tp-fold" name="hierarchy-{}" value="{}" aria-expanded="{}" aria-label="{}">'
        "{}{}</button>",
        *("fold" if row.is_open else "unfold", row.key, str(row.is_open).lower(), name),
        *(_icon("chevron_right"), text),
    )


def _draw_node(row: Row, node: Node, base: str, editors: dict[int, str], day: date) -> str:
    symbol, error = _icon(ICONS.get(node.display_kind, "terminal")), ""
    if node.callee_id in editors:
        link = '<a href="{0}" target="_blank" title="{1}" aria-label="{1}">{2}</a>'
        symbol = format_html(link, editors[node.callee_id], "Open the workflow in a new tab", symbol)
    if node.error:
        error = format_html(
            '<button type="button" class="tp-exception" data-details="{}nodes/{}/exception/" '
            'aria-label="Exception of {}" title="Show the exception">{}</button>',
            *(base, node.pk, node.path, _icon("error")),
        )
    return format_html(
        NODE_ROW,
        key=row.key,
        look="tp-earlier" if node.is_superseded else "",
        status=_badge(node.display_status),
        depth=row.depth,
        fold=_draw_fold(row, f"Under {node.path}"),
        symbol=symbol,
        pk=node.pk,
        hint=f"{node.name} ({node.display_kind})",
        name=node.name,
        error=error,
        aside=_describe(row, node),
        step=node.step.lstrip(":"),
        loop=f"{node.iteration:,}"
        if node.iteration and not (node.is_replicate or node.kind == Kind.EXTERNAL)
        else "",
        attempt=node.attempt,
        started=format_clock(node.started_at, day),
        finished=format_clock(node.finished_at, day),
        duration="" if node.elapsed is None else format_duration(node.elapsed),
        received=f"{node.records.received:,}" if node.is_counted and not node.is_sql else "—",
        loaded=node.records.format_loaded() if node.is_counted else "—",
        path=node.path,
    )


def _describe(row: Row, node: Node) -> str:
    if row.tally and (total := node.loop_size) is not None:
        failures, retries = row.tally.failures, row.tally.retries
        begun = f"{node.iterations_started:,} of " if node.iterations_started < (node.iterations or 0) else ""
        return (
            f"{begun}{total:,} {node.iteration_noun}{pluralize(total)}, "
            f"{failures:,} failure{pluralize(failures)}, {retries:,} retr{pluralize(retries, 'y,ies')}"
        )
    if row.tally and node.has_reports:
        size, failures = row.tally.size, row.tally.failures
        again = f", attempt {node.attempt}" if node.previous_id else ""
        return f"{size:,} node{pluralize(size)}, {failures:,} failure{pluralize(failures)}{again}"
    if node.waits_for:
        return f"Waiting for {node.waits_for}"
    if node.previous_id:
        return f"{'retry' if node.is_automatic else 'restart'} of attempt {node.attempt - 1}"
    needs = f"depends on {', '.join(node.needs)}" if node.needs else ""
    return node.skip_reason or ("" if node.error else node.warning) or needs
