from urllib.parse import urlencode

import pytest

from apps.core.errors import Invalid
from apps.execution.actions.reset import explain_no_reset, reset_workflow
from apps.workflows.services import apply_workflow
from apps.workflows.target_names import find_target, name_targets
from tests.execution.replicate.conftest import MIRROR
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.workflows.test_confirmations import read_hidden

LOGS = """
    name: logs
    steps:
      - id: orders
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: order_log}
          incremental: {column: id}
      - id: customers
        copy:
          from: {connection: shop, table: customers}
          to: {connection: warehouse, table: customer_log}
          incremental: {column: id}
"""


def count(warehouse, *tables):
    return [len(warehouse.query(f"SELECT * FROM {table}")) for table in tables]


def test_truncate_empties_the_scope_of_the_tables_that_can_be_loaded_again(
    acme, shop, warehouse, editor, answered
):
    shop.query("CREATE TABLE old AS SELECT * FROM orders")
    ours = apply(acme, MIRROR.replace("warehouse", "warehouse, scope: {site: a}"))
    assert "Run the workflow first" in explain_no_reset(editor, ours, truncate=True)
    run_now(ours)
    shop.query("DROP TABLE old")
    run_now(ours)
    run_now(apply(acme, MIRROR.replace("warehouse", "warehouse, scope: {site: b}").replace("mirror", "more")))
    client, url = client_for(editor), "/t/acme/workflows/mirror/truncate/"

    shown = client.get(url)
    client.post(url, read_hidden(shown))
    work_off()

    assert [(one.table, one.rows) for one in shown.context["targets"]] == [("customers", 2), ("orders", 3)]
    assert warehouse.query("SELECT DISTINCT site FROM orders") == [("b",)]
    assert count(warehouse, "old") == [3]
    assert run_now(ours).inserted == 5


def test_one_table_is_reset_in_the_dialog_the_api_and_the_command(
    mirror, shop, warehouse, editor, answered, command
):
    run_now(mirror)
    client, api = client_for(editor), make_client(editor)
    assert "/workflows/mirror/reset/" in client.get("/t/acme/workflows/mirror/menu/").text
    choice = "?" + urlencode({"table": "warehouse: orders"})
    assert choice in client.get("/t/acme/workflows/mirror/truncate/").text
    url = f"/t/acme/workflows/mirror/truncate/{choice}"
    client.post(url, read_hidden(client.get(url)))
    work_off()
    assert count(warehouse, "customers", "orders") == [2, 0]
    assert mirror.runs.first().purpose == "Truncate and Reset of orders."

    url, asked = "/api/v1/workflows/mirror/reset/", {"table": "Customers", "truncate": True}
    preview = api.get(url, asked).json()
    assert [(one["table"], one["rows"]) for one in preview["tables"]] == [("customers", 2)]
    assert api.post(url, {"table": ""}, format="json").status_code == 400
    api.post(url, asked | {"confirmation": preview["confirmation"]}, format="json")
    work_off()

    command("reset mirror --table main.ORDERS")
    assert mirror.runs.first().purpose == "Reset of orders."
    assert run_now(mirror).inserted == 5

    tidy = "{connection: warehouse, run: DELETE FROM orders WHERE 0, writes: [orders]}"
    run_now(apply(mirror.tenant, f"{{name: tidy, steps: [{{id: tidy, sql: {tidy}}}]}}"))
    assert "tidy also writes orders" in explain_no_reset(editor, mirror, truncate=True)
    assert explain_no_reset(editor, mirror, truncate=True, table="customers") == ""


def test_a_table_is_found_by_any_of_its_names(acme, shop, warehouse):
    source = MIRROR.replace("warehouse", "warehouse, prefix: shop_")
    workflow = apply(acme, source + "          tables: {customers: {table: orders}}\n")
    with pytest.raises(Invalid, match="not known until it has run"):
        find_target(workflow, "orders")
    run_now(workflow)

    for typed in "shop_orders", " SHOP_Orders", 'main."shop_orders"', "warehouse: shop_orders":
        assert find_target(workflow, typed) == ("warehouse", "shop_orders")
    for typed in "customers", "Main.Customers", "warehouse: orders":
        assert find_target(workflow, typed) == ("warehouse", "orders")
    for typed, cause in ("orders", "several tables"), ("order", "no table"), ("sales.customers", "no table"):
        with pytest.raises(Invalid, match=f"{cause}.*`warehouse: orders`, `warehouse: shop_orders`"):
            find_target(workflow, typed)

    source = workflow.version.source.replace("connection: shop", "connection: shop, except: [ORD*]")
    assert list(name_targets(apply(acme, source))) == ["warehouse: orders"]


@pytest.mark.parametrize("is_moved", [False, True], ids=["in place", "kept from a former target"])
def test_one_table_of_plain_copies_is_reset(acme, shop, warehouse, editor, is_moved):
    workflow = apply(acme, LOGS)
    run_now(workflow)
    if is_moved:
        source = workflow.version.source.replace("order_log", "new_log")
        apply_workflow(member=editor, source=source, watermarks="keep")

    reset_workflow(member=editor, workflow=reload(workflow), table="orders", truncate=True)
    work_off()

    assert [str(mark) for mark in workflow.watermarks.all()] == ["customers: 2"]
    assert list(run_now(workflow).nodes.values_list("step", "loaded")) == [("orders", 3), ("customers", 0)]
    assert count(warehouse, "new_log" if is_moved else "order_log") == [3]
