import re
from textwrap import dedent

import pytest

from apps.engine.definition.alter import AlterSpec
from apps.execution.actions.alter_table import UNNAMED_USE, list_tables, list_warnings
from apps.execution.worker import rpc
from apps.permissions.members import command_line_member
from apps.permissions.models import Grant
from apps.runs.models import Run, Scope
from apps.workflows.archive import archive_workflow
from apps.workflows.services import apply_workflow
from tests.execution.replicate.conftest import command  # noqa: F401
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.orders import LOAD_ORDERS
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.workflows.test_confirmations import read_hidden

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("answered")]
ITEM = {"connection": "warehouse", "table": "orders", "column": "item"}
LOOP = """
    name: loop
    steps:
      - id: load
        for_each: [a, b]
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: "orders_{{ item }}", mode: merge, key: id}
"""


def warn(member, workflow, column, table="orders"):
    change = AlterSpec(connection="warehouse", table=table, operation="drop", column=column)
    return list_warnings(member=member, workflow=workflow, change=change)


def list_steps(warnings):
    return [re.match(r"The step `(\w+)`", one)[1] for one in warnings]


def list_columns(warehouse, table="orders"):
    return [name for (name,) in warehouse.query(f"SELECT name FROM pragma_table_info('{table}')")]


def test_the_page_asks_before_it_drops_what_a_step_loads(orders, warehouse, editor):
    run_now(orders)
    client, url = client_for(editor), "/t/acme/workflows/orders/alter/"
    typed = read_hidden(client.get(url)) | ITEM | {"table": "warehouse: orders", "operation": "drop"}

    asked = client.post(url, typed)
    agreed = typed | {"agreed": asked.context["dialog"].agreement}
    other = client.post(url, agreed | {"column": "id"})
    assert ("exclude: [item]" in asked.text, "as its cursor" in other.text) == (True, True)
    assert not Run.objects.filter(scope=Scope.SCHEMA).exists()

    client.post(url, agreed)
    work_off()
    assert list_columns(warehouse) == ["id"]


def test_the_api_warns_of_a_rename_and_refuses_a_drop(orders, warehouse, editor):
    run_now(orders)

    def post(**body):
        answer = make_client(editor).post("/api/v1/workflows/orders/alter/", ITEM | body, format="json")
        work_off()
        return answer

    assert "new_name" in post(operation="rename").json()["detail"]
    assert "Its tables are `warehouse: orders`" in post(operation="drop", table="other").json()["detail"]
    assert list_steps(post(operation="retype", type="text(9)", dry_run=True).json()["needed_by"]) == ["load"]
    assert post(operation="drop", when_free=True).status_code == 409
    assert not Run.objects.filter(scope=Scope.SCHEMA).exists()

    assert "rename: {item: title}" in post(operation="rename", new_name="title").json()["needed_by"][0]
    assert post(operation="drop", column="id", force=True).status_code == 202
    assert list_columns(warehouse) == ["title"]


def test_only_the_steps_that_need_the_column_are_listed(acme, orders, warehouse, editor, monkeypatch):
    run_now(orders)
    warehouse.query("ALTER TABLE orders ADD COLUMN note")
    connect(acme, "alias", f"sqlite:///{warehouse.path}")
    copy = "copy: {from: {connection: alias, %s}, to: {connection: shop, table: t}, %s}"
    steps = {
        "all": copy % ("table: MAIN.ORDERS", ""),
        "excluding": copy % ("table: orders", "exclude: item"),
        "filtering": copy % ("table: orders", "columns: id, where: item > 'a'"),
        "star": copy % ("query: SELECT o.* FROM orders o", ""),
        "counting": copy % ("query: SELECT count(*) AS items FROM orders", ""),
        "naming": "check: {connection: alias, query: SELECT * FROM orders WHERE Item IS NULL}",
        "checking": "check: {connection: alias, query: SELECT * FROM orders WHERE id < 0}",
        "elsewhere": "sql: {connection: shop, run: SELECT item FROM orders}",
    }
    listed = ", ".join(f"{{id: {name}, {step}}}" for name, step in steps.items())
    report = apply(acme, f"name: report\nsteps: [{listed}]")

    assert list_steps(warn(editor, orders, "ITEM")) == ["load", "all", "filtering", "star", "naming"]
    archive_workflow(member=editor, workflow=report)
    assert warn(editor, orders, "note") == []
    with monkeypatch.context() as patch:
        patch.setattr(rpc, "PICK_UP_SECONDS", 0)
        patch.setattr(rpc.queue, "wake_for_request", lambda agent: None)
        assert "if its source has `note`" in warn(editor, orders, "note")[0]
    excluding = dedent(LOAD_ORDERS + "          exclude: item")
    apply_workflow(member=editor, source=excluding, watermarks="keep")
    assert warn(editor, orders, "item") == []


