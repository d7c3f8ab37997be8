import pytest

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Incident
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.stop import stop_run
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import client_for
from tests.support.running import list_statuses, run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

COUNT = """\
      - id: count
        sql: {connection: warehouse, run: "INSERT INTO counts SELECT count(*) FROM orders"}
"""


def test_without_work_only_checked_moves(acme, orders, warehouse, viewer):
    warehouse.query("CREATE TABLE counts (n)")
    apply(acme, LOAD_ORDERS + COUNT)
    first = run_now(orders)
    checked = reload(orders).checked_at

    idle = run_now(orders)

    assert (idle.status, idle.nodes.count()) == ("no_work", 0)
    assert reload(orders).checked_at > checked
    assert warehouse.query("SELECT * FROM counts") == [(3,)]
    api = make_client(viewer)
    assert [run["id"] for run in api.get("/api/v1/runs/").json()["results"]] == [first.pk]
    assert api.get("/api/v1/workflows/orders/").json()["last_run"]["id"] == first.pk
    assert "nothing new to load" in client_for(viewer).get(f"/t/acme/runs/{idle.pk}/").text


def test_new_rows_are_work(orders, shop, warehouse):
    run_now(orders)
    shop.sell(4)

    run = run_now(orders)

    node = run.nodes.get()
    assert (run.loaded, node.watermark_before, node.watermark_after) == (1, "3", "4")
    assert str(orders.watermarks.get()) == "load: 4"


def test_after_a_failure_there_is_work_and_no_row_is_repeated(acme, orders, warehouse):
    apply(acme, LOAD_ORDERS + COUNT)
    assert run_now(orders).status == "failed"
    warehouse.query("CREATE TABLE counts (n)")

    assert list_statuses(run_now(orders)) == {"load": "success", "count": "success"}
    assert list_loaded(warehouse) == [1, 2, 3]


def test_rows_that_one_step_alone_has_loaded_are_work_for_the_steps_after_it(acme, orders, shop, warehouse):
    warehouse.query("CREATE TABLE counts (n)")
    run_now(apply(acme, LOAD_ORDERS + COUNT))
    shop.sell(4)
    run_now(orders, first_step="load")

    assert [run_now(orders).status for _ in range(2)] == ["success", "no_work"]
    assert warehouse.query("SELECT * FROM counts") == [(3,), (4,)]


def test_so_are_those_of_an_older_run_that_was_restarted_and_failed(acme, orders, shop, warehouse, operator):
    older = run_now(apply(acme, LOAD_ORDERS + COUNT))
    warehouse.query("CREATE TABLE counts (n)")
    run_now(orders)
    shop.sell(4)
    warehouse.query("DROP TABLE counts")
    restart_run(member=operator, run=older, node=older.nodes.get(step="load"))
    work_off()
    warehouse.query("CREATE TABLE counts (n)")

    assert [run_now(orders).status for _ in range(2)] == ["success", "no_work"]
    assert warehouse.query("SELECT * FROM counts") == [(4,)]


def test_and_those_that_it_loaded_while_nested_in_a_run_that_failed(acme, orders, shop, warehouse):
    warehouse.query("CREATE TABLE counts (n)")
    run_now(apply(acme, LOAD_ORDERS + COUNT))
    shop.sell(4)
    warehouse.query("DROP TABLE counts")
    run_now(apply(acme, "name: outer\nsteps: [{id: inner, workflow: {name: orders}}]"))
    warehouse.query("CREATE TABLE counts (n)")

    assert [run_now(orders).status for _ in range(2)] == ["success", "no_work"]
    assert warehouse.query("SELECT * FROM counts") == [(4,)]


def test_a_select_all_copy_is_always_work(prices):
    assert [run_now(prices).status for _ in range(2)] == ["success", "success"]


def test_a_source_that_cannot_be_asked_fails_at_its_step(orders, shop):
    run_now(orders)
    shop.query("DROP TABLE orders")

    run = run_now(orders)

    assert (run.status, run.error_step) == ("failed", "load")


def test_a_run_can_be_stopped_while_it_checks(orders, operator):
    run_now(orders)

    stop_run(member=operator, run=start(orders))

    assert Run.objects.first().status == "cancelled"
    assert list_statuses(Run.objects.first()) == {"load": "skipped"}


def check(query="SELECT * FROM problems", keys="", options=""):
    return f"      - {{id: sound, {keys} check: {{connection: warehouse, query: '{query}', {options}}}}}\n"


