"""An incremental copy into a file is interrupted before each thing that it does to the store."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count

import pytest

from apps.engine import ledger
from apps.engine.connectors import find_connector
from apps.engine.errors import CommitInDoubt, StepError

STORES = ["folder", "s3", "sftp"]
everywhere = pytest.mark.parametrize("outbox", STORES, indirect=True)
# A server is slower, so unless this is set it is interrupted only around the commit, and in fewer ways.
THOROUGH = bool(os.environ.get("TOWPATH_TEST_THOROUGH"))


def pair(*usual):
    """Pair each store with each way to resume: with the claim settled first, or not."""
    every = [(store, settled) for store in STORES for settled in (True, False)]
    chosen = [case for case in every if THOROUGH or case[0] == "folder" or case in usual]
    return pytest.mark.parametrize(("outbox", "settled"), chosen, indirect=["outbox"])


def is_thorough(endpoint):
    return THOROUGH or endpoint.scheme == "file"


@pytest.fixture
def run(export, sqlite):
    sqlite.run("CREATE TABLE s (id INTEGER PRIMARY KEY); INSERT INTO s VALUES (0)")
    source = {"connection": sqlite.name, "table": "s"}
    return lambda job=None: export(source, "a.csv", job=job, incremental={"column": "id"})


def interrupt(patch, endpoint, step, action):
    calls, store = count(), find_connector(endpoint.scheme)

    def wrap(real):
        def call(*arguments):
            place = real.__name__, arguments[1].split("/")[1]
            is_decisive = place in (("put_if_absent", "claims"), ("move", "drafts"), ("remove", "drafts"))
            if (is_decisive or is_thorough(endpoint)) and next(calls) == step:
                action()
            return real(*arguments)

        return call

    for name in ("create", "put_if_absent", "move", "remove"):
        patch.setattr(store, name, wrap(getattr(store, name)))


def ids(outbox):
    return [int(line) for line in (outbox / "a.csv").read_text().split()[1:]]


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pair(("s3", True), ("sftp", True))
def test_rows_land_once_wherever_the_worker_is_killed(run, steps, sqlite, outbox, monkeypatch, settled):
    run()
    for step in count():
        sqlite.run(f"INSERT INTO s VALUES ({step + 1})")
        job = steps.prepare()
        if not (child := os.fork()):
            try:
                interrupt(monkeypatch, steps.endpoints["outbox"], step, lambda: os._exit(9))
                run(job)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if settled:
            done = ledger.settle(steps.endpoints["outbox"], job.claim).outcome == "done"
            assert ids(outbox) == list(range(step + 1 + done))
            assert not list(outbox.glob(".towpath/drafts/*"))
        run()
        assert ids(outbox) == list(range(step + 2))
        if status != 9:
            break
    assert status == 0
    assert step > (10 if is_thorough(steps.endpoints["outbox"]) else 1)


@pair(("s3", False))
def test_a_frozen_worker_changes_nothing_when_it_wakes(run, steps, sqlite, outbox, monkeypatch, settled):
    run()
    verdicts = []

    def carry_on_without_it():
        verdicts.append(settled and ledger.settle(steps.endpoints["outbox"], job.claim).outcome)
        run()

    for step in count():
        sqlite.run(f"INSERT INTO s VALUES ({step + 1})")
        job = steps.prepare()
        with monkeypatch.context() as patch, suppress(StepError, CommitInDoubt):
            interrupt(patch, steps.endpoints["outbox"], step, carry_on_without_it)
            run(job)
        assert ids(outbox) == list(range(step + 2))
        if len(verdicts) == step:
            break
        assert verdicts[-1] in (False, ledger.settle(steps.endpoints["outbox"], job.claim).outcome)
    assert step > (10 if is_thorough(steps.endpoints["outbox"]) else 1)


@everywhere
def test_a_claim_delivered_twice_writes_once(export, steps, outbox):
    export("id\n1\n", "a.csv")
    with pytest.raises(CommitInDoubt):
        export("id\n1\n", "a.csv", job=steps.job)
    assert ids(outbox) == [1]


@everywhere
def test_what_another_program_adds_meanwhile_is_not_lost(export, steps, outbox):
    export("id\n1\n", "a.csv")
    job = steps.prepare(prepare_commit=lambda: (outbox / "a.csv").write_text("id\n1\n7\n"))
    with pytest.raises(StepError, match="Another program changed"):
        export("id\n2\n", "a.csv", job=job)
    assert ids(outbox) == [1, 7]


@pytest.mark.parametrize("outbox", ["folder", "sftp"], indirect=True)
def test_cleanup_deletes_old_entries_but_keeps_fences_and_watermarks(run, export, steps, sqlite, outbox):
    def export_daily(day):
        export("id\n1\n", f"{day}.csv", job=replace(steps.prepare(), stream="acme/daily"))

    run()
    for day in range(4):
        export_daily(day)
    with pytest.raises(StepError):
        export("", "failed.csv")
    fence = steps.prepare()
    ledger.settle(steps.endpoints["outbox"], fence.claim)
    for path in outbox.glob(".towpath/**/*"):
        os.utime(path, (time.time() - 100 * 86_400,) * 2)

    export_daily(4)

    # The fence, the watermark's write, and the last two daily writes with the one that they follow.
    kept = [len(list(outbox.glob(f".towpath/{group}/*"))) for group in ("claims", "files", "open")]
    assert kept == [5, 1, 0]
    with pytest.raises(StepError, match="given up"):
        run(fence)
    sqlite.run("INSERT INTO s VALUES (1)")
    run()
    assert ids(outbox) == [0, 1]
