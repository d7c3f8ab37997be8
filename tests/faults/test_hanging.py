"""Servers that stop answering without hanging up."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import psycopg
import pytest
from django.db import connection

from apps.connections.endpoints import load_endpoints
from apps.engine import ledger
from apps.engine.connectors.mysql import session
from apps.engine.connectors.postgresql import connect as connect_module
from apps.engine.errors import StepError
from apps.engine.worker import handlers
from apps.execution.actions.stop import stop_run
from apps.execution.worker import rpc, rpc_previews
from apps.execution.worker.recovery import recover_lost_nodes
from apps.locks.models import Lock
from apps.permissions.members import command_line_member
from tests.faults.proxy import Proxy
from tests.support.cast import apply, connect, reload
from tests.support.running import lose_worker, run_now, start, work_off
from tests.support.waiting import wait_for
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
    "loses one connection in mid-read": {"after_bytes": MID_READ, "for_all": False},
}

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(connect_module, "CANCEL_SECONDS", 0.3)
    monkeypatch.setattr(session, "CANCEL_SECONDS", 0.3)


@pytest.fixture(params=["postgresql", "mysql", "http"])
def system(request):
    return request.param


@pytest.fixture
def proxy(request, acme, system):
    """A proxy in front of the connection `shop`."""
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
    """Assert that the step was not abandoned, which takes half a lease and kills its process."""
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

    proxy.restore()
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


@pytest.mark.parametrize("system", ["postgresql"])
def test_a_silent_target_is_asked_once_before_the_others_are_settled(
    acme, prices, proxy, monkeypatch, caplog
):
    monkeypatch.setattr(ledger, "SETTLE_SECONDS", 1)
    steps = [{"id": "ask", "sql": {"connection": "shop", "run": "SELECT 1"}}]
    workflow = apply(acme, json.dumps({"name": "ask", "steps": steps}))
    lose_worker(workflow, after_commit=True)
    lose_worker(workflow, after_commit=True)
    healthy, _ = lose_worker(prices, after_commit=True)
    proxy.stall()

    recover_lost_nodes("default")

    assert (reload(healthy).status, caplog.text.count("cannot be settled yet")) == ("success", 1)


def test_trying_a_silent_connection_gives_up(acme, proxy, monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, "describe", handlers.Handler(handlers.describe, 0.2))
    proxy.stall()

    with pytest.raises(rpc.Unanswered, match="shop did not answer within"):
        rpc_previews.try_connection(member=command_line_member(acme), connection=acme.connections.get())


@pytest.mark.parametrize("system", ["postgresql"])
def test_a_server_that_falls_silent_after_the_login_fails_the_step(
    acme, warehouse, system, proxy, monkeypatch
):
    monkeypatch.setattr(connect_module, "ANSWER_SECONDS", 0.2)
    proxy.stall_at(b"set_config")

    run = run_now(define(acme, system))

    assert (run.error_code, "said nothing for" in run.error) == ("connection_failed", True)


@pytest.mark.parametrize("system", ["postgresql"])
def test_a_writer_whose_target_falls_silent_is_settled_not_just_dropped(
    acme, operator, warehouse, proxy, settings
):
    """Only hanging up would leave its session in the target, with its locks."""
    settings.TOWPATH_LEASE_SECONDS = 2
    sql = {"connection": "shop", "run": "CREATE TABLE orders (id int); DO 'BEGIN END'", "writes": ["orders"]}
    run = start(apply(acme, json.dumps({"name": "orders", "steps": [{"id": "make", "sql": sql}]})))
    proxy.stall_at(b"DO\0")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work_in_thread)
        try:
            assert proxy.is_stalled.wait(30)
            stop_run(member=operator, run=run)
            wait_for(lambda: run.nodes.get().lost_at)
            recover_lost_nodes("default")
            with psycopg.connect(proxy.url) as shop:
                shop.execute("SET lock_timeout = '5s'; CREATE TABLE orders (id int)")
        finally:
            proxy.hang_up()

    assert (reload(run).status, Lock.objects.count()) == ("cancelled", 0)
