import psycopg
import pytest

from apps.execution.actions.undo import explain_no_undo, find_newest_load, undo_run
from tests.execution.replicate.conftest import MIRROR, ORDERS
from tests.execution.replicate.test_no_work import MERGE
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.running import run_now, work_off

UNDOABLE = MIRROR.replace("    steps:", "    undo: 1\n    steps:")


def test_undo_takes_back_every_table_even_after_idle_runs(acme, shop, postgres_url, editor, answered):
    def read_all():
        with psycopg.connect(postgres_url) as database:
            return [
                database.execute(f"TABLE {table} ORDER BY id").fetchall() for table in ("customers", "orders")
            ]

    connect(acme, "warehouse", postgres_url)
    shop.query("CREATE TABLE same AS SELECT * FROM orders")
    workflow = apply(acme, UNDOABLE)
    run_now(workflow)
    before = read_all()
    shop.query("UPDATE customers SET email = 'x' WHERE id = 1")
    shop.query("UPDATE orders SET id = 9 WHERE id = 3")
    bad = run_now(workflow)
    assert (run_now(workflow).status, find_newest_load(editor, workflow)) == ("no_work", bad)
    api, url = make_client(editor), f"/api/v1/runs/{bad.pk}/undo/"

    preview = api.get(url).json()
    api.post(url, {"confirmation": preview["confirmation"]}, format="json")
    work_off()

    assert (len(preview["tables"]), preview["staying"], read_all()) == (2, [], before)
    again = run_now(workflow)
    assert (again.inserted, again.updated, again.deleted) == (1, 1, 1)


@pytest.mark.parametrize("source", [ORDERS, MERGE], ids=["replicate", "merge"])
def test_only_a_later_change_stands_in_the_way(acme, shop, warehouse, editor, source):
    workflow = apply(acme, source + "    undo: 1\n")
    first = run_now(workflow)
    unchanged = run_now(apply(acme, source + "    undo: 2\n"))
    assert (unchanged.status, explain_no_undo(editor, first)) == ("success", "")
    assert "changed no rows" in explain_no_undo(editor, unchanged)
    shop.query("DELETE FROM orders WHERE id = 1")

    later = run_now(workflow)

    assert f"by run {later.pk}" in explain_no_undo(editor, reload(first))


@pytest.mark.parametrize("source", [ORDERS, MERGE], ids=["replicate", "merge"])
def test_a_later_load_of_another_scope_is_not_in_the_way(
    acme, globex, shop, warehouse, editor, answered, source
):
    connect(globex, "shop", f"sqlite:///{shop.path}")
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    source = source.replace("warehouse", "warehouse, scope: {tenant: '{{ run.tenant }}'}") + "    undo: 1\n"
    ours = run_now(apply(acme, source))
    assert run_now(apply(globex, source)).loaded == 3

    undo_run(member=editor, run=ours)
    work_off()

    assert warehouse.query("SELECT tenant, count(*) FROM orders GROUP BY 1") == [("globex", 3)]
