import pytest

from apps.execution.actions import delete
from apps.execution.actions.restart.service import restart_run
from apps.execution.models import TableLoad
from apps.ops.cli.progress import Progress
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.execution.replicate.conftest import MIRROR, ORDERS
from tests.execution.replicate.test_run_page import read
from tests.support.cast import apply, reload
from tests.support.running import run_now, work_off
from tests.support.verification import verify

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


@pytest.mark.parametrize("loads", [MIRROR + NEW_ORDERS, MERGE], ids=["mixed", "merge"])
def test_a_run_that_changes_nothing_skips_what_follows_but_the_checks(acme, shop, warehouse, loads):
    workflow = apply(acme, loads + COUNT + CHECK)
    assert run_twice(workflow) == ["success", "no_work"]
    shop.query("DELETE FROM orders WHERE id = 1")
    assert run_now(workflow).status == "success"
    warehouse.query("INSERT INTO problems VALUES (1)")

    assert run_now(workflow).error_code == "check_failed"
    assert len(warehouse.query("SELECT * FROM counts")) == 2


def test_a_later_step_catches_up_after_any_run_that_loaded_rows_without_it(acme, shop, warehouse):
    workflow = apply(acme, ORDERS + COUNT)
    outer = apply(acme, "{name: outer, steps: [{id: inner, workflow: mirror}]}")
    warehouse.query("DROP TABLE counts")
    assert run_now(workflow).status == "failed"
    warehouse.query("CREATE TABLE counts (n)")
    assert run_now(workflow).status == "success"

    shop.query("DELETE FROM orders WHERE id = 1")
    chosen = run_now(workflow, first_step="shop")
    assert (chosen.deleted, run_now(workflow).status) == (1, "success")

    shop.query("DELETE FROM orders WHERE id = 2")
    restart_run(member=command_line_member(acme), run=chosen, node=chosen.nodes.get(kind="loop"))
    work_off()
    assert (reload(chosen).deleted, run_now(workflow).status) == (1, "success")

    shop.query("UPDATE orders SET total = 0")
    assert verify(outer, repair=True).updated == 1
    assert run_twice(workflow) == ["success", "no_work"]
    assert len(warehouse.query("SELECT * FROM counts")) == 4


def test_a_step_that_does_not_wait_for_every_load_is_work(acme, warehouse):
    beside = MIRROR + COUNT.replace("id: count,", "id: count, needs: [],")
    only_a_handler_loads = MIRROR.replace("steps:\n", f"steps:\n{COUNT}    on_error:\n")
    for source in beside, MIRROR + COUNT + NEW_ORDERS, only_a_handler_loads:
        assert apply(acme, source).definition.after_loads is None

    assert run_twice(apply(acme, ORDERS.replace("steps:\n", "steps:\n" + COUNT))) == ["success", "success"]
    assert len(warehouse.query("SELECT * FROM counts")) == 2


def test_a_new_empty_table_and_a_rejected_row_are_work(acme, shop):
    source = MIRROR.replace("connection: shop", "connection: shop, except: [customers]")
    mirror = apply(acme, source)
    run_now(mirror)
    shop.query("CREATE TABLE refunds (id integer PRIMARY KEY)")
    assert run_now(mirror).status == "success"

    apply(acme, source + "          tables: {refunds: {cast: {id: boolean}, max_error_percent: 100}}\n")
    shop.query("INSERT INTO refunds VALUES (7)")
    assert run_twice(mirror) == ["warning", "warning"]


def test_idle_runs_do_not_pile_up(mirror, warehouse, viewer, monkeypatch, capsys):
    monkeypatch.setattr(delete, "NO_WORK_KEPT", delete.timedelta())
    first = run_now(mirror)

    idle = [run_now(mirror) for _ in range(2)][-1]

    assert list(Run.objects.all()) == [idle, first]
    assert list(idle.nodes.values_list("path", "received", "iterations")) == [("shop", 5, 2)]
    assert {load.node.run for load in TableLoad.objects.all()} == {first}
    assert len(warehouse.query("SELECT 1 FROM towpath_ledger WHERE counts LIKE '%is_idle%'")) == 4
    page = read(viewer, idle)
    assert "the history gets no entry" in page
    assert "2 tables 2 unchanged" in page
    Progress(stderr=False).show(idle)
    assert "2 tables: 2 unchanged" in capsys.readouterr().out
