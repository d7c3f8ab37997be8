"""How quickly a run's page answers when the run has 100,000 nodes and its log 100,000 lines."""

from datetime import timedelta
from typing import Any

from benchmarks.harness import print_table
from benchmarks.portal.big_site import make_parser, open_big_site, sign_in, time_pages

NODES = 100_000
OTHER_RUNS = 20_000
SOURCE = """name: big
steps:
  - {id: each, for_each: {items: [1]}, sql: {connection: warehouse, run: SELECT 1}}
  - {id: finish, sql: {connection: warehouse, run: SELECT 1}}
"""


def add_big_run() -> tuple[Any, Any]:
    """A loop in which each iteration logs a line, and one in a thousand fails."""
    from django.db import connection
    from django.utils import timezone

    from apps.nodes.models import LogLine, Node
    from apps.runs.models import Run
    from apps.workflows.models import Version
    from benchmarks.portal.history import BIG_TENANT, insert_rows

    workflow = Run.objects.filter(tenant__slug=BIG_TENANT).latest("pk").workflow
    version = Version.objects.create(workflow=workflow, number=1000, source=SOURCE)
    end, took = timezone.now(), timedelta(hours=1)
    shared = {"tenant": workflow.tenant, "version": version, "status": "failed", "duration": took}
    shared |= {"queued_at": end - took, "started_at": end - took, "finished_at": end}
    shared |= {"error_step": "each[1000]", "error": "No such table."}
    run = Run.objects.create(workflow=workflow, type=workflow.type, trigger="api", **shared)
    loop = Node.objects.create(run=run, step="each", path="each", kind="loop", iterations=NODES, **shared)
    numbers = f"WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {NODES})"
    copied = ("ancestors", "queued_at", "started_at", "finished_at", "duration", "step")
    Node.objects.filter(pk=loop.pk).update(ancestors=[loop.pk])
    insert_rows(
        Node,
        f"({numbers} SELECT n FROM up) numbers, nodes_node WHERE id = {loop.pk} ORDER BY n",
        **{name: name for name in copied},
        **{name: f"{name}_id" for name in ("run", "tenant", "version")},
        parent="id",
        kind="'copy'",
        path="'each[' || n || ']'",
        iteration="n",
        loaded="10",
        status="CASE WHEN n % 1000 = 0 THEN 'failed' ELSE 'success' END",
        error="CASE WHEN n % 1000 = 0 THEN 'No such table.' ELSE '' END",
    )
    Node.objects.filter(pk=loop.pk).update(ancestors=[])
    insert_rows(
        LogLine,
        f"nodes_node WHERE parent_id = {loop.pk} ORDER BY id",
        run="run_id",
        node="id",
        at="finished_at",
        level="CASE WHEN error = '' THEN 20 ELSE 40 END",
        message="CASE WHEN error = '' THEN 'Loaded 10 rows of batch ' || iteration ELSE error END",
    )
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
    return run, loop


def measure(server: Any, repeats: int) -> list[list[str]]:
    from apps.runs.web.run_page import VIEWS
    from benchmarks.portal.history import ANALYST, BIG_TENANT

    run, loop = add_big_run()
    client, page = sign_in(server, ANALYST), f"/t/{BIG_TENANT}/runs/{run.pk}/"
    middle, newest = run.log.all()[NODES // 2], run.log.latest("pk")
    cases = {f"page, {view}": f"?view={view}" for view in VIEWS} | {
        "page with other runs": "?runs=1",
        "log, tail": f"log/?after={newest.pk - 10}",
        "log, earlier lines": f"log/?before={middle.pk}",
        "log, errors": "log/?level=error",
        "log, text found nowhere": "log/?q=nowhere",
        "log, one iteration": f"log/?node={middle.node_id}",
        "log, the whole loop": f"log/?node={loop.pk}",
    }
    return time_pages([(name, client, page + query) for name, query in cases.items()], repeats)


def main() -> None:
    options = make_parser(__doc__, can_keep=False).parse_args()
    with open_big_site(options, OTHER_RUNS) as server:
        rows = measure(server, options.repeats)
    print_table(["request", "median, ms", "p95, ms"], rows)


if __name__ == "__main__":
    main()
