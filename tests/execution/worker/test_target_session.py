"""A step identifies its tables and writes them in one session, which never outlives the attempt."""

import json
from dataclasses import replace
from uuid import uuid4

import psycopg
import pytest

from apps.engine.definition.reset import WatermarkSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.job import Job, TargetSession
from apps.engine.steps import watermark
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.table_locks import take_locks
from tests.support.cast import apply, connect
from tests.support.running import run_step, start
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)
OTHERS = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""
STEPS = {
    "sql": {"connection": "db", "run": "INSERT INTO t VALUES (1)", "writes": "t"},
    "copy": {
        "from": {"connection": "db", "query": "SELECT 1 AS n"},
        "to": {"connection": "db", "table": "t"},
    },
}


@pytest.fixture
def target(acme, postgres_url):
    connect(acme, "db", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as target:
        target.execute("CREATE TABLE t (n int, writer int DEFAULT pg_backend_pid())")
        yield target


def start_step(tenant, name, kind):
    start(apply(tenant, json.dumps({"name": name, "steps": [{"id": "a", kind: STEPS[kind]}]})))
    return claim_node("default")


@pytest.mark.parametrize("kind", STEPS)
def test_the_session_that_identified_the_table_writes_it(acme, target, kind):
    node, identifiers = start_step(acme, "one", kind), []

    def lock(tables):
        identifiers.extend(target.execute(OTHERS))
        take_locks(node, tables)

    run_step(node, lock)

    [writer] = target.execute("SELECT writer FROM t")
    assert writer in identifiers
    wait_for(lambda: not target.execute(OTHERS).fetchall())


def test_the_session_is_closed_before_an_earlier_claim_is_settled(acme, target):
    node, identifiers = start_step(acme, "one", "sql"), []
    node.doubted_claims = [str(uuid4())]

    def lock(tables):
        identifiers.extend(target.execute(OTHERS))
        take_locks(node, tables)

    run_step(node, lock)

    [writer] = target.execute("SELECT writer FROM t")
    assert identifiers and writer not in identifiers
    wait_for(lambda: not target.execute(OTHERS).fetchall())


def test_a_step_that_waits_for_a_lock_holds_no_session(acme, target):
    holder = start_step(acme, "one", "sql")
    run_step(holder)
    waiter = start_step(acme, "two", "sql")

    work_on(waiter)

    waiter.refresh_from_db()
    assert waiter.status == "waiting"
    wait_for(lambda: not target.execute(OTHERS).fetchall())


def test_setting_a_watermark_opens_its_target_once(target, postgres_url):
    endpoint = replace(parse_url("db", postgres_url), access=Access(trusted=True))
    spec = WatermarkSpec(
        copy=STEPS["copy"] | {"incremental": {"column": "n"}}, stream="acme/one/a", value="5"
    )

    def expect_one_session():
        wait_for(lambda: len(target.execute(OTHERS).fetchall()) == 1)

    with TargetSession() as session:
        job = Job({"db": endpoint}, target_session=session, prepare_commit=expect_one_session)
        watermark.find_tables(spec, job)
        [mark] = watermark.run(spec, job).marks

    assert mark.after == "5"
