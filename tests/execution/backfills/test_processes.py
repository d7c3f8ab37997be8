"""Back-fills with real workers, and with the real command."""

import json
import signal
import time

from apps.execution.backfills.service import Options, start_backfill
from apps.execution.scheduler import tick
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.support.backfills import march, read_status
from tests.support.cast import apply, reload
from tests.support.waiting import wait_for

# The 9th waits at the depot's gate, and the 20th fails after its first step has committed.
DAILY = """
    name: daily
    steps:
      - id: load
        sql:
          connection: depot
          run: >
            INSERT INTO orders (writer) VALUES (CAST(:run_date AS text));
            SELECT pg_advisory_xact_lock_shared(7) WHERE :run_date = '2024-03-09'
      - id: test
        sql: {connection: depot, run: "SELECT 1 / (:run_date - DATE '2024-03-20')"}
"""


def name_days(first, last):
    return [str(march(day)) for day in range(first, last + 1)]


def schedule_until(condition):
    """Be the scheduler. A tick on every poll would take the CPU from the worker."""
    wait_for(lambda: tick() or condition() or time.sleep(0.3), timeout=120)


def test_a_month_with_a_failed_day_and_a_killed_worker_is_there_once(
    acme, depot, start_worker, portal_command
):
    workflow, options = apply(acme, DAILY), Options(march(1), march(31), parallel=2)
    worker = start_worker("--concurrency", 1, TOWPATH_LEASE_SECONDS=2)
    backfill = start_backfill(member=command_line_member(acme), workflow=workflow, options=options)
    schedule_until(lambda: depot.list_sessions("advisory"))
    worker.kill()
    depot.open_gate()
    start_worker("--concurrency", 1)
    schedule_until(lambda: not reload(backfill).is_active)

    assert Node.objects.filter(error_code="worker_lost", run__for_date=march(9)).exists()
    assert [run.for_date for run in Run.objects.exclude(status="success")] == [march(20)]
    assert read_status(backfill) == "failed"

    apply(acme, DAILY.replace("2024-03-20", "2000-01-01"))
    printed = portal_command.run("backfill", "daily", "--tenant", "acme", "--retry", "--json")

    assert json.loads(printed.stdout)["counts"] == {"loaded": 31}
    assert sorted(depot.list_writers()) == name_days(1, 31)
    assert Run.objects.count() == 31


def test_the_command_needs_no_worker_and_stops_on_ctrl_c(acme, depot, portal_command):
    apply(acme, DAILY)
    first = portal_command.start(
        "backfill", "daily", "--tenant", "acme", "--from", march(8), "--to", march(11)
    )
    depot.wait_for_session()
    first.signal(signal.SIGINT)

    assert first.popen.wait(60) == 1
    assert "Cancelled. 1 loaded, 3 stopped." in first.output
    assert depot.list_writers() == name_days(8, 8)
