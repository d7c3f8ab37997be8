import pytest

from apps.execution.actions import delete
from apps.execution.models import TableLoad
from apps.runs.models import Run
from tests.execution.replicate.conftest import MIRROR
from tests.support.cast import apply
from tests.support.pages import client_for
from tests.support.running import run_now

COUNT = "      - {id: count, sql: {connection: warehouse, run: INSERT INTO counts VALUES (1)}}\n"
CHECK = "      - {id: sound, check: {connection: warehouse, query: SELECT * FROM problems}}\n"
NEW_ORDERS = """\
      - id: log
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: order_log}
          incremental: {column: id}
"""
MERGE = """
    name: mirror
    steps:
      - id: orders
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: orders, mode: merge}
          deletes: remove
"""


@pytest.fixture(autouse=True)
def tables(shop, warehouse):
    warehouse.query("CREATE TABLE counts (n)")
    warehouse.query("CREATE TABLE problems (n)")


def run_twice(workflow):
    return [run_now(workflow).status for _ in range(2)]


@pytest.mark.parametrize("loads", [MIRROR, MIRROR + NEW_ORDERS, MERGE], ids=["replicate", "mixed", "merge"])
def test_a_run_that_changes_nothing_skips_what_follows_but_the_checks(acme, shop, warehouse, loads):
    workflow = apply(acme, loads + COUNT + CHECK)
    assert run_twice(workflow) == ["success", "no_work"]
    shop.query("DELETE FROM orders WHERE id = 1")
    assert run_twice(workflow) == ["success", "no_work"]
    warehouse.query("INSERT INTO problems VALUES (1)")

    assert run_now(workflow).error_code == "check_failed"
    assert len(warehouse.query("SELECT * FROM counts")) == 2


def test_a_later_step_catches_up_after_its_failure_or_a_run_of_chosen_steps(acme, shop, warehouse):
    workflow = apply(acme, MIRROR + COUNT)
    warehouse.query("DROP TABLE counts")
    assert run_now(workflow).status == "failed"
    warehouse.query("CREATE TABLE counts (n)")
    assert run_twice(workflow) == ["success", "no_work"]
    shop.query("DELETE FROM orders WHERE id = 1")

    assert run_now(workflow, first_step="shop").deleted == 1
    assert run_twice(workflow) == ["success", "no_work"]
    assert len(warehouse.query("SELECT * FROM counts")) == 2


@pytest.mark.parametrize(
    "source",
    [
        MIRROR.replace("steps:\n", "steps:\n" + COUNT),
        MIRROR + COUNT.replace("id: count,", "id: count, needs: [],"),
        MIRROR + COUNT + NEW_ORDERS,
        MIRROR.replace("steps:\n", f"steps:\n{COUNT}    on_error:\n"),
    ],
    ids=["before", "beside", "between", "only a handler loads"],
)
def test_a_step_that_does_not_wait_for_every_load_is_work(acme, warehouse, source):
    assert run_twice(apply(acme, source)) == ["success", "success"]
    assert len(warehouse.query("SELECT * FROM counts")) == 2


def test_a_new_empty_table_and_a_rejected_row_are_work(acme, mirror, shop):
    run_now(mirror)
    shop.query("CREATE TABLE refunds (id integer PRIMARY KEY)")
    assert run_twice(mirror) == ["success", "no_work"]

    apply(acme, MIRROR + "          tables: {refunds: {cast: {id: boolean}, max_error_percent: 100}}\n")
    shop.query("INSERT INTO refunds VALUES (7)")
    assert run_twice(mirror) == ["warning", "warning"]


def test_idle_runs_do_not_pile_up(mirror, warehouse, viewer, monkeypatch):
    monkeypatch.setattr(delete, "NO_WORK_KEPT", delete.timedelta())
    first = run_now(mirror)

    idle = [run_now(mirror) for _ in range(2)][-1]

    assert list(Run.objects.all()) == [idle, first]
    assert list(idle.nodes.values_list("path", "received", "iterations")) == [("shop", 5, 2)]
    assert {load.node.run for load in TableLoad.objects.all()} == {first}
    assert len(warehouse.query("SELECT 1 FROM towpath_ledger WHERE counts LIKE '%is_idle%'")) == 4
    assert "the history gets no entry" in client_for(viewer).get(f"/t/acme/runs/{idle.pk}/").text
