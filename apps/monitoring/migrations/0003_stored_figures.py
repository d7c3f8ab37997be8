"""Work out the figures of stored runs. Only the rows whose figures change are written."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

from django.db import migrations
from django.db.models import F, OuterRef, Q, Subquery, Sum
from django.db.models.functions import Coalesce

SUCCEEDED = ("success", "warning")
CONTAINERS = ("group", "loop", "workflow", "handler")
AUDIT_DELAY = timedelta(seconds=10)  # A restart is audited a moment after it has queued its nodes.

SQL_STEPS = "nodes_node WHERE kind = 'sql' AND is_current AND received > 0"
SUM_FOR_RUNS = f"""
    UPDATE runs_run SET sql_received = sums.received, sql_loaded = sums.loaded
    FROM (
        SELECT run_id, sum(received) AS received, sum(loaded) AS loaded FROM {SQL_STEPS} GROUP BY run_id
    ) AS sums
    WHERE id = sums.run_id
"""
SUM_FOR_PARENTS = f"""
    WITH RECURSIVE below (node_id, received, loaded) AS (
        SELECT parent_id, received, loaded FROM {SQL_STEPS} AND parent_id IS NOT NULL
        UNION ALL
        SELECT parent_id, below.received, below.loaded FROM below JOIN nodes_node ON id = node_id
        WHERE parent_id IS NOT NULL
    )
    UPDATE nodes_node SET sql_received = sums.received, sql_loaded = sums.loaded
    FROM (
        SELECT node_id, sum(received) AS received, sum(loaded) AS loaded FROM below GROUP BY node_id
    ) AS sums
    WHERE id = sums.node_id
"""


def leave_out_pauses(apps: Any, schema_editor: Any) -> None:
    """Take the time between a run's end and its restart out of its duration, and of its parent nodes'."""
    restarts = defaultdict(list)
    events = apps.get_model("permissions", "AuditEvent").objects.filter(action="run.restart")
    for subject, at in events.values_list("subject", "at").iterator():
        if (number := subject.rpartition("#")[2]).isdecimal():
            restarts[int(number)].append(at)
    runs, nodes = apps.get_model("runs", "Run").objects, apps.get_model("nodes", "Node").objects
    for run, times in restarts.items():
        own = nodes.filter(run=run)
        reopened = set(own.filter(kind__in=CONTAINERS, attempt__gt=1).values_list("pk", flat=True))
        spans = defaultdict(list)  # by parent node, and under None for the run
        leaves = own.filter(~Q(kind__in=CONTAINERS) | Q(children=None)).order_by("queued_at")
        for ancestors, start, end in leaves.values_list("ancestors", "queued_at", "finished_at"):
            for holder in (None, *reopened.intersection(ancestors)):
                spans[holder].append((start, end))
        for holder, found in spans.items():
            _shift(nodes.filter(pk=holder) if holder else runs.filter(pk=run), found, times)


def _shift(row: Any, spans: list[Any], restarts: list[datetime]) -> None:
    times: Any = row.values_list("started_at", "finished_at").first() or (None, None)
    started_at, finished_at = times
    pause, busy_until = timedelta(), started_at
    for start, end in spans if started_at else ():
        if start > busy_until and any(busy_until <= at <= start + AUDIT_DELAY for at in restarts):
            pause += start - busy_until
        if end is None:
            break
        busy_until = max(busy_until, end)
    if pause:
        start = started_at + pause
        row.update(shifted_start=start, duration=finished_at and max(finished_at - start, timedelta()))


def mark_undone(apps: Any, schema_editor: Any) -> None:
    for run in list(apps.get_model("runs", "Run").objects.exclude(undone_in=[]).select_related("version")):
        if run.status in SUCCEEDED:
            run.undo_status = "undone" if run.undone_at else "partly_undone"
            run.save(update_fields=["undo_status"])
        own = run.nodes.exclude(context__has_key="parameters").exclude(loaded=0, deleted=0)
        loads = own.filter(status__in=SUCCEEDED, error_code="")
        for version, step in set(loads.values_list("version", "step")):
            routes = apps.get_model("workflows", "Version").objects.get(pk=version or run.version_id).routes
            connection, _, path = routes.get(step, {}).get("target", [None, None, None])
            if connection in run.undone_in and not path:
                loads.filter(version=version, step=step).update(undo_status="undone")
        _count_again(apps, run.pk)


def place_reloads(apps: Any, schema_editor: Any) -> None:
    """Give each run of Load again the tables of the node that rejected its rows, and then its source."""
    loads = apps.get_model("execution", "TableLoad")
    for run in list(apps.get_model("runs", "Run").objects.filter(scope="reload").order_by("pk")):
        tables = loads.objects.filter(node=run.reloads).values_list("identity", flat=True)
        nodes = run.nodes.filter(kind="copy", has_begun=True, table_loads=None)
        loads.objects.bulk_create([loads(node=node, identity=one) for node in nodes for one in tables])
        _count_again(apps, run.pk)


def _count_again(apps: Any, run: int) -> None:
    apps.get_model("execution", "RunChange").objects.create(consumer="rollups", run_id=run)


def skip_rows_of_external_jobs(apps: Any, schema_editor: Any) -> None:
    """Count the rows that another tool's job read and did not write as skipped, unless the job failed."""
    external = apps.get_model("workflows", "Workflow").objects.filter(version=None)
    uneven = {"workflow__in": external, "received__gt": F("loaded")}
    shares = apps.get_model("monitoring", "Share").objects
    shares.filter(**uneven, is_failure=False).update(skipped=F("received") - F("loaded"))
    same = {
        name: OuterRef(name) for name in ("workflow", "quarter", "type", "starter", "nested_types", "source")
    }
    sums = shares.filter(**same).values("workflow").annotate(sum=Sum("skipped")).values("sum")
    apps.get_model("monitoring", "Rollup").objects.filter(**uneven).update(
        skipped=Coalesce(Subquery(sums), 0)
    )


class Migration(migrations.Migration):
    dependencies = [
        ("execution", "0011_table_counts"),
        ("monitoring", "0002_undone_rows"),
        ("nodes", "0007_figures"),
        ("permissions", "0002_site_tokens"),
        ("runs", "0011_figures"),
    ]

    operations = [
        migrations.RunSQL([SUM_FOR_RUNS, SUM_FOR_PARENTS], migrations.RunSQL.noop),
        *(
            migrations.RunPython(step, migrations.RunPython.noop)
            for step in (leave_out_pauses, mark_undone, place_reloads, skip_rows_of_external_jobs)
        ),
    ]
