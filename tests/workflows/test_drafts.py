import pytest

from apps.core.errors import Refused
from apps.execution.actions.test_run import start_test_run
from apps.permissions.actions import Action
from apps.permissions.roles import save_role
from apps.workflows.models import Schedule
from apps.workflows.services import apply_workflow
from tests.support.api import make_client
from tests.support.cast import apply, join, reload
from tests.support.orders import list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, work_off

SCHEDULE = "schedule: {every: 1h, enabled: true}\n"


@pytest.mark.django_db(transaction=True)
def test_a_tested_draft_changes_nothing(editor, orders, shop, warehouse):
    run_now(orders)
    shop.sell(4)
    api, marks = make_client(editor), list(orders.watermarks.values())
    draft = orders.version.source.replace("orders, mode", "moved, mode") + SCHEDULE

    def test(**answer):
        return api.post("/api/v1/workflows/orders/test/", {"definition": draft, **answer})

    assert "keep or reset" in test().json()["detail"]
    for answer, rows in ("keep", 1), ("reset", 4):
        started = test(watermarks=answer).json()
        work_off()
        run = api.get(f"/api/v1/runs/{started['id']}/").json()
        assert (run["status"], run["version"], run["rows"]["received"]) == ("success", None, rows)

    assert [one["number"] for one in api.get("/api/v1/workflows/orders/versions/").json()["results"]] == [1]
    assert "moved" not in client_for(editor).get("/t/acme/workflows/orders/versions/").text
    assert (list(orders.watermarks.values()), Schedule.objects.count()) == (marks, 0)
    assert warehouse.query("SELECT name FROM sqlite_master WHERE name = 'moved'") == []
    assert (run_now(reload(orders)).loaded, list_loaded(warehouse)) == (1, [1, 2, 3, 4])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("target", ["warehouse, table: orders", "inbox, path: orders.csv"])
def test_a_reset_that_was_only_tested_is_not_in_the_targets_ledger(acme, editor, orders, shop, inbox, target):
    source = orders.version.source.replace("warehouse, table: orders", target)
    run_now(orders := apply(acme, source))
    shop.query("CREATE VIEW later AS SELECT id + 10 AS id, item FROM orders")

    draft = source.replace("shop, table: orders", "shop, table: later")
    tested = start_test_run(member=editor, workflow=orders, source=draft, watermarks="reset")
    work_off()
    shop.sell(4)

    assert (reload(tested).received, run_now(orders).loaded) == (3, 1)


def test_the_editor_asks_for_a_drafts_parameters(editor, prices):
    client, page = client_for(editor), "/t/acme/workflows/prices/edit/"
    source = prices.version.source + "parameters: {region: {type: text}}\n"
    form = {"source": source, "base_version": 1, "test": ""}

    assert "Give the parameters" in client.post(page, form).text
    assert not prices.runs.exists()
    client.post(page, form | {"parameter_region": "north"})
    assert prices.runs.get().parameters == {"region": "north"}


def test_edit_without_run_neither_tests_nor_switches_a_schedule_on(acme, tenant_admin, prices):
    save_role(member=tenant_admin, name="author", grants={"lake": [Action.VIEW, Action.EDIT]})
    author, source = join(acme, "author", "author"), prices.version.source

    assert (
        make_client(author).post("/api/v1/workflows/prices/test/", {"definition": source}).status_code == 403
    )
    with pytest.raises(Refused, match="needs the permission run"):
        apply_workflow(member=author, source=source + SCHEDULE)
    assert not Schedule.objects.exists()
