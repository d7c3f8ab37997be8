"""What a run shows and stores of the tables that follow a log, and what it costs."""

import re
from contextlib import closing
from dataclasses import astuple

from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.engine.connection_pool import ConnectionPool
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.test_run import start_test_run
from apps.execution.actions.undo import undo_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.monitoring.lineage import find_loads
from apps.nodes.models import LoopChunk
from apps.ops.cli.progress import Progress
from apps.runs.models import Run
from apps.runs.status import Status
from apps.verification.models import SchemaChange
from tests.execution.cdc.conftest import STREAM
from tests.execution.replicate.test_run_page import read
from tests.monitoring.test_agreement import check_dashboard
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.running import list_statuses, run_now, start, work_off
from tests.support.verification import verify

LOG, ORDERS, CUSTOMERS = "shop[change log]", "shop[public.orders]", "shop[public.customers]"


def test_changed_tables_show_as_if_they_had_loaded_alone(
    acme, shop, warehouse, tenant_admin, capsys, answered
):
    mirror = apply(acme, STREAM + "    undo: 3")
    first = start(mirror)
    for _ in range(3):
        work_on(claim_node("default"))
    shop.execute("INSERT INTO orders VALUES (4, 1, 1)")
    work_off()
    orders = first.nodes.get(path=ORDERS)
    assert (orders.received, orders.inserted, reload(first).received, reload(first).loaded) == (4, 4, 6, 6)

    shop.execute("DELETE FROM orders WHERE id = 1; ALTER TABLE orders ADD note text")
    run = run_now(mirror)

    assert list_statuses(run) == dict.fromkeys(["shop", LOG, ORDERS], "success")
    outputs = {"tables": 2, "changed_tables": ["public.orders"], "failed_tables": []}
    assert (run.deleted, run.nodes.get(path="shop").outputs) == (1, outputs)
    change = SchemaChange.objects.get(run=run)
    loads = find_loads(tenant_admin, change.identity)
    assert list(loads.values_list("path", "loaded", "deleted")) == [(ORDERS, 4, 0), (ORDERS, 0, 1)]
    assert re.search("2 tables 1 changed 1 unchanged .* 1 schema change", read(tenant_admin, run))
    listed = make_client(tenant_admin).get(f"/api/v1/runs/{run.pk}/tables/").json()["results"]
    assert [(one["table"], one["outcome"]) for one in listed] == [("public.orders", "changed")]
    Progress(stderr=False).show(run)
    assert "(2 tables: 1 changed, 1 unchanged; rows: 1 deleted" in capsys.readouterr().out

    quiet = run_now(mirror)
    assert quiet.status == Status.NO_WORK
    assert "2 tables 2 unchanged" in read(tenant_admin, quiet)

    undo_run(member=tenant_admin, run=run, foreground=False)
    work_off()
    assert warehouse.query("SELECT count(*) FROM orders") == [(4,)]
    assert reload(run).display_status == run.nodes.get(path=ORDERS).display_status == "undone"
    records = {one.pk: [*astuple(reload(one).records)[:4]] for one in (first, run)}
    assert check_dashboard(tenant_admin, "") == records


def test_each_table_keeps_its_rejected_rows_and_loads_them_again(acme, shop, warehouse, editor):
    options = """\
          max_error_percent: 100
          tables:
            orders: {cast: {note: integer}}
            customers: {cast: {note: integer}, diagnostics: false}
    """
    shop.execute("ALTER TABLE orders ADD note text; ALTER TABLE customers ADD note text")
    mirror = apply(acme, STREAM + options)
    run_now(mirror)
    shop.execute("UPDATE orders SET note = 'x' WHERE id < 3; UPDATE customers SET note = 'y' WHERE id = 1")

    run = run_now(mirror)

    assert list_statuses(run) == {"shop": "warning", LOG: "success", ORDERS: "warning", CUSTOMERS: "warning"}
    parts = {part.node.path: (part.rows, bool(part.file)) for part in run.reject_parts.all()}
    assert (run.failed, parts) == (3, {ORDERS: (2, True), CUSTOMERS: (1, False)})

    # Only a full comparison finds the row that the copy has lost. The other table keeps its place in the log.
    shop.execute("UPDATE orders SET note = '1' WHERE id < 3; UPDATE customers SET note = '2' WHERE id = 1")
    warehouse.query("DELETE FROM orders WHERE id = 3")
    warehouse.query("DELETE FROM customers WHERE id = 2")
    again = reload_rejects(member=editor, node=run.nodes.get(path=ORDERS))
    work_off()

    assert list_statuses(again) == dict.fromkeys(["shop", LOG, ORDERS, CUSTOMERS], "success")
    assert warehouse.query("SELECT id, note FROM orders ORDER BY id") == [(1, 1), (2, 1), (3, None)]
    assert warehouse.query("SELECT id, note FROM customers") == [(1, 2)]


