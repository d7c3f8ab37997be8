import pytest

from apps.execution.actions.restart.restored import can_run_twice
from apps.permissions.members import command_line_member
from apps.workflows.archive import archive_workflow
from apps.workflows.connections import change_connection
from apps.workflows.streams import name_in_ledger
from tests.execution.replicate.conftest import MIRROR
from tests.support.cast import Warehouse, apply, connect
from tests.support.running import list_statuses, run_now

CURSOR = MIRROR + "          changes: cursor\n          cursor: [id]\n"


@pytest.fixture
def branch(acme, tmp_path):
    """A second source, with other orders and a table of its own."""
    branch = Warehouse(tmp_path / "branch.db")
    branch.query("CREATE TABLE orders (id integer PRIMARY KEY, customer integer, total real)")
    branch.query("INSERT INTO orders VALUES (1, 8, 1.5), (4, 8, 2.5)")
    branch.query("CREATE TABLE staff AS SELECT 1 AS id")
    connect(acme, "branch", f"sqlite:///{branch.path}")
    return branch


def test_two_workflows_do_not_undo_each_others_work(acme, mirror, branch, warehouse, editor):
    run_now(mirror)
    rival = apply(acme, MIRROR.replace("mirror", "rival").replace("connection: shop", "connection: branch"))

    run = run_now(rival)

    assert (run.error_code, list_statuses(run)["shop[staff]"]) == ("table_refused", "success")
    assert "The step `shop` of mirror loads other rows into orders" in run.error
    assert run_now(mirror).status == "no_work"
    archive_workflow(member=editor, workflow=mirror)
    assert run_now(rival).error_code != "table_refused"


def test_two_steps_share_a_table_only_with_their_own_scopes(acme, shop, branch, warehouse):
    def run(name, first, second):
        steps = [
            f"{{id: {source}, replicate: {{from: {{connection: {source}}}, to: {{{to}}}}}}}"
            for source, scope in (("shop", first), ("branch", second))
            for to in [f"connection: warehouse, prefix: {name}_, scope: {{site: {scope}}}"]
        ]
        return run_now(apply(acme, f"{{name: {name}, steps: [{', '.join(steps)}]}}"))

    assert run("same", "a", "a").status == "failed"
    assert (run("own", "a", "b").status, len(warehouse.query("SELECT * FROM own_orders"))) == ("success", 5)


def test_no_change_of_a_replicate_step_asks_to_keep_or_reset(acme, shop, branch, warehouse):
    workflow = apply(acme, CURSOR)
    run_now(workflow)
    renamed = CURSOR.replace("id: shop", "id: store").replace(
        "name: mirror", "name: copy\n    renamed_from: mirror"
    )
    workflow = apply(acme, renamed + "          tables: {orders: {compute: {twice: total * 2}}}\n")
    assert name_in_ledger(workflow.version, "store") == "shop"
    assert run_now(workflow).updated == 3
    connection = acme.connections.get(name="shop")

    change_connection(member=command_line_member(acme), connection=connection, url=f"sqlite:///{branch.path}")

    run_now(workflow)
    assert warehouse.query("SELECT id, twice FROM orders") == [(1, 3), (4, 5)]


def test_a_copy_may_become_a_replicate_step_and_back(acme, shop, warehouse):
    places = "from: {connection: shop, table: orders}, to: {connection: warehouse, table: log, mode: merge}"
    plain = f"{{name: mirror, steps: [{{id: shop, copy: {{{places}, incremental: {{column: id}}}}}}]}}"
    run_now(apply(acme, plain))

    workflow = apply(acme, MIRROR)
    assert can_run_twice(workflow.version)
    assert (workflow.watermarks.count(), run_now(workflow).loaded) == (0, 5)
    assert run_now(apply(acme, plain)).received == 3
