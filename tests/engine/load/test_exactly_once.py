import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from apps.engine import ledger
from apps.engine.connectors.postgresql import reader
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from tests.support.failures import StoppingMonitor, losing_the_answer

T = "2024-03-10 02:30:00"
DYING = """
import os, pickle, signal, sys
from apps.engine.connectors import connect
from apps.engine.job import Job
from apps.engine.steps import copy
spec, endpoints, claim, committed = pickle.load(sys.stdin.buffer)
system = type(connect(endpoints[spec.target_connection]))
commit = system.commit
system.commit = lambda self: (committed and commit(self), os.kill(os.getpid(), signal.SIGKILL))
copy.run(spec, Job(endpoints, claim, stream="acme/orders"))
"""


@pytest.mark.parametrize("committed", [False, True])
def test_a_process_killed_at_commit_loads_once(follow, store, steps, committed, pytestconfig):
    feed = follow(store, store)
    feed.add((1, T))
    given = pickle.dumps((feed.spec, steps.endpoints, steps.job.claim, committed))
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}

    died = subprocess.run([sys.executable, "-c", DYING], input=given, env=environment, check=False)

    assert died.returncode == -signal.SIGKILL
    assert ledger.settle(store.endpoint, steps.job.claim).outcome == ("done" if committed else "fenced")
    assert feed.run().loaded == (not committed)
    assert feed.ids == [1]


def proxy_until_commit(listener, endpoint, delivered):
    client, _ = listener.accept()
    with client, socket.create_connection((endpoint.host, endpoint.port)) as server:
        while ready := select.select([client, server], [], [], 20)[0]:
            data = ready[0].recv(65536)
            if not data or (ready[0] is client and b"COMMIT\0" in data):
                if delivered:
                    server.sendall(data)
                    server.recv(65536)
                return
            (server if ready[0] is client else client).sendall(data)


@pytest.mark.parametrize("delivered", [False, True])
def test_a_connection_dropped_during_commit_loads_once(
    follow, sqlite, postgres, steps, background, delivered
):
    sqlite.run("CREATE TABLE s (id int, at timestamp)")
    feed = follow(sqlite, postgres)
    feed.add((1, T))
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(CommitInDoubt):
        listener.settimeout(20)
        background(proxy_until_commit, listener, postgres.endpoint, delivered)
        port = listener.getsockname()[1]
        steps.endpoints["pg"] = replace(postgres.endpoint, port=port, options={"sslmode": "disable"})
        feed.run()
    steps.endpoints["pg"] = postgres.endpoint

    settlement = ledger.settle(postgres.endpoint, steps.job.claim)

    assert (settlement.outcome, len(settlement.result.marks)) == (("done", 1) if delivered else ("fenced", 0))
    feed.run()
    assert feed.ids == [1]


def test_of_two_attempts_that_read_one_watermark_one_commits(follow, postgres, sqlite):
    sqlite.run("CREATE TABLE s (id int, at timestamp)")
    feed = follow(sqlite, postgres)
    feed.run()
    feed.add((1, T))

    with pytest.raises(StepError, match="committed first"):
        feed.run(prepare_commit=feed.run)

    assert feed.ids == [1]


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_the_target_always_ends_equal_to_the_source(follow, store, steps, mode, monkeypatch):
    monkeypatch.setattr(reader, "MOMENT_SECONDS", 0)
    on_postgresql, merges = store.system == "postgresql", mode == "merge"
    store.run("DROP TABLE s; CREATE TABLE s (id int, at int, v int); CREATE TABLE gone (id int, at int)")
    deletions = {"table": "gone", "column": "at", "lookback": 3} if merges else None
    feed = follow(store, store, mode, column="at", lookback=3, deletions=deletions)
    keys, leaps = st.integers(0, 4), st.sampled_from([0, 0, 1, 50])

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            store.run(
                "DELETE FROM s; DELETE FROM gone; DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS towpath_ledger"
            )
            self.clock, self.late_ids, self.open = 10, count(100), []

        @rule(key=keys, leap=leaps, value=st.integers(0, 1))
        def write(self, key, leap, value):
            self.clock += leap
            old = f"DELETE FROM s WHERE id = {key};" if merges else ""
            store.run(f"{old} INSERT INTO s VALUES ({key}, {self.clock}, {value})")

        @precondition(lambda _: merges)
        @rule(key=keys, leap=leaps)
        def delete(self, key, leap):
            self.clock += leap
            store.run(f"DELETE FROM s WHERE id = {key}; INSERT INTO gone VALUES ({key}, {self.clock})")

        @rule(cursor=st.sampled_from(["{} - 3", "NULL"]))
        def write_late(self, cursor):
            store.run(f"INSERT INTO s VALUES ({next(self.late_ids)}, {cursor.format(self.clock)}, 0)")

        @precondition(lambda self: on_postgresql and len(self.open) < 2)
        @rule()
        def begin(self):
            self.open.append(store.connect())
            self.open[-1].execute(f"BEGIN; INSERT INTO s VALUES ({next(self.late_ids)}, {self.clock}, 0)")

        @precondition(lambda self: self.open)
        @rule()
        def commit(self):
            with self.open.pop(0) as connection:
                connection.execute("COMMIT")

        @rule()
        def run(self):
            if feed.has_work():
                feed.run()
            assert sorted(store.rows("SELECT * FROM t"), key=str) == sorted(
                store.rows("SELECT * FROM s"), key=str
            )

        @rule(checks=st.integers(0, 90))
        def fail(self, checks):
            with suppress(Stopped):
                feed.run(monitor=StoppingMonitor(checks))
                return
            assert ledger.settle(store.endpoint, steps.job.claim).outcome == "fenced"

        @rule(committed=st.booleans(), resets=st.booleans())
        def fail_at_commit(self, committed, resets):
            with losing_the_answer(store, committed=committed):
                feed.reset("t") if resets else feed.run()
            assert ledger.settle(store.endpoint, steps.job.claim).outcome == (
                "done" if committed else "fenced"
            )

        @rule(truncate=st.booleans())
        def reset(self, truncate):
            feed.reset(*["t"] * (truncate or not merges))

        def teardown(self):
            while self.open:
                self.commit()
            self.run()

    examples = {"postgresql": 4, "mysql": 2}.get(store.system, 12)
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=25))