def test_a_run_costs_the_same_however_many_tables_are_unchanged_or_gone(acme, shop, warehouse, viewer):
    mirror = apply(acme, STREAM.replace("connection: shop", "connection: shop, tables: ['*', 'none_*']"))

    def measure(change):
        shop.execute(change)
        run = start(mirror)
        Run.objects.filter(pk=run.pk).update(is_poll=True)
        with CaptureQueriesContext(connection) as captured, closing(ConnectionPool()) as pool:
            work_on(claim_node("default"), pool=pool)
            assert len(pool) == 1, "The listing keeps its connection for the log node."
            work_on(claim_node("default"), pool=pool)
        statements = [one["sql"] for one in captured if one["sql"].split()[0] not in ("BEGIN", "COMMIT")]
        assert not [one for one in statements if re.match('INSERT INTO "workflows_tablelist', one)]
        assert not LoopChunk.objects.filter(node__run=run).exists()
        assert "customers" not in str(list(run.nodes.values_list("context", "outputs")))
        assert run.log.count() <= 8
        return reload(run).status, len(statements)

    def measure_both():
        return [measure("UPDATE orders SET total = total + 1"), measure("SELECT")]

    assert run_now(mirror).warning == "shop: No table in connection shop matches none_*."
    (busy, writing), (quiet, polling) = few = measure_both()
    assert (busy, quiet) == (Status.SUCCESS, Status.NO_WORK)
    assert writing <= 95
    assert polling <= 75

    shop.execute("; ".join(f"CREATE TABLE t{number} (id int PRIMARY KEY)" for number in range(4)))
    run_now(mirror)
    shop.execute("DROP TABLE t0")
    assert run_now(mirror).status == Status.WARNING
    assert measure_both() == few
    assert "6 tables 1 gone from the source 5 unchanged" in read(viewer, mirror.runs.latest("pk"))


def test_a_step_in_a_nested_loop_is_tested_verified_and_repaired(acme, shop, warehouse, editor):
    inner = """
        name: inner
        steps:
          - id: each
            for_each: {items: [a], as: side}
            steps:
              - id: shop
                replicate:
                  from: {connection: shop}
                  to: {connection: warehouse, prefix: "{{ side }}_"}
                  tables: {orders: {changes: log}}
    """
    apply(acme, inner)
    outer = apply(acme, "{name: outer, steps: [{id: call, workflow: {name: inner}}]}")
    test = start_test_run(member=editor, workflow=outer, source=outer.version.source)
    work_off()
    slots = shop.execute("SELECT FROM pg_replication_slots WHERE database = current_database()").fetchall()
    assert (reload(test).status, reload(test).loaded, slots) == (Status.SUCCESS, 5, [])

    run_now(outer)
    shop.execute("UPDATE orders SET total = 0 WHERE id = 1")
    run = run_now(outer)
    leaves = run.nodes.filter(is_replicate=True).exclude(iteration=None).values_list("path", "received")
    assert list(leaves) == [
        (f"call/each[1]/{path}", rows) for path, rows in [(CUSTOMERS, 2), (LOG, 0), (ORDERS, 1)]
    ]

    warehouse.query("DELETE FROM a_orders WHERE id = 2")
    assert verify(outer).status == Status.WARNING
    assert verify(outer, repair=True, tables=["a_orders"]).inserted == 1
    assert outer.runs.latest("pk").status == Status.SUCCESS


def test_only_the_tables_that_the_log_changed_have_new_data(acme, shop, warehouse):
    mirror = apply(acme, STREAM)
    first = run_now(mirror)
    shop.execute("INSERT INTO orders SELECT max(id) + 1, 1, 1 FROM orders")

    run = run_now(mirror)

    assert run.new_data_at > first.new_data_at
    assert set(run.nodes.exclude(new_data_at=None).values_list("path", flat=True)) == {"shop", ORDERS}
