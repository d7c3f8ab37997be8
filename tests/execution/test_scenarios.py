"""What goes wrong at night, with real worker processes and a PostgreSQL target."""

import os
import signal
from pathlib import Path

import psycopg
import pytest

from apps.core.db.locks import lock_run
from apps.execution.actions.stop import stop_run
from apps.execution.worker import queue
from apps.locks.models import Lock
from tests.support.cast import connect, reload
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for

QUICK = {"TOWPATH_LEASE_SECONDS": 3, "TOWPATH_TICK_SECONDS": 0.1}


@pytest.fixture
def start_site(portal_command):
    """Starts a scheduler and a worker with short leases, side by side, and returns the worker."""

    def start_site(**env):
        scheduler = portal_command.start("beat", **QUICK)
        worker = portal_command.start("worker", "--concurrency", 2, **QUICK | env)
        scheduler.wait_until_ready()
        return worker.wait_until_ready()

    return start_site


def find_process(worker, run):
    """The id of the worker's process that holds the run's node."""
    pid = int(run.nodes.get(is_current=True).worker.rpartition(":")[2])
    assert pid in worker.members()
    return pid


def wait_for_status(run, status):
    wait_for(lambda: reload(run).status == status, what=status)
    return run


def list_attempts(run):
    return list(run.nodes.values_list("status", "error_code"))


def test_a_long_load_whose_message_comes_again_runs_once(depot, start_site):
    start_site()
    run = start(depot.add_writer("long"))
    session = depot.wait_for_session()
    first_lease = run.nodes.get().lease_until

    queue.wake_workers("default", 5)
    wait_for(lambda: (run.nodes.get().lease_until - first_lease).seconds >= QUICK["TOWPATH_LEASE_SECONDS"])

    assert depot.list_sessions("advisory") == [session]
    depot.open_gate()
    assert list_attempts(wait_until_ended(run)) == [("success", "")]
    assert depot.list_writers() == ["long"]


def test_a_run_stopped_while_workers_are_down_never_runs(depot, operator, start_worker):
    depot.open_gate()
    stopped = stop_run(member=operator, run=start(depot.add_writer("stopped")))
    later = start(depot.add_writer("later"))

    start_worker("--concurrency", 1)

    assert wait_until_ended(later).status == "success"
    assert (reload(stopped).status, reload(stopped).started_at) == ("cancelled", None)
    assert depot.list_writers() == ["later"]


def test_stop_ends_the_statement_before_the_run_is_cancelled(depot, operator, worker):
    run = start(depot.add_writer("sleeper", then="SELECT pg_sleep(30)"))
    depot.wait_for_session("PgSleep")
    assert Lock.objects.get().state == "held"

    assert stop_run(member=operator, run=run).status == "stopping"

    assert wait_until_ended(run, timeout=15).status == "cancelled"
    depot.database.execute("BEGIN; LOCK orders NOWAIT; COMMIT")  # fails while its transaction is open
    assert (depot.list_sessions("PgSleep"), depot.list_writers()) == ([], [])
    assert not Lock.objects.exists()


def test_a_timeout_ends_the_statement(depot, worker):
    run = start(depot.add_writer("sleeper", then="SELECT pg_sleep(30)", options="timeout: 2s"))

    run = wait_until_ended(run, timeout=20)

    assert (run.status, run.error_code) == ("failed", "timeout")
    assert (depot.list_sessions("PgSleep"), depot.list_writers()) == ([], [])
    assert not Lock.objects.exists()


def test_killing_the_worker_on_every_attempt_ends_the_run(depot, start_site):
    worker, sessions = start_site(), []
    run = start(depot.add_writer("doomed"))

    for _ in range(3):
        sessions.append(depot.wait_for_session(other_than=sessions))
        os.kill(find_process(worker, run), signal.SIGKILL)

    run = wait_until_ended(run)
    assert list_attempts(run) == [("error", "worker_lost")] * 3
    assert (run.status, "was lost" in run.error) == ("error", True)
    assert (depot.list_sessions("advisory"), depot.list_writers()) == ([], [])
    assert not Lock.objects.exists()


