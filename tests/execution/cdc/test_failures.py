"""A log node that fails, waits, is stopped or loses its worker."""

import re
from contextlib import suppress
from datetime import timedelta

from django.utils import timezone

from apps.connections.endpoints import load_endpoints
from apps.engine.connectors import connect_database
from apps.engine.monitor import Monitor
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.stop import stop_run
from apps.execution.actions.undo import explain_no_undo
from apps.execution.worker import execute
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import recover_lost_nodes, sweep_leases
from apps.execution.worker.table_locks import take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from tests.execution.cdc.conftest import STREAM
from tests.execution.cdc.test_runs import CUSTOMERS, LOG, ORDERS
from tests.execution.replicate.test_run_page import read
from tests.support.cast import apply, connect, reload
from tests.support.running import Died, list_statuses, run_now, run_step, start, work_off

CHANGE = "UPDATE customers SET email = email || '.'; INSERT INTO orders SELECT max(id) + 1, 1, 1 FROM orders"


def test_a_failed_table_is_named_and_a_restart_applies_the_log_last(acme, shop, warehouse, editor):
    mirror = apply(acme, STREAM + "        retries: 1\n        retry_delay: 0s")
    run_now(mirror)
    shop.execute(CHANGE)
    warehouse.query("CREATE TRIGGER shut BEFORE INSERT ON orders BEGIN SELECT RAISE(ABORT, 'Shut'); END")

    run = run_now(mirror)

    assert (run.error_step, run.loaded, run.nodes.filter(path=LOG).count()) == (ORDERS, 0, 2)
    assert run.nodes.get(path="shop").outputs["failed_tables"] == ["public.orders"]
    page = (
        "Table “public.orders” failed .* Nothing from the log was applied.* 2 tables 1 failed 1 not applied"
    )
    assert re.search(page, read(editor, run))

    # A table whose first load fails holds up nothing.
    warehouse.query("DROP TRIGGER shut")
    shop.execute("CREATE TABLE notes (id int PRIMARY KEY)")
    warehouse.query("CREATE TABLE notes (id integer PRIMARY KEY)")
    warehouse.query("INSERT INTO notes VALUES (1)")
    restart_run(member=editor, run=run)
    work_off()
    assert "3 tables 1 failed 2 changed" in read(editor, run)

    shop.execute(CHANGE)
    apply(acme, STREAM + "          tables: {notes: {allow_overwrite: true, changes: compare}}")
    restart_run(member=editor, run=reload(run), newest=True)
    work_off()
    assert list_statuses(run) == dict.fromkeys(
        ["shop", LOG, ORDERS, CUSTOMERS, "shop[public.notes]"], "success"
    )
    assert run.nodes.latest("pk").is_log
    assert (reload(run).inserted, reload(run).updated, reload(run).deleted) == (2, 4, 1)
    assert "3 tables 3 changed" in read(editor, run)

    warehouse.query("DELETE FROM orders WHERE id = 1")
    restart_run(member=editor, run=reload(run), node=run.nodes.get(path=ORDERS, is_current=True), newest=True)
    work_off()
    assert (reload(run).status, reload(run).inserted) == ("success", 3)


def test_it_locks_only_changed_tables_keeps_its_turn_and_can_be_stopped(acme, shop, postgres_url, editor):
    connect(acme, "warehouse", postgres_url)
    mirror = apply(acme, STREAM)
    run_now(mirror)
    text = "{name: %s, steps: [{id: a, sql: {connection: warehouse, run: SELECT 1, writes: [orders]}}]}"
    start(apply(acme, text % "holder"))
    holder = claim_node("default")
    with connect_database(load_endpoints(acme.pk, ["warehouse"])["warehouse"], Monitor()) as target:
        take_locks(holder, [target.identify("orders")])
    shop.execute("DELETE FROM customers WHERE id = 2")
    assert run_now(mirror).deleted == 1

    shop.execute("DELETE FROM orders WHERE id = 1")
    run = run_now(mirror)
    assert "2 tables 2 waiting" in read(editor, run)
    stop_run(member=editor, run=run)
    assert list_statuses(run) == {"shop": "cancelled", LOG: "cancelled"}

    restart_run(member=editor, run=reload(run))
    work_off()
    later = run_now(apply(acme, text % "later"))
    shop.execute("UPDATE customers SET email = NULL")
    work_on(holder)
    work_off()
    assert (reload(run).status, reload(run).deleted, reload(run).updated) == ("success", 1, 1)
    assert run.nodes.get(path=ORDERS).finished_at < later.nodes.get().started_at


def lose_log_node(mirror, *, after_commit, unanswered=False):
    run = start(mirror)
    work_on(claim_node("default"))
    node = claim_node("default")

    def lock(tables):
        take_locks(node, tables)
        if not after_commit:
            raise Died

    with suppress(Died):
        run_step(node, lock)
    long_ago = timezone.now() - timedelta(hours=1)
    Node.objects.filter(pk=node.pk).update(lease_until=long_ago)
    sweep_leases()
    if unanswered:
        Node.objects.filter(pk=node.pk).update(lease_until=long_ago, lost_at=long_ago)
        sweep_leases()
    return reload(run)


def test_a_lost_workers_changes_are_recorded_once(acme, shop, warehouse, tenant_admin):
    mirror = apply(acme, STREAM + "    undo: 3")
    run_now(mirror)

    def check(run):
        work_off()
        tables = run.nodes.filter(kind="copy", table_loads__isnull=False).values_list("path", "loaded")
        assert (reload(run).loaded, sorted(tables)) == (3, [(CUSTOMERS, 2), (ORDERS, 1)])
        assert not Lock.objects.exists()

    for after_commit in (True, False):
        shop.execute(CHANGE)
        run = lose_log_node(mirror, after_commit=after_commit)
        recover_lost_nodes("default")
        check(run)

    shop.execute(CHANGE)
    run = lose_log_node(mirror, after_commit=True, unanswered=True)
    assert "is unknown" in explain_no_undo(tenant_admin, run)
    restart_run(member=tenant_admin, run=run)
    check(run)

    # The next run to write one of its tables finds out.
    shop.execute(CHANGE)
    run = lose_log_node(mirror, after_commit=True, unanswered=True)
    shop.execute(CHANGE)
    check(run_now(mirror))
    check(run)
    assert warehouse.query("SELECT count(*) FROM orders") == [(8,)]


def test_a_run_that_was_stopped_as_its_listing_ended_can_be_restarted(mirror, editor, monkeypatch):
    record = execute._record

    def stop_first(node, *arguments):
        monkeypatch.setattr(execute, "_record", record)
        stop_run(member=editor, run=node.run)
        record(node, *arguments)

    monkeypatch.setattr(execute, "_record", stop_first)
    run = run_now(mirror)
    assert (run.status, run.nodes.get().iterations) == ("cancelled", 2)

    restart_run(member=editor, run=run)
    work_off()

    assert (reload(run).status, reload(run).loaded) == ("success", 5)
