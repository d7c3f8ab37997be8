from textwrap import dedent

import psycopg
import pytest

from apps.core.errors import Refused
from apps.execution.actions.reset import reset_workflow, set_watermark
from apps.execution.actions.restart.service import restart_run
from apps.permissions.members import command_line_member
from apps.workflows.keep_or_reset import Unanswered
from apps.workflows.services import apply_workflow
from tests.support.cast import Warehouse, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.running import run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)
SOURCE = dedent(LOAD_ORDERS).lstrip()


@pytest.fixture
def save(acme, orders):
    run_now(orders)
    return lambda source, **more: (
        apply_workflow(member=command_line_member(acme), source=source, **more).workflow
    )


def load(workflow):
    run = run_now(workflow)
    assert run.status in ("success", "no_work"), run.error
    return run.loaded


def write_to(connection, table):
    return SOURCE.replace("warehouse, table: orders", f"{connection}, table: {table}")


def test_renames_keep_the_watermark_and_new_names_get_their_own(save, shop, warehouse):
    renamed = SOURCE.replace("name: orders", "name: sales\nrenamed_from: orders")
    renamed = renamed.replace("id: load", "id: fetch\n    renamed_from: load")
    sales = save(renamed)
    shop.sell(4)

    assert (load(sales), list_loaded(warehouse)) == (1, [1, 2, 3, 4])
    assert list(sales.runs.values_list("workflow_name", flat=True)) == ["sales", "sales"]
    assert list(sales.watermarks.values_list("stream", "value")) == [("fetch", "4")]
    assert load(save(SOURCE)) == 4
    assert load(save(renamed + SOURCE.partition("steps:\n")[2])) == 4


def test_a_step_renamed_without_saying_so_is_asked_about(save):
    with pytest.raises(Unanswered, match="in the place of `load`"):
        save(SOURCE.replace("id: load", "id: fetch"))

    assert load(save(SOURCE.replace("id: load", "id: fetch"), watermarks="keep")) == 0


@pytest.mark.parametrize(("answer", "loaded"), [("keep", 1), ("reset", 4)])
@pytest.mark.parametrize("change", ["source", "table", "connection"])
def test_the_answer_holds_in_the_ledger(save, acme, shop, tmp_path, change, answer, loaded):
    connect(acme, "lake", f"sqlite:///{tmp_path}/lake.db")
    shop.query("CREATE VIEW sold AS SELECT * FROM orders")
    source = {
        "source": SOURCE.replace("shop, table: orders", "shop, table: sold"),
        "table": write_to("warehouse", "moved"),
        "connection": write_to("lake", "orders"),
    }[change]
    if (change, answer) == ("source", "reset"):
        Warehouse(tmp_path / "warehouse.db").query("DELETE FROM orders")
    shop.sell(4)
    with pytest.raises(Unanswered):
        save(source)

    workflow = save(source, watermarks=answer)

    assert load(workflow) == loaded
    shop.sell(5)
    assert load(workflow) == 1


@pytest.mark.parametrize(("answer", "loaded"), [("keep", [1, 1, 1, 1, 1]), ("reset", [4, 5, 6, 7, 8])])
def test_the_answer_holds_for_postgres_and_files(save, acme, shop, postgres_url, tmp_path, answer, loaded):
    (tmp_path / "out").mkdir()
    connect(acme, "pg", postgres_url)
    connect(acme, "out", f"file://{tmp_path}/out")
    targets = ["pg, table: a", "pg, table: b", "out, path: a.csv", "out, path: b.csv", "pg, table: c"]

    for sale, target in enumerate(targets, start=4):
        shop.sell(sale)
        workflow = save(SOURCE.replace("warehouse, table: orders", target), watermarks=answer)
        assert (load(workflow), load(workflow)) == (loaded[sale - 4], 0), target

    with psycopg.connect(postgres_url) as database:
        tables = [database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in "abc"]
    files = [len((tmp_path / "out" / name).read_text().splitlines()) - 1 for name in ("a.csv", "b.csv")]
    assert [*tables[:2], *files, tables[2]] == loaded


@pytest.mark.usefixtures("answered")
def test_a_kept_watermark_follows_several_moves_and_yields_to_a_reset(save, acme, shop, tmp_path, editor):
    connect(acme, "lake", f"sqlite:///{tmp_path}/lake.db")
    save(write_to("warehouse", "never_run"), watermarks="keep")
    shop.sell(4)
    assert load(save(write_to("lake", "orders"), watermarks="keep")) == 1
    shop.sell(5)
    assert load(save(SOURCE, watermarks="keep")) == 1

    workflow = save(write_to("lake", "other"), watermarks="keep")
    reset_workflow(member=editor, workflow=workflow)
    work_off()
    assert not workflow.watermarks.exists()
    assert load(workflow) == 5

    workflow = save(write_to("lake", "by_hand"), watermarks="reset")
    set_watermark(member=editor, workflow=workflow, step="load", value="3")
    work_off()
    assert load(workflow) == 2


def test_a_run_is_not_restarted_into_the_former_target(save, orders, shop, editor):
    shop.query("ALTER TABLE orders RENAME TO sold")
    failed = run_now(orders)
    save(write_to("warehouse", "moved"), watermarks="keep")

    with pytest.raises(Refused, match="Use the newest version"):
        restart_run(member=editor, run=failed)


def test_a_called_workflow_keeps_its_name(save, orders):
    save("name: nightly\nsteps: [{id: all, workflow: orders}]")

    with pytest.raises(Refused, match="nightly calls orders"):
        save(SOURCE.replace("name: orders", "name: sales"), workflow=orders)
    assert reload(orders).name == "orders"
