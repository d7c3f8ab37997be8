import pytest
from django.core.exceptions import PermissionDenied

from apps.execution import errands
from apps.execution.restarting import explain_no_restart
from apps.execution.undoing import preview_undo, undo_run
from apps.tenants.errors import Refused
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.running import run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

UNDOABLE = LOAD_ORDERS.replace("    steps:", "    undo: 2\n    steps:")


@pytest.fixture
def orders(acme, shop, warehouse, monkeypatch):
    monkeypatch.setattr(errands, "_send", errands._answer)  # This process is the worker.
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


def test_an_undo_needs_the_permission_and_a_resting_workflow(orders, operator, editor):
    run = run_now(orders)
    with pytest.raises(PermissionDenied):
        undo(operator, run)
    start(orders)
    with pytest.raises(Refused, match="still active"):
        undo(editor, run)


def test_another_workflows_later_load_stands_in_the_way(acme, orders, editor):
    run = run_now(orders)
    twin = run_now(apply(acme, LOAD_ORDERS.replace("name: orders", "name: twin")))

    assert f"by run {twin.pk}" in preview_undo(member=editor, run=run).refusal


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
    assert "Undo: orders" in client.get("/t/acme/workflows/").text

    assert client.get("/t/acme/workflows/orders/undo/").url == page + "undo/"
    assert "warehouse: orders" in client.get(page + "undo/").text
    undoing = client.post(page + "undo/").url
    work_off()

    assert (list_loaded(warehouse), "Undoes run" in client.get(undoing).text) == ([], True)
    assert "This run was undone" in client.get(page).text
    assert "no load left" in client.get("/t/acme/workflows/orders/undo/").text
