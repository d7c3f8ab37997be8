"""A line for each step that ends and, on a terminal, a live line for each one that is active."""

from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from apps.nodes.models import Node
from apps.runs.models import Run, Tracked
from apps.runs.status import Status
from apps.ui.formats import format_count, format_duration

COLOURS: dict[str, str] = {
    Status.SUCCESS: "green",
    Status.WARNING: "yellow",
    Status.FAILED: "red",
    Status.ERROR: "red",
}


class Progress:
    def __init__(self, *, stderr: bool) -> None:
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
        active = Table.grid(padding=(0, 1))
        for node in run.nodes.filter(parent=None).exclude(pk__in=self._ended):
            if not node.is_active:
                self._ended.add(node.pk)
                self._print_node(node)
            elif self._console.is_terminal:
                active.add_row(self._spinner, _describe(node.step, node, node.activity))
            elif node.status != Status.QUEUED and self._shown.get(node.pk) != node.status:
                self._shown[node.pk] = node.status
                self.say(f"{node.step}: {node.get_status_display()}")
        self._live.update(active, refresh=True)

    def summarise(self, run: Run) -> None:
        self._console.print(_describe(f"Run {run.pk} of {run.workflow}", run), style="bold")

    def _print_node(self, node: Node) -> None:
        self._console.print(_describe(node.step, node))
        for line in (node.error or node.warning or node.skip_reason).splitlines():
            self.say(f"  {line}")


def _describe(title: str, subject: Tracked, activity: str = "") -> Text:
    details = [activity] if activity else []
    if subject.received:
        counts = {"received": subject.received, "loaded": subject.loaded}
        counts |= {name: count for name in ("skipped", "failed") if (count := getattr(subject, name))}
        details += [f"{format_count(count)} {name}" for name, count in counts.items()]
    if subject.elapsed is not None:
        details.append(format_duration(subject.elapsed))
    status = (subject.get_status_display(), COLOURS.get(subject.status, ""))
    return Text.assemble(f"{title}: ", status, f" ({', '.join(details)})" if details else "")