def test_a_step_that_does_not_load_a_column_may_still_read_it(acme, shop, warehouse, editor):
    warehouse.query("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, note TEXT)")
    query = "{connection: warehouse, query: SELECT count(note) AS notes FROM orders}"
    loop = apply(acme, LOOP.replace("[a, b]", query).replace("orders_{{ item }}", "orders"))
    assert run_now(loop).status == "success"

    assert warn(editor, loop, "note") == ["The step `load` of `loop` names it in its SQL."]


def test_hidden_workflows_and_other_tenants_are_not_named(acme, globex, orders, shop, warehouse, editor):
    run_now(orders)
    warehouse.query("ALTER TABLE orders ADD COLUMN note")
    step = "{id: s, sql: {connection: warehouse, writes: orders, run: UPDATE orders SET note = 1}}"
    secret = apply(acme, f"name: secret\ntype: export\nsteps: [{step}]")
    Grant.objects.filter(role=editor.role, type="export").delete()

    assert warn(editor, orders, "note") == [UNNAMED_USE]
    assert "`secret`" in warn(command_line_member(acme), orders, "note")[0]

    archive_workflow(member=command_line_member(acme), workflow=secret)
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    assert run_now(apply(globex, f"name: theirs\nsteps: [{step}]")).status == "success"
    assert warn(editor, orders, "note") == [UNNAMED_USE]


def test_the_command_changes_a_table_of_a_loop(acme, shop, warehouse, editor, command):  # noqa: F811
    loop = apply(acme, LOOP)
    assert "Run the workflow first" in client_for(editor).get("/t/acme/workflows/loop/alter/").text
    run_now(loop)
    assert list_tables(loop) == [("warehouse", "orders_a"), ("warehouse", "orders_b")]

    assert "`load` of `loop` loads it." in command("alter loop orders_b drop item --dry-run")
    command("alter loop orders_b drop item", expect=1)  # Nobody answers its question.
    assert list_columns(warehouse, "orders_b") == ["id", "item"]
    command("alter loop ORDERS_B drop item --yes")
    command("alter loop orders_a add note --type text")

    assert [list_columns(warehouse, f"orders_{one}") for one in "ab"] == [["id", "item", "note"], ["id"]]


def test_a_replicated_column_is_needed_until_its_source_loses_it(acme, shop, warehouse, editor):
    step = "{id: all, replicate: {from: {connection: shop}, to: {connection: warehouse}}}"
    mirror = apply(acme, f"name: mirror\nsteps: [{step}]")
    client, url = client_for(editor), "/t/acme/workflows/mirror/alter/"
    assert "Run the workflow first" in client.get(url).text
    run_now(mirror)
    assert list_steps(warn(editor, mirror, "item")) == ["all"]

    shop.query("ALTER TABLE orders DROP COLUMN item")
    run_now(mirror)
    client.post(url, ITEM | {"table": "warehouse: orders", "operation": "drop"})
    work_off()

    assert (list_columns(warehouse), run_now(mirror).error) == (["id"], "")


def test_a_child_table_needs_its_parents_key_and_its_own_columns(acme, inbox, warehouse, editor):
    (inbox / "o.jsonl").write_text('{"id": 1, "lines": [{"sku": "a"}]}\n')
    copy = "from: {connection: inbox, path: o.jsonl}, children: [{array: lines, table: lines}], "
    copy += "to: {connection: warehouse, table: orders, mode: merge, key: id}"
    nested = apply(acme, f"name: nested\nsteps: [{{id: load, copy: {{{copy}}}}}]")
    run_now(nested)

    found = [" ".join(warn(editor, nested, column, "lines")) for column in ("_parent_id", "sku", "id")]

    assert ("finds its rows by it" in found[0], "loads it." in found[1], found[2]) == (True, True, "")