def group(keys=""):
    return f"      - id: checks\n        {keys}\n        steps:\n    {check()}"


@pytest.fixture
def tables(orders, warehouse):
    warehouse.query("CREATE TABLE counts (n)")
    warehouse.query("CREATE TABLE problems (n)")


@pytest.mark.parametrize(
    "checking",
    [
        check(),
        check(keys="for_each: [1, 2],"),
        check(keys="if: steps.load.status == 'success' and steps.load.rows >= 0,"),
        group(),
        group("for_each: [1, 2]"),
    ],
)
def test_checks_run_with_nothing_new_to_load(acme, tables, warehouse, checking):
    workflow = apply(acme, LOAD_ORDERS + COUNT + checking)
    first = run_now(workflow)
    assert run_now(workflow).status == "no_work"
    assert list(Run.objects.history()) == [first]

    warehouse.query("INSERT INTO problems VALUES (1)")
    stale = run_now(workflow)

    assert (stale.status, stale.error_code) == ("failed", "check_failed")
    assert warehouse.query("SELECT * FROM counts") == [(3,)]
    evaluate_ended_runs()
    assert Incident.objects.get(kind="failed").run == stale


def test_a_check_that_warns_with_nothing_new_makes_a_run_and_an_alert(acme, tables, warehouse):
    workflow = apply(acme, LOAD_ORDERS + check(options="severity: warn") + COUNT)
    run_now(workflow)
    warehouse.query("INSERT INTO problems VALUES (1)")

    assert [run_now(workflow).status for _ in range(2)] == ["warning", "warning"]
    evaluate_ended_runs()
    assert list(Incident.objects.values_list("kind", "closed_at")) == [("check_warning", None)]

    warehouse.query("DELETE FROM problems")
    assert run_now(workflow).status == "no_work"
    evaluate_ended_runs()
    assert Incident.objects.get().closed_at
    assert warehouse.query("SELECT * FROM counts") == [(3,)]


def test_a_failed_check_is_handled_and_its_restart_loads(acme, tables, shop, warehouse, operator):
    workflow = apply(acme, LOAD_ORDERS + check() + "    on_error:\n" + COUNT)
    run_now(workflow)
    warehouse.query("INSERT INTO problems VALUES (1)")
    stale = run_now(workflow)
    assert warehouse.query("SELECT * FROM counts") == [(3,)]
    warehouse.query("DELETE FROM problems")
    shop.sell(4)

    restart_run(member=operator, run=stale, node=stale.nodes.get(step="load"))
    work_off()

    assert (reload(stale).status, list_loaded(warehouse)) == ("success", [1, 2, 3, 4])


def test_a_check_gets_the_outputs_that_it_needs(acme, tables, warehouse):
    measure = "      - {id: measure, sql: {connection: warehouse, run: SELECT count(*) AS n FROM problems}}\n"
    checking = check("SELECT 1 WHERE :n > 0", keys="with: {n: '{{ steps.measure.n }}'},")
    workflow = apply(acme, LOAD_ORDERS + measure + checking)
    assert [run_now(workflow).status for _ in range(2)] == ["success", "success"]

    warehouse.query("INSERT INTO problems VALUES (1)")

    assert run_now(workflow).error_code == "check_failed"


def test_the_checks_of_a_nested_workflow_run_with_nothing_new(acme, tables, warehouse):
    apply(acme, LOAD_ORDERS + check())
    outer = apply(acme, "name: outer\nsteps: [{id: inner, workflow: orders}]")
    run_now(outer)
    warehouse.query("INSERT INTO problems VALUES (1)")

    assert run_now(outer).error_step == "inner/sound"


@pytest.mark.parametrize("newest", [False, True])
def test_a_restart_after_a_failed_check_leaves_no_step_out(acme, tables, shop, warehouse, operator, newest):
    clear = "      - {id: clear, sql: {connection: warehouse, run: DELETE FROM counts}}\n"
    workflow = apply(acme, LOAD_ORDERS + clear + group() + COUNT)
    run_now(workflow)
    warehouse.query("INSERT INTO problems VALUES (1)")
    stale = run_now(workflow)
    warehouse.query("DELETE FROM problems")
    shop.sell(4)
    apply(acme, LOAD_ORDERS + clear + check() + COUNT)

    assert [node.step for node in preview_restart(stale, member=operator).nodes][:2] == ["load", "clear"]
    restart_run(member=operator, run=stale, newest=newest)
    work_off()

    assert (reload(stale).status, warehouse.query("SELECT * FROM counts")) == ("success", [(4,)])
