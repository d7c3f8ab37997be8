import pytest
from django.core.exceptions import PermissionDenied

from apps.core.errors import Refused
from apps.execution.actions.reset import list_truncate_targets, reset_workflow, set_watermark
from apps.execution.actions.set_range import start_range, warn_of_repeats
from apps.execution.worker import rpc
from apps.permissions.members import find_member
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.running import run_now, start, wait_until_ended, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def finish(run):
    work_off()
    run = reload(run)
    assert run.status == "success", run.error
    return run


def test_reset_forgets_the_watermark_and_keeps_the_rows(orders, warehouse, editor):
    run_now(orders)

    finish(reset_workflow(member=editor, workflow=orders))

    assert (list_loaded(warehouse), orders.watermarks.count()) == ([1, 2, 3], 0)
    assert run_now(orders).loaded == 3


def test_truncating_empties_the_last_steps_table_first(acme, orders, shop, warehouse, editor):
    warehouse.query("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
    warehouse.query("CREATE TABLE lines (id INTEGER REFERENCES orders, item TEXT)")
    lines = (
        LOAD_ORDERS.split("steps:\n")[1]
        .replace("id: load", "id: lines")
        .replace("orders, mode", "lines, mode")
    )
    apply(acme, LOAD_ORDERS + lines)
    run_now(orders)

    run = finish(reset_workflow(member=editor, workflow=orders, truncate=True))

    assert (run.deleted, run.purpose, list_loaded(warehouse)) == (6, "Truncate and Reset.", [])


def test_a_run_started_during_a_reset_follows_it(orders, warehouse, editor):
    run_now(orders)
    reset_workflow(member=editor, workflow=orders, truncate=True)

    run = start(orders)

    assert not run.nodes.exists()
    assert (finish(run).loaded, list_loaded(warehouse)) == (3, [1, 2, 3])


def test_a_reset_needs_the_permission_and_an_idle_workflow(orders, operator, editor):
    with pytest.raises(PermissionDenied):
        reset_workflow(member=operator, workflow=orders)
    start(orders)
    with pytest.raises(Refused, match="still active"):
        reset_workflow(member=editor, workflow=orders)


def test_truncating_is_refused_where_another_workflow_writes_the_table(acme, orders, editor):
    apply(acme, LOAD_ORDERS.replace("name: orders", "name: twin").replace("orders, mode", "ORDERS, mode"))

    with pytest.raises(Refused, match="The workflow twin also writes orders"):
        reset_workflow(member=editor, workflow=orders, truncate=True)


def test_another_tenants_writer_is_found_but_not_named(orders, shop, warehouse, globex, editor):
    connect(globex, "shop", f"sqlite:///{shop.path}")
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    run_now(apply(globex, LOAD_ORDERS))

    assert run_now(orders).loaded == 3
    with pytest.raises(Refused, match=r"^Another workflow also writes"):
        reset_workflow(member=editor, workflow=orders, truncate=True)


def test_a_range_leaves_the_watermark(orders, warehouse, editor):
    run_now(orders)

    finish(start_range(member=editor, workflow=orders, start="1", end="3"))

    assert list_loaded(warehouse) == [1, 1, 2, 2, 3]
    assert run_now(orders).status == "no_work"


@pytest.mark.usefixtures("answered")
def test_in_a_range_a_step_without_a_cursor_runs_as_usual(acme, orders, warehouse, editor):
    whole = (
        "{from: {connection: shop, table: orders}, to: {connection: warehouse, table: whole, mode: merge}}"
    )
    apply(acme, f"{LOAD_ORDERS}      - {{id: whole, copy: {whole}}}\n")

    run = finish(start_range(member=editor, workflow=orders, start="3", end=None))

    assert [node.loaded for node in run.nodes.all()] == [1, 3]


def test_a_range_warns_of_a_nested_workflows_target_and_needs_the_permission_there(acme, orders, editor):
    merging = LOAD_ORDERS.replace("orders, mode: append", "merged, mode: merge")
    outer = merging.replace("name: orders", "name: outer\n    type: warehouse")
    assert warn_of_repeats(editor, apply(acme, outer)) == ""

    outer = apply(acme, outer + "      - {id: inner, workflow: orders}\n")

    assert "a second time to warehouse: orders." in warn_of_repeats(editor, outer)
    editor.role.grants.filter(type="lake", action="reset").delete()
    with pytest.raises(PermissionDenied, match="nests"):
        start_range(member=find_member(editor.user, acme), workflow=outer, start="1", end=None)


def test_a_select_all_workflow_has_no_range(prices, editor):
    with pytest.raises(Refused, match="no range to set"):
        start_range(member=editor, workflow=prices, start="1", end=None)


@pytest.mark.usefixtures("answered")
def test_a_watermark_set_by_hand_decides_what_loads_next(orders, warehouse, editor):
    finish(set_watermark(member=editor, workflow=orders, step="load", value="2"))

    run_now(orders)

    assert list_loaded(warehouse) == [3]


def test_without_a_worker_the_count_is_unknown(orders, editor, monkeypatch):
    monkeypatch.setattr(rpc, "PICK_UP_SECONDS", 0.1)

    [table] = list_truncate_targets(member=editor, workflow=orders)

    assert (table.rows, "No worker" in table.problem) == (None, True)


def test_the_api_previews_and_resets_through_a_worker(acme, orders, warehouse, editor, worker):
    api, url = make_client(editor), "/api/v1/workflows/orders/"

    def post(path, body):
        answer = api.post(url + path, body)
        assert answer.status_code == 202, answer.json()
        return wait_until_ended(acme.runs.get(pk=answer.json()["id"]))

    assert post("run/", {"range": {"end": "2"}}).loaded == 1
    assert post("watermarks/", {"step": "load", "value": "1"}).status == "success"
    assert post("run/", {}).loaded == 2
    assert api.get(f"{url}watermarks/").json()["results"][0]["value"] == "3"
    assert api.get(f"{url}reset/").json()["repeats"] == ["warehouse: orders"]
    assert api.get(f"{url}reset/?truncate=true").json()["tables"][0]["rows"] == 3
    assert api.post(f"{url}run/", {"rnage": {"end": "2"}}).status_code == 400
    assert post("reset/", {"truncate": True}).deleted == 3
    assert list_loaded(warehouse) == []


def test_the_command_line_resets_without_a_server(orders, warehouse, portal_command):
    def towpath(*arguments, **options):
        return portal_command.run(*arguments, "--tenant", "acme", **options)

    towpath("watermark", "set", "orders", "load", "1")
    ranged = towpath("run", "orders", "--before", "2", "--json", input="y\n")
    assert ("a second time" in ranged.stderr, '"loaded": 1' in ranged.stdout) == (True, True)
    assert towpath("watermark", "list", "orders").stdout.split()[-3:] == ["load", "id", "1"]

    declined = towpath("reset", "orders", "--truncate", input="n\n", expect=1)
    assert ("orders will lose 1 rows" in declined.stderr, list_loaded(warehouse)) == (True, [1])

    towpath("reset", "orders", "--truncate", "--yes")
    assert list_loaded(warehouse) == []
