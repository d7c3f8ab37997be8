import pytest

from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.undo import preview_undo, undo_run
from apps.execution.restores.watermarks import refresh_watermarks
from apps.verification.models import Verification
from tests.execution.replicate.conftest import MIRROR
from tests.support.cast import apply, reload
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.support.verification import verify
from tests.workflows.test_confirmations import read_hidden

CURSOR = (
    MIRROR.replace("    steps:", "    undo: 1\n    steps:")
    + "          changes: cursor\n          cursor: [id]\n"
)


@pytest.fixture
def mirror(acme, shop, warehouse):
    workflow = apply(acme, CURSOR)
    run_now(workflow)
    return workflow


def list_marks(workflow):
    return dict(workflow.watermarks.values_list("stream", "value"))


def test_a_watermark_is_found_by_search_and_its_table_is_reset(mirror, warehouse, editor):
    warehouse.query("UPDATE customers SET email = 'wrong'")
    warehouse.query("UPDATE orders SET total = 0")
    assert run_now(mirror).status == "no_work"
    client = client_for(editor)
    page = client.get("/t/acme/workflows/mirror/", {"watermarks-q": "orders"}).text
    url = "/t/acme/workflows/mirror/reset/?table=orders"
    assert (url in page, "?table=customers" in page) == (True, False)

    client.post(url, read_hidden(client.get(url)))
    work_off()

    assert list_marks(mirror) == {'shop["customers"]': "2"}
    assert run_now(mirror).updated == 3


def test_the_watermarks_follow_the_definition_and_come_back_after_a_restore(acme, mirror):
    renamed = CURSOR.replace("id: shop", "id: store")
    apply(acme, renamed)
    mirror.watermarks.all().delete()
    assert list(refresh_watermarks()) == []
    assert list_marks(mirror) == {'store["customers"]': "2", 'store["orders"]': "3"}

    run_now(apply(acme, renamed.replace("connection: shop", "connection: shop, except: [orders]")))
    assert list_marks(mirror) == {'store["customers"]': "2"}
    assert list_marks(apply(acme, MIRROR)) == {}


def test_undo_takes_back_the_watermark_and_the_proof_even_after_a_reset_of_another_table(
    mirror, shop, editor, answered
):
    shop.query("INSERT INTO orders VALUES (4, 1, 1)")
    shop.query("DELETE FROM orders WHERE id = 1")
    bad = run_now(mirror)
    run_now(mirror)
    verify(mirror)
    reset_workflow(member=editor, workflow=mirror, table="customers")
    work_off()

    undo_run(member=editor, run=bad)
    work_off()

    assert list_marks(mirror)['shop["orders"]'] == "3"
    assert list(Verification.objects.filter(is_latest=True).values_list("table", flat=True)) == ["customers"]
    again = run_now(mirror)
    assert (again.inserted, again.deleted) == (1, 1)
    reset_workflow(member=editor, workflow=mirror, table="orders")
    work_off()
    assert "only until a Reset" in preview_undo(member=editor, run=again).refusal


def test_rejected_rows_behind_the_watermark_are_loaded_again(acme, shop, warehouse, editor):
    options = "          tables: {orders: {cast: {total: integer}, max_error_percent: 100}}\n"
    run = run_now(apply(acme, CURSOR + options))
    shop.query("UPDATE orders SET total = 1")

    again = reload_rejects(member=editor, node=run.nodes.get(label="orders"))
    work_off()

    assert (run.failed, reload(again).status) == (2, "success")
    assert warehouse.query("SELECT total FROM orders") == [(1,), (1,), (1,)]
