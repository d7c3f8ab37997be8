from datetime import timedelta

import psycopg
import pytest
from django.utils import timezone

from apps.engine.job import Table
from apps.execution.worker import recovery
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.table_locks import MustWait, take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from tests.support.cast import apply, connect, reload
from tests.support.running import start, wait_until_ended, work_off
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)

TRIVIAL = "name: trivial\nsteps: [{id: one, sql: {connection: db, run: SELECT 1}}]"


def expire_leases():
    Node.objects.filter(lease_until__isnull=False).update(lease_until=timezone.now() - timedelta(seconds=5))
    recovery.sweep_leases()


@pytest.fixture
def trivial(acme, globex, tmp_path):
    """The same workflow in each of two tenants."""
    for tenant in (acme, globex):
        connect(tenant, "db", f"sqlite:///{tmp_path}/{tenant.slug}.db")
    return apply(acme, TRIVIAL), apply(globex, TRIVIAL)


def test_a_node_is_claimed_once(prices):
    start(prices)

    assert claim_node("default") is not None
    assert claim_node("default") is None


def test_a_tenant_with_200_queued_nodes_delays_another_by_one_node(trivial):
    busy, quiet = trivial
    for _ in range(200):
        start(busy)
    running = claim_node("default")
    run = start(quiet)

    work_on(running)

    assert claim_node("default").run == run


def test_a_tenant_runs_no_more_than_its_cap(acme, trivial):
    acme.max_running_nodes = 2
    acme.save()
    for _ in range(3):
        start(trivial[0])

    first, second, third = (claim_node("default") for _ in range(3))
    assert (bool(second), third) == (True, None)

    work_on(first)
    assert claim_node("default") is not None


def test_a_node_whose_turn_at_a_table_has_come_goes_before_younger_nodes(trivial):
    runs = [start(trivial[0]) for _ in range(3)]
    holder, table = claim_node("default"), Table("t", "t")
    take_locks(holder, [table])
    with pytest.raises(MustWait):
        take_locks(claim_node("default"), [table])

    work_on(holder)

    assert claim_node("default").run == runs[1]


def test_a_worker_that_lost_its_claim_changes_nothing(prices, warehouse):
    run = start(prices)
    late = claim_node("default")
    expire_leases()
    work_off()

    warehouse.query("DELETE FROM prices")
    work_on(late)

    attempts = [(node.attempt, node.status, node.is_automatic) for node in run.nodes.all()]
    assert attempts == [(1, "error", False), (2, "success", True)]
    assert (reload(run).status, reload(run).loaded) == ("success", 3)
    assert warehouse.query("SELECT * FROM prices") == []


def test_losing_the_worker_again_and_again_ends_the_run(prices):
    run = start(prices)

    while claim_node("default"):
        expire_leases()

    assert (reload(run).status, reload(run).error_code) == ("error", "worker_lost")
    assert run.nodes.count() == recovery.MAX_LOSSES


def test_a_killed_workers_step_is_settled_and_runs_once(acme, postgres_url, start_worker, start_scheduler):
    connect(acme, "pg", postgres_url)
    # A sequence is not rolled back, so only the first attempt sleeps.
    workflow = apply(
        acme,
        """
        name: once
        steps:
          - id: prepare
            sql: {connection: pg, run: "CREATE TABLE t (a int); CREATE SEQUENCE tries"}
          - id: write
            sql:
              connection: pg
              writes: [t]
              run: INSERT INTO t VALUES (1); SELECT pg_sleep(60) WHERE nextval('tries') = 1
        """,
    )
    quick = {"TOWPATH_LEASE_SECONDS": 3, "TOWPATH_TICK_SECONDS": 0.2}
    doomed = start_worker(**quick)
    run = start(workflow)
    with psycopg.connect(postgres_url, autocommit=True) as target:
        wait_for(
            lambda: target.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'").rowcount, 30
        )

        doomed.kill()
        start_worker(**quick)
        start_scheduler(**quick)

        assert wait_until_ended(run).status == "success"
        assert target.execute("SELECT * FROM t").fetchall() == [(1,)]
    assert [node.error_code for node in run.nodes.filter(step="write")] == ["worker_lost", ""]
    assert not Lock.objects.exists()
