import pytest
from django.core.exceptions import PermissionDenied
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.core.errors import Refused
from apps.execution.actions.delete import delete_run
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.service import explain_no_restart
from apps.execution.actions.set_range import start_range
from apps.execution.actions.undo import explain_no_undo, preview_undo, undo_run
from apps.execution.models import TableLoad
from apps.execution.worker import rpc
from apps.permissions.actions import Action
from tests.permissions.test_hidden import join_as
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.running import run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

UNDOABLE = LOAD_ORDERS.replace("    steps:", "    undo: 2\n    steps:")


@pytest.fixture
def orders(acme, shop, warehouse, monkeypatch):
    monkeypatch.setattr(rpc, "_send", rpc._answer)  # This process is the worker.
    return apply(acme, UNDOABLE)


def undo(member, run):
    undoing = undo_run(member=member, run=run)
    work_off()
    return reload(undoing)


def test_runs_are_undone_newest_first_and_then_there_is_work(orders, shop, warehouse, editor):
    first = run_now(orders)
    shop.sell(4)
    second = run_now(orders)
    with pytest.raises(Refused, match=f"by run {second.pk}"):
        undo(editor, first)

    assert undo(editor, second).deleted == 1
    assert (list_loaded(warehouse), orders.watermarks.get().value) == ([1, 2, 3], "3")
    assert "undone" in explain_no_restart(editor, reload(second))
    with pytest.raises(Refused, match="already"):
        undo(editor, reload(second))

    undo(editor, first)
    assert (list_loaded(warehouse), orders.watermarks.count()) == ([], 0)
    assert run_now(orders).loaded == 4


def test_an_undo_needs_the_permission_and_an_idle_workflow(orders, operator, editor):
    run = run_now(orders)
    with pytest.raises(PermissionDenied):
        undo(operator, run)
    start(orders)
    with pytest.raises(Refused, match="still active"):
        undo(editor, run)


def test_a_refusal_advises_undoing_a_later_run_only_to_whoever_can(acme, orders, tenant_admin):
    run = run_now(orders)
    twin = run_now(apply(acme, UNDOABLE.replace("name: orders", "name: twin\n    type: export")))
    lake_only = join_as(tenant_admin, {"lake": Action.values})

    assert explain_no_undo(tenant_admin, run).endswith(f"by run {twin.pk}. Undo that run first.")
    assert explain_no_undo(lake_only, run).endswith(
        "by another run. Ask a tenant admin to undo that run first."
    )


@pytest.mark.parametrize("later", ["kept nothing", "another tenant's", "deleted", "past the limit"])
def test_a_refusal_never_advises_an_undo_that_leads_nowhere(
    acme, globex, orders, shop, warehouse, tenant_admin, later
):
    run = run_now(orders)
    shop.sell(4)
    if later == "kept nothing":
        run_now(apply(acme, LOAD_ORDERS.replace("name: orders", "name: twin")))
    elif later == "another tenant's":
        connect(globex, "shop", f"sqlite:///{shop.path}")
        connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
        assert run_now(apply(globex, UNDOABLE)).loaded
    elif later == "deleted":
        delete_run(member=tenant_admin, run=run_now(orders))
    else:
        run_now(orders), shop.sell(5), run_now(orders)

    refusal = preview_undo(member=tenant_admin, run=run).refusal
    assert refusal.endswith("fix the source and load them again.") and "first" not in refusal


def test_a_later_runs_iterations_are_not_each_read_for_a_refusal(acme, orders, tenant_admin):
    run, counts = run_now(orders), []
    twin = UNDOABLE.replace("name: orders", "name: twin")
    later = run_now(apply(acme, twin.replace("        copy:", "        for_each: [a, b, c]\n        copy:")))
    for _ in range(3):
        with CaptureQueriesContext(connection) as queries:
            assert f"by run {later.pk}" in explain_no_undo(tenant_admin, run)
        counts.append(len(queries))
        TableLoad.objects.filter(node__run=later).last().delete()
    assert counts[1] == counts[2]


def test_a_failed_run_over_two_connections_is_checked_whole_first(acme, orders, warehouse, editor, tmp_path):
    other = Warehouse(tmp_path / "other.db")
    connect(acme, "other", f"sqlite:///{other.path}")
    more = LOAD_ORDERS.split("steps:\n")[1].replace("id: load", "id: more").replace("warehouse", "other")
    broken = "      - {id: broken, sql: {connection: other, run: SELECT nothing}}\n"
    run = run_now(apply(acme, UNDOABLE + more + broken))
    assert (run.status, preview_undo(member=editor, run=run).staying) == ("failed", ["broken (sql)"])

    refused = undo_run(member=editor, run=run)
    warehouse.query("UPDATE orders SET item = 'changed' WHERE id = 1")
    work_off()
    assert (reload(refused).error_code, list_loaded(other)) == ("rows_changed", [1, 2, 3])

    warehouse.query("UPDATE orders SET item = 'item 1' WHERE id = 1")
    assert undo(editor, run).deleted == 6
    assert reload(run).undone_at


