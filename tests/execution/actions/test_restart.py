import pytest
from django.core.files.storage import default_storage

from apps.core.errors import Refused
from apps.execution.actions.delete import delete_run, explain_no_delete
from apps.execution.actions.reset import reset_workflow, set_watermark
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import restart_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.nodes.models import LogLine, Node
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.workflows.agents import save_agent
from tests.support.cast import PRICES, apply, reload
from tests.support.orders import list_loaded
from tests.support.running import list_statuses, lose_worker, run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

NESTED = """
    name: nested
    steps:
      - id: outer
        for_each: {items: [a, b], as: region}
        steps:
          - id: inner
            for_each: {items: "range(1, 21)", as: day, parallel: 3}
            steps:
              - id: first
                sql: {connection: warehouse, run: "INSERT INTO done VALUES ('first', :region, :day)"}
              - id: second
                sql: {connection: warehouse, run: "INSERT INTO done VALUES ('second', :region, :day)"}
      - id: last
        sql: {connection: warehouse, run: "INSERT INTO done VALUES ('last', '', 0)"}
"""
CHAIN = """
    name: chain
    steps:
      - {id: a, sql: {connection: warehouse, run: "INSERT INTO done VALUES ('a', '', 0)"}}
      - {id: b, sql: {connection: warehouse, run: "INSERT INTO done VALUES ('b', '', 0)"}}
      - {id: c, sql: {connection: warehouse, run: "INSERT INTO done VALUES ('c', '', 0)"}}
"""


@pytest.fixture
def done(warehouse):
    warehouse.query("CREATE TABLE done (step, region, day)")
    return lambda: "".join(step for (step,) in warehouse.query("SELECT step FROM done"))


def restart(member, run, **options):
    restart_run(member=member, run=run, **options)
    work_off()
    return reload(run)


