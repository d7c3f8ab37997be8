import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.execution.actions import start as starting
from apps.execution.orchestration import planning_pass
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.runs.models import Run
from apps.workflows.services import apply_workflow
from apps.workflows.validation import InvalidDefinition
from tests.support.cast import apply, reload
from tests.support.orders import list_loaded
from tests.support.running import list_statuses, run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def note(value):
    return f'sql: {{connection: warehouse, run: "INSERT INTO notes VALUES ({value})"}}'


BROKEN = "sql: {connection: warehouse, run: SELECT * FROM nowhere}"


@pytest.fixture
def notes(warehouse):
    warehouse.query("CREATE TABLE notes (text)")
    return lambda: [text for (text,) in warehouse.query("SELECT * FROM notes")]


def test_a_condition_and_a_later_step_use_an_earlier_ones_output(acme, notes):
    workflow = apply(
        acme,
        f"""
        name: branches
        steps:
          - id: ask
            sql: {{connection: warehouse, run: "SELECT 12.5 AS total"}}
          - id: small
            if: steps.ask.total < 10
            steps: [{{id: never, {note(1)}}}]
          - id: large
            if: steps.ask.total >= 10
            with: {{twice: "{{{{ steps.ask.total * 2 }}}}"}}
            {note(":twice")}
        """,
    )

    run = run_now(workflow)

    assert list_statuses(run) == {"ask": "success", "small": "skipped", "large": "success"}
    assert (run.status, notes()) == ("success", [25])


def test_loops_go_over_rows_and_files_and_each_item_has_its_own_watermark(
    acme, shop, inbox, warehouse, notes
):
    for name in ("a.csv", "b.csv"):
        (inbox / name).touch()
    workflow = apply(
        acme,
        f"""
        name: loops
        steps:
          - id: parity
            for_each: {{connection: shop, query: "SELECT 1 AS rest, random() AS noise UNION ALL SELECT 0, 0"}}
            copy:
              from: {{connection: shop, query: "SELECT * FROM orders WHERE id % 2 = :item_rest"}}
              to: {{connection: warehouse, table: orders}}
              incremental: {{column: id, lookback: 0}}
          - id: files
            for_each: {{connection: inbox, path: "*.csv", as: file}}
            {note(":file")}
        """,
    )

    first = run_now(workflow)
    shop.sell(4)
    second = run_now(workflow)

    assert (first.status, second.nodes.get(path="parity").loaded) == ("success", 1)
    assert list_loaded(warehouse) == [1, 2, 3, 4]
    assert [str(mark) for mark in workflow.watermarks.all()] == ['parity["0"]: 4', 'parity["1"]: 3']
    assert notes() == ["a.csv", "b.csv"] * 2


def test_a_retry_waits_and_links_to_the_attempt_before(acme, warehouse):
    run = run_now(apply(acme, f"name: flaky\nsteps: [{{id: one, retries: 2, retry_delay: 1h, {BROKEN}}}]"))
    first, second = run.nodes.all()
    assert (run.status, run.restarts, second.previous, second.is_automatic) == ("running", 1, first, True)
    assert (second.ready_at - first.finished_at).total_seconds() == 3600

    warehouse.query("CREATE TABLE nowhere (a)")
    run.nodes.filter(pk=second.pk).update(ready_at=first.finished_at)
    work_off()

    assert (reload(run).status, reload(run).error) == ("success", "")


def test_handlers_see_the_error_and_an_ignored_one_is_a_warning(acme, notes):
    workflow = apply(
        acme,
        f"""
        name: handled
        on_error: [{{id: last, {note("'run: ' || :error_step")}}}]
        steps:
          - id: minor
            ignore_errors: true
            on_error: [{{id: tell, {note("'step: ' || :error_step")}}}]
            {BROKEN}
          - id: major
            steps: [{{id: inner, {BROKEN}}}]
        """,
    )

    run = run_now(workflow)

    assert (run.status, run.error_step) == ("failed", "major/inner")
    assert list_statuses(run)["minor"] == "warning"
    assert notes() == ["step: minor", "run: major/inner"]


def test_a_nested_workflow_shares_its_watermark_and_its_parents_table(acme, orders, shop, warehouse):
    touch = "sql: {connection: warehouse, run: SELECT 1, writes: [orders]}"
    parent = apply(
        acme, f"name: all\nsteps: [{{id: own, {touch}}}, {{id: sub, needs: [], workflow: orders}}]"
    )
    run_now(orders)
    shop.sell(4)

    run = run_now(parent)

    assert list_statuses(run) == {"own": "success", "sub": "success", "sub/load": "success"}
    assert (run.loaded, list_loaded(warehouse), str(orders.watermarks.get())) == (1, [1, 2, 3, 4], "load: 4")


