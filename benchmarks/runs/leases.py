"""Run many steps at once on PostgreSQL, and fail if any of them loses its lease.

Claims, heartbeats, the scheduler and finishing are Towpath's own. Only the steps are stand-ins: threads that
count and log once a second, since a process for each would not fit in a small machine's memory.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import threading
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from apps.ops.startup import set_up_django
from benchmarks.harness import print_table, stop_on_signals
from tests.support.servers import Postgres

PROCESSES = 4
STEPS_PER_RUN = 50
RUNS_PER_TENANT = 2
MAX_START_SECONDS = 300


@dataclass
class Report:
    steps: int
    start_seconds: float = math.nan  # until all had been claimed
    fewest_running: int = 0  # once all had been claimed
    oldest_renewal: float = 0  # in seconds
    succeeded: int = 0
    lost: int = 0
    deadlocks: int = 0

    @property
    def has_passed(self) -> bool:
        return self.fewest_running == self.succeeded == self.steps and not self.lost and not self.deadlocks


def hold_leases(steps: int, seconds: float) -> Report:
    # A step's thread has a connection only to claim and to finish, and its heartbeat has one throughout.
    with TemporaryDirectory() as home, Postgres(max_connections=2 * steps + 50).running() as postgres:
        os.environ.update(TOWPATH_HOME=home, DATABASE_URL=postgres.create_database(), REDIS_URL="")
        set_up_django()
        from django.db import connection

        _start_runs(steps, home)
        connection.close()
        context = multiprocessing.get_context("fork")
        is_over = context.Event()
        shares = [len(range(at, steps, PROCESSES)) for at in range(PROCESSES)]
        workers = [context.Process(target=_work, args=(share, is_over), daemon=True) for share in shares]
        for worker in workers:
            worker.start()
        report = _watch(steps, seconds)
        is_over.set()
        for worker in workers:
            worker.join()
        _count_outcomes(report)
        report.deadlocks = postgres.process.read_log().count("deadlock detected")
    return report


def _start_runs(steps: int, home: str) -> None:
    from apps.execution.actions.start import start_run
    from apps.ops import database
    from apps.permissions.members import command_line_member
    from apps.permissions.provision import create_tenant
    from apps.tenants.models import Tenant
    from apps.workflows.services import apply_workflow
    from tests.support.cast import connect

    database.migrate()
    for number, first in enumerate(range(0, steps, STEPS_PER_RUN)):
        if number % RUNS_PER_TENANT == 0:
            tenant = create_tenant(slug=f"tenant{number}", name=f"Tenant {number}")
            connect(tenant, "db", f"sqlite:///{home}/{tenant.slug}.db")
        step = {"needs": [], "sql": {"connection": "db", "run": "SELECT 1"}}
        ids = range(first, min(first + STEPS_PER_RUN, steps))
        source = json.dumps({"name": f"flow{number}", "steps": [{"id": f"s{at}", **step} for at in ids]})
        member = command_line_member(tenant)
        start_run(member=member, workflow=apply_workflow(member=member, source=source).workflow)
    Tenant.objects.update(max_running_nodes=STEPS_PER_RUN * RUNS_PER_TENANT)


def _work(count: int, is_over: Any) -> None:
    from django.db import connection

    from apps.engine.worker import steps
    from apps.execution.worker.dispatch import claim_node
    from apps.execution.worker.execute import work_on

    def stand_in(work: Any, attempt: Any) -> Any:
        attempt.portal.take_locks([])
        connection.close()
        while not is_over.is_set():
            time.sleep(1)
            attempt.monitor.check()
            attempt.monitor.counts.received += 1
            attempt.monitor.log("Still working.")
        return attempt.finish()

    threads: list[threading.Thread] = []
    with patch.object(steps, "run_step", stand_in):
        while len(threads) < count and not is_over.is_set():
            if node := claim_node("default"):
                threads.append(threading.Thread(target=work_on, args=[node]))
                threads[-1].start()
        for thread in threads:
            thread.join()


def _watch(steps: int, seconds: float) -> Report:
    """Be the scheduler, which takes back any lease that runs out."""
    from django.conf import settings
    from django.db.models import Count, Min

    from apps.core.db.locks import database_now
    from apps.execution.scheduler import tick
    from apps.nodes.models import Node

    report, started_at = Report(steps), time.monotonic()
    deadline = started_at + MAX_START_SECONDS
    counts: list[int] = []
    while time.monotonic() < deadline:
        tick()
        now = database_now()
        held = Node.objects.exclude(lease_until=None).aggregate(count=Count("pk"), until=Min("lease_until"))
        if held["until"]:
            age = settings.TOWPATH_LEASE_SECONDS - (held["until"] - now).total_seconds()
            report.oldest_renewal = max(report.oldest_renewal, age)
        if not counts:
            print(f"{held['count']} of {steps} steps are running.")
            if held["count"] == steps:
                report.start_seconds, deadline = time.monotonic() - started_at, time.monotonic() + seconds
        if counts or held["count"] == steps:
            counts.append(held["count"])
        time.sleep(0.5)
    report.fewest_running = min(counts, default=0)
    return report


def _count_outcomes(report: Report) -> None:
    from apps.nodes.models import Node

    report.succeeded = Node.objects.filter(status="success", attempt=1).count()
    report.lost = Node.objects.filter(error_code="worker_lost").count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=120, help="from when all are running")
    options = parser.parse_args()
    with redirect_stdout(sys.stderr):
        report = hold_leases(options.steps, options.seconds)
    header = ["steps", "fewest running", "succeeded", "leases lost", "deadlocks", "oldest renewal, s"]
    counts = (report.steps, report.fewest_running, report.succeeded, report.lost, report.deadlocks)
    times = (f"{report.oldest_renewal:.1f}", f"{report.start_seconds:.0f}")
    print_table([*header, "all claimed after, s"], [[*map(str, counts), *times]])
    sys.exit(not report.has_passed)


if __name__ == "__main__":
    stop_on_signals()
    main()
