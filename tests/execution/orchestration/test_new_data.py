import pytest

from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.execution.worker.recovery import recover_lost_nodes
from apps.permissions.members import command_line_member
from tests.support.cast import LOAD_PRICES, PRICES, apply, reload
from tests.support.running import lose_worker, read_log, run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)

COUNT = """\
      - id: count
        sql: {connection: warehouse, run: "INSERT INTO counts SELECT count(*) FROM prices"}
"""
TIDY = "name: tidy\nsteps:\n  - {id: tidy, sql: {connection: warehouse, run: SELECT 1}}\n"


def list_new(run):
    return sorted(run.nodes.exclude(new_data_at=None).values_list("path", flat=True))


def test_an_unchanged_file_is_new_only_once_whatever_the_steps_after_it_write(acme, prices, inbox, warehouse):
    warehouse.query("CREATE TABLE counts (n)")
    prices = apply(acme, LOAD_PRICES + COUNT)
    first, again = run_now(prices), run_now(prices)
    (inbox / "prices.csv").write_text(PRICES.replace("7.25", "7.50"))
    changed = run_now(prices)

    assert (first.new_data_at, list_new(first)) == (first.nodes.get(step="load").finished_at, ["load"])
    assert (again.status, again.new_data_at, list_new(again)) == ("success", None, [])
    assert "same rows as in the last load" in read_log(again)
    assert changed.new_data_at > first.new_data_at


def test_an_unchanged_file_is_new_after_a_reset_only_if_that_truncated(acme, prices):
    def is_new_after(*resets):
        for options in resets:
            reset_workflow(member=command_line_member(acme), workflow=prices, **options)
            work_off()
        run = run_now(prices)
        assert run.status == "success"
        return bool(run.new_data_at)

    run_now(prices)
    assert not is_new_after({}, {"table": "prices"})
    assert is_new_after({}, {"truncate": True})


def test_new_rows_are_new_data_and_no_work_is_not(orders, shop):
    first, idle = run_now(orders), run_now(orders)
    shop.sell(4)

    assert [bool(run.new_data_at) for run in (first, idle, run_now(orders))] == [True, False, True]


def test_the_run_that_finishes_a_failed_runs_work_takes_over_its_time(acme, prices, warehouse):
    prices = apply(acme, LOAD_PRICES + COUNT)
    failures = [run_now(prices), run_now(prices)]
    warehouse.query("CREATE TABLE counts (n)")
    success = run_now(prices)

    assert [run.status for run in (*failures, success)] == ["failed", "failed", "success"]
    assert success.new_data_at == failures[0].nodes.get(step="load").finished_at
    assert run_now(prices).new_data_at is None


def test_so_does_the_run_after_a_step_that_ran_alone(prices):
    alone = run_now(prices, first_step="load")

    assert alone.new_data_at
    assert run_now(prices, first_step="load").new_data_at is None
    assert run_now(prices).new_data_at == alone.new_data_at


def test_a_restart_does_not_make_the_data_younger(acme, prices, warehouse, operator):
    failed = run_now(apply(acme, LOAD_PRICES + COUNT))
    warehouse.query("CREATE TABLE counts (n)")
    restart_run(member=operator, run=failed)
    work_off()

    assert failed.new_data_at
    assert (reload(failed).status, reload(failed).new_data_at) == ("success", failed.new_data_at)


def test_a_workflow_without_copies_brings_new_data_by_succeeding(acme, warehouse):
    run = run_now(apply(acme, TIDY))
    failed = run_now(apply(acme, TIDY.replace("SELECT 1", "SELECT nothing")))

    assert (run.new_data_at, failed.new_data_at) == (run.finished_at, None)


def test_the_copies_of_nested_workflows_decide_for_their_caller(acme, prices):
    apply(acme, TIDY)
    steps = "  - {id: a, workflow: {name: prices}}\n  - {id: b, workflow: {name: tidy}}\n"
    both = apply(acme, f"name: both\nsteps:\n{steps}")
    first, again = run_now(both), run_now(both)

    assert (bool(first.new_data_at), list_new(first)) == (True, ["a", "a/load", "b"])
    assert (again.new_data_at, list_new(again)) == (None, ["b"])


@pytest.mark.parametrize("is_repeat", [False, True])
def test_a_lost_workers_commit_is_judged_by_the_ledger(prices, is_repeat):
    if is_repeat:
        run_now(prices)
    run, _ = lose_worker(prices, after_commit=True)
    recover_lost_nodes("default")
    work_off()

    assert (reload(run).status, reload(run).new_data_at is None) == ("success", is_repeat)
