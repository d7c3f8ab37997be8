"""Print a line for each step that ends and, on a terminal, a live line for each active step.

A loop or a replicate step gets one line, however long it is. Inside it, only the first few failed
nodes get their own.
"""

from datetime import datetime
from typing import Self

from django.db.models import Q, QuerySet
from django.template.defaultfilters import pluralize
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from apps.core.formats import format_count, format_duration
from apps.nodes.metrics.replicated_tables import list_schema_changes, summarise_tables
from apps.nodes.models import REPEATS_TABLE_ERROR, Node
from apps.runs.models import Run, Scope, Tracked
from apps.runs.status import ACTIVE, ENDED_BADLY, LABELS, Status

MAX_LIVE_LINES = 12
MAX_LOOP_PROBLEMS = 10
MAX_SCHEMA_CHANGES = 10
COLOURS: dict[str, str] = {
    Status.SUCCESS: "green",
    Status.WARNING: "yellow",
    Status.FAILED: "red",
    Status.ERROR: "red",
}


class Progress:
    def __init__(self, *, stderr: bool, since: datetime | None = None) -> None:
        """Nodes that had ended by `since` are left out."""
        self._since = since
        self._loop_problems = 0
        self._table_errors: set[str] = set()  # those that have been printed
        self._console = Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._spinner = Spinner("dots")
        self._shown: dict[int, str] = {}  # by node, the last status that got a line
        self._ended: set[int] = set()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
            # A second Ctrl-C leaves no time to bring a hidden cursor back.
            self._console.show_cursor(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, message: str) -> None:
        self._console.print(message)

    def show(self, run: Run) -> None:
        nodes = run.nodes.defer("trace", "outputs")
        if self._since:
            nodes = nodes.exclude(finished_at__lte=self._since)
        # Only what is inside a loop has a bracket in its path.
        in_loop = Q(path__contains="[")
        ended = nodes.exclude(status__in=ACTIVE).exclude(pk__in=self._ended).order_by("pk")
        room = MAX_LOOP_PROBLEMS - self._loop_problems
        problems = list(
            ended.filter(in_loop, ~REPEATS_TABLE_ERROR, status__in=ENDED_BADLY, children=None)[:room]
        )
        self._loop_problems += len(problems)
        for node in sorted([*problems, *ended.exclude(in_loop)], key=_order_by_end):
            self._ended.add(node.pk)
            self._print_node(node, is_verify=run.scope == Scope.VERIFY)
        if problems and self._loop_problems == MAX_LOOP_PROBLEMS:
            where = "of tables" if problems[-1].is_table else "inside loops"
            self.say(f"Any further failures {where} are on the run's page.")

        active = Table.grid(padding=(0, 1))
        begun = nodes.filter(status__in=set(ACTIVE) - {Status.QUEUED})
        if self._console.is_terminal:
            for node in begun[:MAX_LIVE_LINES]:
                active.add_row(self._spinner, _describe(node.path, node, node.activity))
        else:
            for node in begun.exclude(in_loop):
                if self._shown.get(node.pk) != node.status:
                    self._shown[node.pk] = node.status
                    self.say(f"{node.path}: {node.get_status_display()}")
        self._live.update(active, refresh=True)

    def print_summary(self, run: Run) -> None:
        self._console.print(_describe(f"Run {run.pk} of {run.workflow}", run), style="bold")
        if run.purpose:
            self.say(run.purpose)

    def _print_node(self, node: Node, *, is_verify: bool) -> None:
        notes = [f"attempt {node.attempt}"] if node.attempt > 1 else []
        if node.iterations is not None and node.is_replicate:
            notes.append(_summarise_step(node, is_verify=is_verify))
        elif node.iterations is not None:
            notes.append(f"{format_count(node.iterations)} iterations")
        self._console.print(_describe(node.path, node, ", ".join(notes)))
        message = node.error or node.warning or node.skip_reason
        if node.is_table or node.is_log:
            self._table_errors.add(node.error)
        elif node.is_replicate and any(message.endswith(error) for error in self._table_errors if error):
            message = ""  # The step's error only repeats a table's.
        for line in message.splitlines():
            self.say(f"  {line}")
        if node.is_replicate and not node.iteration:
            self._print_schema_changes(node, message)

    def _print_schema_changes(self, step: Node, printed: str) -> None:
        changes = [one for one in list_schema_changes(_find_with_tables(step)) if one.message not in printed]
        for change in changes[:MAX_SCHEMA_CHANGES]:
            self.say(f"  {change.message}")
        if more := len(changes[MAX_SCHEMA_CHANGES:]):
            self.say(f"  The run's page has {format_count(more)} more schema change{pluralize(more)}.")


def _find_with_tables(step: Node) -> QuerySet[Node]:
    return Node.objects.filter(Q(pk=step.pk) | Q(parent=step), run=step.run_id)


def _summarise_step(step: Node, *, is_verify: bool) -> str:
    summary = summarise_tables(_find_with_tables(step))
    total = f"{format_count(summary.total)} table{pluralize(summary.total)}"
    if is_verify:  # "Unchanged" would read as equal. The report that follows has the outcomes.
        return total
    counts = {str(outcome.label).lower(): count for outcome, count in summary.outcomes.items()}
    counts["not started"] = summary.not_started
    outcomes = ", ".join(f"{format_count(count)} {name}" for name, count in counts.items() if count)
    return f"{total}: {outcomes}".removesuffix(": ")


def _order_by_end(node: Node) -> tuple[datetime, int, int]:
    """Return a sort key by end time. Among nodes that end together, children come before parents."""
    return node.finished_at or node.queued_at, -node.depth, node.pk


def _describe(title: str, subject: Tracked, activity: str = "") -> Text:
    details = [activity] if activity else []
    if isinstance(subject, Node) and subject.is_replicate:
        changes = {name: getattr(subject, name) for name in ("inserted", "updated", "deleted")}
        changes["rejected"] = subject.failed
        rows = ", ".join(f"{format_count(count)} {name}" for name, count in changes.items() if count)
        details = ["; ".join([*details, f"rows: {rows}"])] if rows else details
    elif subject.received or subject.deleted:
        records = subject.records
        details += [f"{format_count(records.received)} received"] if records.received else []
        details += [records.describe()] if records.received or records.sql_rows else []
        details += [f"{format_count(subject.deleted)} deleted"] if subject.deleted else []
    if subject.elapsed is not None:
        details.append(format_duration(subject.elapsed))
    status = (LABELS[subject.display_status], COLOURS.get(subject.display_status, ""))
    return Text.assemble(f"{title}: ", status, f" ({', '.join(details)})" if details else "")
