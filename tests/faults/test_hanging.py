"""Servers that stop answering without hanging up."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from django.db import connection

from apps.connections.endpoints import load_endpoints
from apps.engine import ledger
from apps.engine.connectors.mysql import session
from apps.engine.connectors.postgresql import dialling
from apps.engine.errors import StepError
from apps.execution import errands, questions
from apps.execution.stopping import stop_run
from apps.locks.models import Lock
from apps.permissions.members import command_line_member
from tests.faults.proxy import Proxy
from tests.support.cast import apply, connect, reload
from tests.support.running import run_now, start, work_off
from tests.support.web import serve_pages

ROWS = 500
QUERIES = {
    "postgresql": f"SELECT n AS id, repeat('x', 400) AS note FROM generate_series(1, {ROWS}) n",
    "mysql": f"SELECT seq AS id, repeat('x', 400) AS note FROM seq_1_to_{ROWS}",
}
MID_READ = 50_000
STALLS = {
    "never answers": {},
    "freezes in mid-read": {"after_bytes": MID_READ},
    "loses one line in mid-read": {"after_bytes": MID_READ, "for_all": False},
}

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(dialling, "CANCEL_SECONDS", 0.3)
    monkeypatch.setattr(session, "CANCEL_SECONDS", 0.3)


@pytest.fixture(params=["postgresql", "mysql", "http"])
def system(request):
    return request.param


@pytest.fixture
def proxy(request, acme, system):
    """It stands before the connection `shop`."""
    with serve_pages() as service:
        service.answer = lambda query: [{"id": n, "note": "x" * 400} for n in range(ROWS)]
        maker = {"postgresql": "make_postgres_database", "mysql": "make_mysql_database"}.get(system)
        with Proxy(request.getfixturevalue(maker)() if maker else service.url) as proxy:
            connect(acme, "shop", proxy.url)
            yield proxy


def define(tenant, system, *, timeout="1h", **more):
    source = {"query": QUERIES[system]} if system in QUERIES else {"path": "orders"}
    target = {"connection": "warehouse", "table": "orders", "mode": "merge", "key": ["id"]}
    copy = {"from": {"connection": "shop", **source}, "to": target, **more}
    steps = [{"id": "load", "timeout": timeout, "copy": copy}]
    return apply(tenant, json.dumps({"name": "orders", "steps": steps}))


def work_in_thread():
    try:
        work_off()
    finally:
        connection.close()


def assert_ended_by_itself(run):
    """Not by being given up, which takes half a lease and costs the worker its process."""
    assert [(node.lost_at, node.lease_until) for node in run.nodes.all()] == [(None, None)]
    assert not Lock.objects.exists()


def test_stop_ends_a_run_whose_source_hangs(acme, operator, warehouse, system, proxy):
    workflow = define(acme, system)
    for how, stall in STALLS.items():
        proxy.is_stalled.clear()
        proxy.stall(**stall)
        run = start(workflow)
        with ThreadPoolExecutor(1) as thread:
            worker = thread.submit(work_in_thread)
            assert proxy.is_stalled.wait(30), how
            stop_run(member=operator, run=run)
            worker.result()
        assert reload(run).status == "cancelled", how
        assert_ended_by_itself(run)

    proxy.mend()
    assert run_now(workflow).inserted == ROWS


def test_the_timeout_ends_a_run_whose_source_hangs(acme, warehouse, system, proxy):
    proxy.stall(after_bytes=MID_READ)

    run = run_now(define(acme, system, timeout="1s"))

    assert (run.status, run.error_code) == ("failed", "timeout")
    assert_ended_by_itself(run)


@pytest.mark.parametrize("system", ["postgresql"])
def test_the_timeout_also_ends_the_check_for_work(acme, warehouse, system, proxy):
    assert run_now(define(acme, system, incremental={"column": "id"})).loaded == ROWS
    proxy.stall(after_bytes=MID_READ)

    run = run_now(define(acme, system, timeout="1s", incremental={"column": "id"}))

    assert (run.status, run.error_code) == ("failed", "timeout")
    assert_ended_by_itself(run)


@pytest.mark.parametrize("system", ["postgresql"])
@pytest.mark.parametrize("after_bytes", [0, 900])
def test_a_silent_target_does_not_hold_the_process_that_settles(acme, proxy, after_bytes, monkeypatch):
    monkeypatch.setattr(ledger, "SETTLE_SECONDS", 0.5)
    proxy.stall(after_bytes=after_bytes)

    with pytest.raises(StepError, match="shop did not answer within"):
        ledger.settle(load_endpoints(acme.pk, ["shop"])["shop"], uuid4())


def test_trying_a_silent_connection_gives_up(acme, proxy, monkeypatch):
    monkeypatch.setattr(errands, "ANSWER_SECONDS", 0.2)
    proxy.stall()

    with pytest.raises(errands.Unanswered, match="shop did not answer within"):
        questions.try_connection(member=command_line_member(acme), connection=acme.connections.get())
