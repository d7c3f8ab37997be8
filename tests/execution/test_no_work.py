import pytest

from apps.execution.restarting import restart_run
from apps.execution.stopping import stop_run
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