def test_a_frozen_worker_that_wakes_can_neither_commit_nor_report(depot, start_site):
    worker = start_site()
    run = start(depot.add_writer("once"))
    depot.wait_for_session()
    frozen = find_process(worker, run)
    # Frozen inside a transaction, it would keep SQLite's only write lock.
    with lock_run(run.tenant_id, run.pk):
        os.kill(frozen, signal.SIGSTOP)
        threads = list(Path(f"/proc/{frozen}/task").glob("*/status"))
        wait_for(lambda: all("(stopped)" in thread.read_text() for thread in threads))
    depot.open_gate()  # All that it has left to do is to commit.
    assert wait_until_ended(run).status == "success"
    record = list(run.nodes.values())

    os.kill(frozen, signal.SIGCONT)
    assert worker.stop() == 0  # which waits for the woken process to be done with its node

    assert list_attempts(run) == [("error", "worker_lost"), ("success", "")]
    assert (list(run.nodes.values()), reload(run).status) == (record, "success")
    assert depot.list_writers() == ["once"]


def test_the_next_waiter_starts_when_a_holder_dies_before_its_first_statement(depot, start_site):
    worker = start_site()
    depot.open_gate()
    wait_until_ended(start(depot.add_writer("earlier")))
    with psycopg.connect(depot.url) as obstacle:
        obstacle.execute("LOCK towpath_ledger")
        holder = start(depot.add_writer("holder"))
        depot.wait_for_session("relation")
        waiter = wait_for_status(start(depot.add_writer("waiter")), "waiting")
        os.kill(find_process(worker, holder), signal.SIGKILL)

    assert [wait_until_ended(run).status for run in (waiter, holder)] == ["success", "success"]
    assert depot.list_writers() == ["earlier", "waiter", "holder"]
    assert not Lock.objects.exists()


def test_every_name_of_a_table_shares_one_lock_in_order_of_arrival(acme, depot, worker):
    connect(acme, "twin", depot.url.replace("127.0.0.1", "localhost"))
    runs = [start(depot.add_writer("first"))]
    depot.wait_for_session()
    others = {"second": {"connection": "twin"}, "third": {"table": "public.orders"}, "fourth": {}}

    for name, table_options in others.items():
        runs.append(wait_for_status(start(depot.add_writer(name, **table_options)), "waiting"))

    assert len({lock.key for lock in Lock.objects.all()}) == 1
    depot.open_gate()
    assert {wait_until_ended(run).status for run in runs} == {"success"}
    assert depot.list_writers() == ["first", *others]


def test_a_worker_that_shuts_down_finishes_a_short_node_and_hands_back_a_long_one(depot, start_worker):
    worker = start_worker("--concurrency", 2, TOWPATH_SHUTDOWN_SECONDS=3)
    depot.database.execute("CREATE TABLE notes (writer text); SELECT pg_advisory_lock(8)")
    long = start(depot.add_writer("long"))
    session = depot.wait_for_session()
    short = start(depot.add_writer("short", table="notes", then="SELECT pg_advisory_xact_lock(8)"))
    depot.wait_for_session(other_than=[session])

    worker.signal(signal.SIGINT)
    wait_for(lambda: "Stopping." in worker.output)
    depot.database.execute("SELECT pg_advisory_unlock(8)")
    assert worker.popen.wait(timeout=60) == 0

    assert (reload(short).status, reload(long).status in ("queued", "running")) == ("success", True)
    assert long.nodes.get(is_current=True).status == "queued"
    assert depot.list_sessions("advisory") == []
    depot.open_gate()
    start_worker("--concurrency", 1)
    queue.wake_workers("default")  # as the scheduler would
    assert wait_until_ended(long).status == "success"
    assert depot.list_writers() == ["long"]