def test_undoing_a_range_takes_only_its_own_copies_and_leaves_the_watermark(orders, warehouse, editor):
    run_now(orders)
    ranged = start_range(member=editor, workflow=orders, start="1", end="3")
    work_off()

    assert undo(editor, reload(ranged)).deleted == 2
    assert (list_loaded(warehouse), run_now(orders).loaded) == ([1, 2, 3], 0)


def test_every_iteration_of_a_loop_is_undone_with_its_watermark(acme, orders, shop, warehouse, editor):
    looping = apply(acme, UNDOABLE.replace("        copy:", "        for_each: [a, b]\n        copy:"))
    run_now(looping)
    shop.sell(4)

    assert undo(editor, run_now(looping)).deleted == 2
    assert [mark.value for mark in looping.watermarks.all()] == ["3", "3"]
    run_now(looping)
    assert list_loaded(warehouse) == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.fixture
def partial_load(acme, orders, warehouse):
    """A run that rejected order 2, whose cause has since been fixed."""
    warehouse.query("CREATE TABLE orders (id INTEGER, item TEXT)")
    warehouse.query(
        "CREATE TRIGGER fussy BEFORE INSERT ON orders WHEN NEW.id = 2 BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    run = run_now(apply(acme, UNDOABLE + "          max_error_percent: 50\n"))
    assert (run.status, list_loaded(warehouse)) == ("warning", [1, 3])
    warehouse.query("DROP TRIGGER fussy")
    return run


def load_again(member, run):
    again = reload_rejects(member=member, node=run.nodes.get())
    work_off()
    return reload(again)


def test_rejected_rows_can_be_loaded_once_more_after_their_reload_is_undone(partial_load, warehouse, editor):
    assert undo(editor, load_again(editor, partial_load)).deleted == 1

    assert load_again(editor, partial_load).loaded == 1
    assert list_loaded(warehouse) == [1, 2, 3]
    with pytest.raises(Refused, match="already reloaded"):
        load_again(editor, partial_load)


def test_after_undoing_a_partial_load_the_source_brings_every_row_once(partial_load, warehouse, editor):
    undo(editor, partial_load)

    with pytest.raises(Refused, match="has been undone"):
        load_again(editor, reload(partial_load))
    run_now(reload(partial_load.workflow))
    assert list_loaded(warehouse) == [1, 2, 3]


def test_a_trigger_that_would_change_returning_rows_refuses_the_undo(acme, orders, shop, warehouse, editor):
    merging = apply(acme, UNDOABLE.replace("append", "merge").replace("incremental: {column: id}", ""))
    run_now(merging)
    shop.query("UPDATE orders SET item = 'new' WHERE id = 1")
    run = run_now(merging)
    warehouse.query(
        "CREATE TRIGGER shout AFTER UPDATE ON orders BEGIN UPDATE orders SET item = upper(item) "
        "WHERE id = NEW.id; END"
    )

    with pytest.raises(Refused, match="trigger"):
        undo(editor, run)
    assert warehouse.query("SELECT item FROM orders WHERE id = 1") == [("new",)]


def test_the_api_previews_and_undoes(orders, warehouse, editor):
    api, url = make_client(editor), f"/api/v1/runs/{run_now(orders).pk}/"

    [table] = api.get(url + "undo/").json()["tables"]
    assert (table["table"], table["deleted"], list_loaded(warehouse)) == ("orders", 3, [1, 2, 3])
    assert api.post(url + "undo/").json()["scope"] == "undo"
    work_off()

    assert (list_loaded(warehouse), api.post(url + "undo/").status_code) == ([], 409)
    assert api.get(url).json()["undone_at"]


def test_the_button_leads_to_the_newest_load(orders, warehouse, editor, client):
    page = f"/t/acme/runs/{run_now(orders).pk}/"
    client.force_login(editor.user)
    assert "/workflows/orders/undo/" in client.get("/t/acme/workflows/orders/menu/").text

    assert client.get("/t/acme/workflows/orders/undo/").url == page + "undo/"
    assert "warehouse: orders" in client.get(page + "undo/").text
    undoing = client.post(page + "undo/").url
    work_off()

    assert (list_loaded(warehouse), "Undoes run" in client.get(undoing).text) == ([], True)
    assert "This run was undone" in client.get(page).text
    assert "no load left" in client.get("/t/acme/workflows/orders/undo/").text
