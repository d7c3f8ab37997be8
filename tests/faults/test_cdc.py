"""A stream under bank transfers, while its workers are killed and its source is restarted."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

import psycopg
import pytest
from django.db import connection

from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import ENDED_WELL
from apps.verification.models import DIFFERENCES
from benchmarks.soak.services import Service
from benchmarks.soak.site import query
from tests.faults.banks import BALANCES, MariaBank, PostgresBank
from tests.support import stack
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.running import wait_until_ended
from tests.support.waiting import wait_for

ROUNDS = int(os.environ.get("TOWPATH_TEST_CDC_ROUNDS", "1"))
SEED = int(os.environ.get("TOWPATH_TEST_CDC_SEED", "1"))
PATIENCE_SECONDS = 180
STREAM = """
    name: bank
    schedule: {every: 1s, enabled: true}
    steps:
      - id: bank
        replicate:
          from: {connection: bank}
          to: {connection: copies}
          changes: log
"""

pytestmark = pytest.mark.skipif(not stack.PRODUCTION, reason="runs with the production stack")


class Stream:
    """The workflow, its worker and its target, and the faults that they meet."""

    def __init__(self, bank, target, worker, api):
        self.bank, self.target, self.worker, self.api = bank, target, worker, api
        self.random = Random(SEED)
        self.unbalanced = []  # what the watcher has seen that must never be
        self.loads = Run.objects.exclude(scope="verify")

    def wait(self, condition, what):
        def check():
            assert not self.unbalanced
            return condition()

        return wait_for(check, timeout=PATIENCE_SECONDS, what=what)

    def aim(self):
        """Return the process of a node that is at work, at some moment of that work."""
        working = Node.objects.filter(status="running", lease_until__isnull=False, has_begun=True)

        def find():
            pids = (int(name.split(":")[1]) for name in working.values_list("worker", flat=True))
            return next(filter(self.worker.owns, pids), None)

        pid = self.wait(find, "a node at work")
        time.sleep(self.random.expovariate(20))
        return pid

    def kill_process(self):
        self.worker.kill_member(self.aim())

    def kill_worker(self):
        self.aim()
        self.worker.kill()
        self.worker.launch()
        self.worker.wait_until_ready()

    def restart_fast(self):
        self.aim()
        self.bank.restart(is_clean=True)

    def restart_immediately(self):
        self.aim()
        self.bank.restart(is_clean=False)

    def catch_up(self):
        """Wait until the target has a transfer that the source has not made yet."""
        transfers = self.bank.read_balances()[-1]
        self.wait(lambda: query(self.target, BALANCES)[0][-1] > transfers, "the target to catch up")

    def verify(self):
        run = Run.objects.get(pk=self.api.post("/api/v1/workflows/bank/verify/").json()["id"])
        wait_until_ended(run, timeout=PATIENCE_SECONDS)
        found = self.api.get(f"/api/v1/runs/{run.pk}/verification/").json()
        assert (len(found["tables"]), found["failed"]) == (4, [])
        assert [table for table in found["tables"] if any(table[name] for name in DIFFERENCES)] == []
        return found["tables"]

    @contextmanager
    def watching(self):
        """Yield all the balances that the target shows, from its first successful run on."""
        seen, ended = set(), threading.Event()

        def watch():
            try:
                self.wait(
                    lambda: self.loads.filter(status__in=ENDED_WELL).exists() or ended.is_set(), "a run"
                )
            finally:
                connection.close()
            with psycopg.connect(self.target, autocommit=True) as session:
                while not ended.wait(0.1):
                    seen.add(balances := session.execute(BALANCES).fetchone())
                    if len(set(balances[:4])) > 1:
                        self.unbalanced.append(balances)

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield seen
            finally:
                ended.set()
        watcher.result()


@pytest.fixture(params=[PostgresBank, *[MariaBank] * (ROUNDS > 1)])
def bank(request):
    with request.param().running() as bank:
        yield bank


@pytest.mark.timeout(600 * ROUNDS)
def test_the_targets_balances_always_agree(bank, portal_command, acme, tenant_admin, postgres_url):
    portal_command.env["TOWPATH_LEASE_SECONDS"] = "3"
    connect(acme, "bank", bank.url)
    connect(acme, "copies", postgres_url)
    worker = Service(portal_command, "worker", "worker", "--concurrency", 2)
    scheduler = Service(portal_command, "scheduler", "beat")
    stream = Stream(bank, postgres_url, worker, make_client(tenant_admin))
    worker.wait_until_ready()
    scheduler.wait_until_ready()
    deck = [stream.kill_process, stream.kill_worker, stream.restart_fast, stream.restart_immediately]

    with stream.watching() as seen:
        with bank.transferring():
            apply(acme, STREAM)
            if ROUNDS > 1:
                stream.random.choice(deck)()  # in the first load
            stream.wait(lambda: seen, "the first successful run")
            for number in range(ROUNDS):
                faults = [*deck, *[bank.lose_position] * (number == ROUNDS // 2)]
                for fault in stream.random.sample(faults, len(faults)):
                    fault()
                    if stream.random.random() < 0.5:  # Otherwise the next fault meets the recovery.
                        stream.catch_up()
                stream.catch_up()
                stream.verify()
        stream.wait(lambda: query(postgres_url, BALANCES)[0] == bank.read_balances(), "the last transfer")
        assert all(table["is_equal"] for table in stream.verify())

    assert not stream.unbalanced
    assert len(seen) > ROUNDS
    assert stream.loads.filter(status="warning").exists()  # of the lost position
    assert not Node.objects.filter(error_code="internal_error").values_list("trace")
    assert not any("Traceback (" in one.output for service in (worker, scheduler) for one in service.history)
    stream.api.post("/api/v1/workflows/bank/schedule/", {"enabled": False})
    stream.wait(lambda: stream.api.post("/api/v1/workflows/bank/archive/").status_code == 200, "archiving")
    stream.wait(lambda: not bank.list_leftovers(), "the slot to go")
