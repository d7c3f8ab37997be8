"""What alerts, roll-ups, metrics and retention cost on a site with 1,000 workflows and a year of runs."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from apps.ops.startup import set_up_django
from benchmarks.harness import print_table, stop_on_signals
from tests.support.servers import Postgres

RUNS = 100_000
REPEATS = 20
EVENTS = 200


class Meter:
    """Counts queries, and the processor time that passes in transactions, while other writers may wait."""

    def __init__(self) -> None:
        self.queries, self.locked_seconds, self._last = 0, 0.0, time.process_time()

    def __call__(self, execute: Any, sql: str, parameters: Any, many: bool, context: Any) -> Any:
        try:
            return execute(sql, parameters, many, context)
        finally:
            now = time.process_time()
            is_first = sql.startswith("BEGIN") or "pg_advisory" in sql
            if context["connection"].in_atomic_block and not is_first:
                self.locked_seconds += now - self._last
            self.queries, self._last = self.queries + 1, now


def measure(name: str, work: Callable[[], object], repeats: int = 1) -> list[str]:
    from django.db import connection

    with connection.execute_wrapper(meter := Meter()):
        began, began_cpu = time.monotonic(), time.process_time()
        for _ in range(repeats):
            work()
        seconds = (time.process_time() - began_cpu, meter.locked_seconds, time.monotonic() - began)
    return [name, f"{meter.queries / repeats:,.0f}", *(f"{1000 * one / repeats:,.1f}" for one in seconds)]


def end_a_run_of_each_workflow() -> None:
    """One in fifty fails."""
    from django.utils import timezone

    from apps.execution.outbox import publish_end
    from apps.nodes.models import Node
    from apps.runs.models import Run
    from apps.workflows.models import Version, Workflow

    route = {"name": "load", "source": ["shop"], "target": ["warehouse", "d", None], "split": []}
    Version.objects.update(routes={"load": route})
    now = timezone.now()
    facts = {"started_at": now, "finished_at": now, "received": 50_000, "loaded": 50_000}
    for one in Workflow.objects.all():
        facts |= {"status": "success" if one.pk % 50 else "failed", "tenant_id": one.tenant_id}
        run = Run.objects.create(
            **facts, workflow=one, version_id=one.version_id, type_id=one.type_id, trigger="schedule"
        )
        Node.objects.create(**facts, run=run, version_id=one.version_id, step="load", kind="copy")
        publish_end(run.pk, run.status)


def measure_scheduler() -> Iterator[list[str]]:
    from django.db import transaction
    from django.utils import timezone

    from apps.alerts.overdue import check_overdue
    from apps.alerts.periodic import watch_for_alerts
    from apps.core import periodic
    from apps.execution.models import Consumer
    from apps.execution.outbox import find_pending
    from apps.monitoring.rollups import update_rollups

    def drain(consumer: Consumer, task: Callable[[], None]) -> None:
        while find_pending(consumer).exists():
            task()

    tasks = periodic.load_tasks()
    watch_for_alerts()
    yield measure("an idle tick", lambda: [task() for task in tasks], REPEATS)
    with transaction.atomic():
        end_a_run_of_each_workflow()
    yield measure("evaluating 1,000 runs for alerts", lambda: drain(Consumer.ALERTS, watch_for_alerts))
    yield measure("adding them to the roll-ups", lambda: drain(Consumer.ROLLUPS, update_rollups))
    yield measure("looking for late, long and missing runs", lambda: check_overdue(timezone.now()), REPEATS)


def measure_others() -> Iterator[list[str]]:
    from django.utils import timezone

    from apps.health.prometheus import HealthCollector
    from apps.interop.openlineage.intake import accept_event
    from apps.monitoring.prometheus import render_metrics
    from apps.ops.retention import work_on_retention
    from apps.permissions.members import command_line_member
    from apps.runs.models import Run
    from apps.tenants.models import Tenant
    from tests.support.openlineage import make_event

    def retain(days: int) -> None:
        Tenant.objects.update(keep_runs_days=days, retention_due_at=timezone.now())
        while Tenant.objects.filter(retention_due_at__lte=timezone.now()).exists():
            work_on_retention()

    yield measure("a scrape of /metrics", lambda: render_metrics(HealthCollector()), REPEATS)
    yield measure("retention, with nothing to remove", lambda: retain(400))
    before = Run.objects.count()
    _, *figures = measure("", lambda: retain(358))
    yield [f"retention, removing {before - Run.objects.count():,} runs", *figures]
    member = command_line_member(Tenant.objects.earliest("pk"))
    events = (make_event(f"task-{number}", "COMPLETE", parent="dag", rows=5) for number in range(EVENTS))
    yield measure("an OpenLineage event", lambda: accept_event(member, next(events)), EVENTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sqlite", action="store_true", help="in place of PostgreSQL")
    with ExitStack() as stack:
        is_sqlite = parser.parse_args().sqlite
        url = "" if is_sqlite else stack.enter_context(Postgres().running()).create_database()
        home = stack.enter_context(TemporaryDirectory(prefix="towpath-bench-"))
        os.environ.update(TOWPATH_HOME=home, DATABASE_URL=url, REDIS_URL="")
        set_up_django()
        from apps.ops import database
        from benchmarks.portal import history

        database.migrate()
        history.generate(RUNS)
        history.add_rollups()
        rows = [*measure_scheduler(), *measure_others()]
    print_table(["work", "queries", "processor, ms", "of that in transactions", "elapsed, ms"], rows)


if __name__ == "__main__":
    stop_on_signals()
    main()
