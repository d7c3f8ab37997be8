"""Running tasks: the nodes that a worker holds at this moment."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import QuerySet
from django.utils.crypto import salted_hmac

from apps.nodes.metrics.flat import DEFERRED_FIELDS
from apps.nodes.models import Kind, Node
from apps.runs.status import Status

ACTIVITIES = {
    "extracting": "Extracting",
    "loading": "Loading",
    "sql": "SQL",
    "file": "File operation",
    "script": "Script",
}
ACTIVITIES_BY_KIND = {
    Kind.LOOP: "Listing items",
    "replicate": "Listing tables",
    Kind.LOG: "Reading the log",
    Kind.PROBE: "Checking for work",
}


@dataclass(frozen=True)
class Task:
    node: Node
    activity: str
    started_at: datetime | None
    elapsed: timedelta | None
    rows_per_second: int | None  # on average since it started
    worker: str


def find_running(nodes: QuerySet[Node]) -> QuerySet[Node]:
    # Leased nodes are few and have their own index. The subquery makes the database use it.
    held = Node.objects.filter(lease_until__isnull=False).order_by().values("pk")
    running = nodes.filter(pk__in=held).select_related("run", "tenant")
    return running.defer(*DEFERRED_FIELDS, "run__trace").order_by("id")


def describe_task(node: Node, *, show_host: bool) -> Task:
    elapsed, rows = node.elapsed, max(node.received, node.loaded)
    rate = round(rows / elapsed.total_seconds()) if rows and elapsed and elapsed > timedelta() else None
    if node.status == Status.STOPPING:
        activity = "Stopping"
    else:
        activity = ACTIVITIES.get(node.activity) or ACTIVITIES_BY_KIND.get(node.display_kind, "Starting")
    return Task(node, activity, node.started_at, elapsed, rate, name_worker(node.worker, show_host=show_host))


def name_worker(worker: str, *, show_host: bool) -> str:
    """Return the worker's name, or without `show_host` a stable alias, since the name includes the host."""
    if show_host or not worker:
        return worker
    return f"worker-{salted_hmac('worker alias', worker).hexdigest()[:6]}"