def test_restart_after_iteration_17_repeats_only_what_did_not_succeed(acme, warehouse, done, operator):
    warehouse.query(
        "CREATE TRIGGER fault BEFORE INSERT ON done "
        "WHEN (new.step, new.region, new.day) = ('second', 'b', 17) "
        "BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    run = run_now(apply(acme, NESTED))
    assert (run.status, run.error_step, run.loaded) == ("failed", "outer[2]/inner[17]/second", 79)
    warehouse.query("DROP TRIGGER fault")

    run = restart(operator, run)

    assert (run.status, run.error, run.restarts, run.loaded) == ("success", "", 1, 81)
    assert warehouse.query("SELECT count(*), count(DISTINCT step || region || day) FROM done") == [(81, 81)]
    attempts = run.nodes.filter(path="outer[2]/inner[17]/second")
    assert [(one.attempt, one.status, one.is_automatic) for one in attempts] == [
        (1, "failed", False),
        (2, "success", False),
    ]


def test_restart_from_a_node_repeats_it_and_what_needs_it(acme, done, operator):
    run = run_now(apply(acme, CHAIN))
    with pytest.raises(Refused, match="Nothing failed"):
        restart(operator, run)

    run = restart(operator, run, node=run.nodes.get(step="b"))

    assert (run.status, run.loaded, done()) == ("success", 3, "abcbc")


def test_restart_takes_the_runs_own_version_or_the_newest(acme, done, operator):
    run = run_now(apply(acme, CHAIN.replace("done VALUES ('b'", "dome VALUES ('b'")))
    apply(acme, CHAIN.replace("'c'", "'C'"))

    assert restart(operator, run).status == "failed"
    run = restart(operator, run, newest=True)

    assert (run.status, run.version.number, run.restarts, done()) == ("success", 2, 2, "abC")


def test_restart_count_restarts_by_itself(acme, done):
    broken = CHAIN.replace("done VALUES ('b'", "dome VALUES ('b'")

    run = run_now(apply(acme, broken + "    restart_count: 2\n    restart_delay: 0s\n"))

    assert (run.status, run.restarts, done()) == ("failed", 2, "a")
    assert [node.is_automatic for node in run.nodes.filter(step="b")] == [False, True, True]


@pytest.mark.parametrize(("idempotent", "attempts"), [("false", 1), ("true", 2)])
def test_a_step_that_cannot_be_rolled_back_is_repeated_only_if_idempotent(
    acme, warehouse, idempotent, attempts
):
    sql = "{connection: warehouse, run: SELECT x, transaction: false}"
    step = f"{{id: a, idempotent: {idempotent}, sql: {sql}}}"

    run = run_now(apply(acme, f"name: once\nrestart_count: 1\nrestart_delay: 0s\nsteps: [{step}]"))

    assert (run.status, run.nodes.count()) == ("failed", attempts)


@pytest.mark.parametrize(("idempotent", "ending"), [("false", "outcome_unknown"), ("true", "")])
def test_a_lost_task_is_repeated_only_if_idempotent(acme, idempotent, ending):
    step = f"{{id: a, idempotent: {idempotent}, task: {{name: wait, arguments: {{seconds: 0}}}}}}"

    run, _ = lose_worker(apply(acme, f"name: once\nsteps: [{step}]"), after_commit=False)
    work_off()

    assert (reload(run).is_active, reload(run).error_code) == (False, ending)


@pytest.mark.parametrize("after_commit", [True, False])
def test_restarting_an_unknown_outcome_loads_the_rows_once(acme, orders, warehouse, operator, after_commit):
    select_all = orders.version.source.replace("incremental: {column: id}", "")
    run, _ = lose_worker(apply(acme, select_all), after_commit=after_commit, unanswered=True)
    assert "being released" in explain_no_delete(command_line_member(acme), run)

    run = restart(operator, run)

    assert (run.status, run.loaded, list_loaded(warehouse)) == ("success", 3, [1, 2, 3])


def test_a_run_from_before_a_reset_is_not_restarted(acme, orders, editor):
    run = run_now(
        apply(acme, orders.version.source + "  - {id: b, sql: {connection: warehouse, run: SELECT x}}")
    )
    assert list_statuses(run) == {"load": "success", "b": "failed"}
    reset_workflow(member=editor, workflow=orders, truncate=True)
    work_off()

    with pytest.raises(Refused, match="has been reset since"):
        restart(editor, run)


def test_a_reset_that_changed_nothing_does_not_block_a_restart(acme, orders, shop, editor):
    run = run_now(orders)
    refused = set_watermark(member=editor, workflow=orders, step="load", value="2")
    shop.query("ALTER TABLE orders RENAME TO gone")
    work_off()
    shop.query("ALTER TABLE gone RENAME TO orders")
    assert reload(refused).status == "failed"

    assert restart(editor, run, node=run.nodes.get()).status == "success"


def test_restart_warns_where_a_later_run_has_made_up_for_the_failure(acme, warehouse, operator):
    workflow = apply(acme, CHAIN)
    failed = run_now(workflow)
    assert preview_restart(failed, member=operator).warnings == []
    warehouse.query("CREATE TABLE done (step, region, day)")

    later = run_now(workflow)

    [warning] = preview_restart(failed, member=operator).warnings
    assert warning.startswith(f"Run {later.pk} has succeeded since.")


def test_restarting_a_run_does_not_strand_the_one_that_it_queued(acme, warehouse, operator):
    source = """
        name: echo
        parameters: {again: true}
        steps:
          - {id: ask, sql: {connection: warehouse, run: SELECT 1}}
          - {id: again, if: again, workflow: {name: echo, wait: false, parameters: {again: false}}}
          - {id: fail, sql: {connection: warehouse, run: SELECT x}}
    """
    first = start(apply(acme, source))
    while reload(first).is_active:
        work_on(claim_node("default"))
    asking = claim_node("default")

    restart_run(member=operator, run=first)
    work_on(asking)
    work_off()

    assert [run.status for run in Run.objects.all()] == ["failed", "failed"]


def test_steps_in_a_loop_move_to_the_agent_of_the_newest_version(acme, warehouse, operator):
    save_agent(name="on-site", tenants=[acme])
    source = "name: days\nsteps: [{id: a, for_each: [1], sql: {connection: warehouse, run: SELECT x}}]"
    run = run_now(apply(acme, source))
    apply(acme, source.replace("SELECT x", "SELECT 1") + "\nagent: on-site")

    restart_run(member=operator, run=run, newest=True)
    work_off("on-site")

    assert reload(run).status == "success"


def test_a_nested_workflow_does_not_go_on_during_its_reset_or_on_a_withdrawn_agent(
    acme, orders, shop, editor
):
    save_agent(name="on-site", tenants=[acme])
    apply(acme, orders.version.source + "agent: on-site\n")
    shop.query("DROP TABLE orders")
    run = start(apply(acme, "name: outer\nsteps: [{id: inner, workflow: orders}]"))
    work_off("on-site")

    reset_workflow(member=editor, workflow=orders)
    with pytest.raises(Refused, match="orders is being reset"):
        restart(editor, run)

    work_off("on-site")
    save_agent(name="on-site", tenants=[])
    with pytest.raises(Refused, match="no agent `on-site`"):
        restart(editor, run)


def test_deleting_a_run_takes_its_nodes_log_and_rejected_rows(prices, inbox, tenant_admin):
    kept = run_now(prices)
    (inbox / "prices.csv").write_text(PRICES + "A-4,Cleat,ask\n")
    run = start(prices)
    with pytest.raises(Refused, match="still active"):
        delete_run(member=tenant_admin, run=run)
    work_off()
    stored = run.reject_parts.get().file.name

    delete_run(member=tenant_admin, run=run)

    assert not default_storage.exists(stored)
    assert {one.run_id for one in [*Node.objects.all(), *LogLine.objects.all()]} == {kept.pk}
