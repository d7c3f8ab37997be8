from io import BytesIO
from zipfile import ZipFile

import pytest

from apps.core.errors import Invalid
from apps.execution.actions.reset import set_watermark
from apps.execution.actions.set_range import explain_no_range
from apps.execution.actions.test_run import start_test_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.table_locks import take_locks
from apps.monitoring.models import Rollup
from apps.monitoring.rollups import update_rollups
from tests.execution.replicate.conftest import MIRROR
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.running import Died, list_statuses, run_now, run_step, start, work_off


def test_a_test_run_counts_the_changes_and_keeps_none(mirror, shop, warehouse, editor):
    run_now(mirror)
    shop.query("DELETE FROM orders WHERE id = 1")
    shop.query("CREATE TABLE refunds AS SELECT * FROM orders")

    test = start_test_run(member=editor, workflow=mirror, source=mirror.version.source + "# a draft")
    work_off()

    assert (reload(test).status, reload(test).inserted, reload(test).deleted) == ("success", 2, 1)
    assert len(warehouse.query("SELECT * FROM orders")) == 3
    assert warehouse.query("SELECT * FROM sqlite_master WHERE name = 'refunds'") == []
    assert [item["table"] for item in mirror.table_lists.get().items] == ["customers", "orders"]


def test_loading_rejected_rows_again_compares_that_table_alone(acme, shop, warehouse, editor):
    shop.query("UPDATE customers SET email = '5' WHERE id = 1")
    options = "          tables: {customers: {cast: {email: integer}, max_error_percent: 50}}\n"
    run, api = run_now(apply(acme, MIRROR + options)), make_client(editor)
    url = f"/api/v1/runs/{run.pk}/rejects"
    archive = ZipFile(BytesIO(api.get(f"{url}/download/").getvalue()))
    assert b"shop[customers]" in archive.read("rejected-rows.csv")
    shop.query("UPDATE customers SET email = '6' WHERE id = 2")
    shop.query("DELETE FROM orders WHERE id = 1")

    api.post(f"{url}/reload/", {"step": "shop[customers]"}, format="json")
    work_off()

    assert list_statuses(run.workflow.runs.first()) == {"shop": "success", "shop[customers]": "success"}
    assert warehouse.query("SELECT * FROM customers") == [(1, 5), (2, 6)]
    assert len(warehouse.query("SELECT * FROM orders")) == 3


def test_a_table_waits_for_its_lock(mirror):
    start(mirror)
    work_on(claim_node("default"))
    holder = claim_node("default")

    def hold(tables):
        take_locks(holder, tables)
        raise Died

    with pytest.raises(Died):
        run_step(holder, hold)

    assert list_statuses(run_now(mirror))["shop[customers]"] == "waiting"


def test_lineage_and_the_dashboards_know_each_table_and_a_range_is_refused(mirror, editor):
    assert "keeps whole tables equal" in explain_no_range(mirror)
    with pytest.raises(Invalid, match="Reset a table"):
        set_watermark(member=editor, workflow=mirror, step='shop["orders"]', value="1")
    run_now(mirror)
    run_now(mirror)
    update_rollups()

    tables = make_client(editor).get("/api/v1/tables/").json()["results"]

    assert {(one["name"], bool(one["written_by"]), bool(one["read_by"])) for one in tables} == {
        (f"{connection}: {table}", connection == "warehouse", connection == "shop")
        for connection in ("shop", "warehouse")
        for table in ("customers", "orders")
    }
    assert list(Rollup.objects.values_list("source", "received", "loaded")) == [("shop", 5, 5)]