def test_workflows_nest_twelve_deep_and_pass_parameters(acme, notes):
    apply(acme, f"name: w0\nparameters: {{n: 0}}\nsteps: [{{id: s, {note(':n')}}}]")
    for level in range(1, 13):
        call = f'{{name: w{level - 1}, parameters: {{n: "{{{{ n + 1 }}}}"}}}}'
        top = apply(acme, f"name: w{level}\nparameters: {{n: 0}}\nsteps: [{{id: s, workflow: {call}}}]")

    assert (run_now(top).status, notes()) == ("success", [12])


def test_a_workflow_that_queues_itself_ends_when_there_is_no_work(acme, orders, monkeypatch):
    monkeypatch.setattr(starting, "MAX_GENERATIONS", 3)
    again = "  - {id: again, workflow: {name: orders, wait: false}}\n"
    first = run_now(apply(acme, orders.version.source + again))

    last = Run.objects.first()

    assert (first.status, last.status, last.caused_by, last.trigger) == (
        "success",
        "no_work",
        first,
        "workflow",
    )


def test_an_endless_chain_of_queued_runs_is_cut(acme, monkeypatch):
    monkeypatch.setattr(starting, "MAX_GENERATIONS", 3)

    run_now(apply(acme, "name: echo\nsteps: [{id: again, workflow: {name: echo, wait: false}}]"))

    assert [run.status for run in Run.objects.all()] == ["failed", "success", "success", "success"]


def test_nesting_needs_the_permission_and_cannot_form_a_cycle(acme, prices, editor):
    outer = "name: outer\ntype: export\nsteps: [{id: a, workflow: prices}]"
    apply_workflow(member=editor, source=outer)
    with pytest.raises(InvalidDefinition, match="in itself"):
        apply_workflow(member=editor, source="name: prices\nsteps: [{id: a, workflow: outer}]")

    editor.role.grants.filter(type="lake", action="run").delete()
    with pytest.raises(InvalidDefinition, match="no workflow `prices` that you may run"):
        apply_workflow(member=reload(editor), source=outer)


def test_a_test_run_reports_and_leaves_nothing(acme, orders, warehouse):
    wait = "  - {id: nap, task: {name: wait, arguments: {seconds: 30}}}\n"

    run = run_now(apply(acme, orders.version.source + wait), scope="test")

    assert (run.loaded, list_statuses(run)) == (3, {"load": "success", "nap": "skipped"})
    assert (warehouse.query("SELECT name FROM sqlite_master"), orders.watermarks.count()) == ([], 0)


@pytest.mark.parametrize(
    ("first", "last", "written"),
    [("b", None, [2]), ("g", "d", [2, 3, 4]), ("c", None, [3]), (None, "b", [1, 2])],
)
def test_only_the_chosen_steps_run(acme, notes, first, last, written):
    group = f"{{id: g, steps: [{{id: b, {note(2)}}}, {{id: c, {note(3)}}}]}}"
    workflow = apply(acme, f"name: some\nsteps: [{{id: a, {note(1)}}}, {group}, {{id: d, {note(4)}}}]")

    run = run_now(workflow, first_step=first, last_step=last)

    assert (run.status, run.scope, notes()) == ("success", "single_node", written)


def test_planning_reads_no_more_in_a_long_loop(acme, notes):
    def count_queries(length):
        start(apply(acme, f"name: n{length}\nsteps: [{{id: l, for_each: range({length}), {note(':item')}}}]"))
        node = claim_node("default", run=Run.objects.first())
        with CaptureQueriesContext(connection) as queries:
            work_on(node)
        return len(queries), Run.objects.first().nodes.count()

    assert count_queries(100_000) == count_queries(10)


def test_a_loop_that_needs_no_worker_yields_periodically(acme, notes, monkeypatch):
    monkeypatch.setattr(planning_pass, "NODES_PER_PASS", 10)
    body = f"[{{id: rare, if: item == 29, {note(':item')}}}]"

    run = start(apply(acme, f"name: idle\nsteps: [{{id: l, for_each: range(30), steps: {body}}}]"))
    assert run.nodes.count() < 15
    work_off()

    assert (reload(run).status, notes()) == ("success", [29])
