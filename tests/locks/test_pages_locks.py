import re

import pytest
from playwright.sync_api import expect

from apps.locks.models import Lock
from apps.permissions.models import Grant
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import reload
from tests.support.pages import client_for, sign_in
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for


@pytest.fixture
def holder(depot, worker):
    run = start(depot.add_writer("payroll"))
    depot.wait_for_session()
    return run


@pytest.fixture
def waiter(depot, holder):
    run = start(depot.add_writer("sales", then="SELECT 1"))
    wait_for(lambda: reload(run).status == "waiting")
    return run


def test_an_admin_follows_a_wait_to_its_lock_and_releases_it(page, live_server, depot, waiter, tenant_admin):
    sign_in(page, f"{live_server.url}/t/acme/runs/{waiter.pk}/", tenant_admin)
    wait = page.locator("#summary .tp-problem")
    expect(wait).to_contain_text(re.compile(r"waiting for .*orders\. payroll #\d+ has held it since \d{4}-"))

    wait.get_by_role("link", name="Locks").click()
    expect(page.locator("#locks .tp-status")).to_have_text(["Held", "Waiting"])
    page.get_by_role("link", name="Force release").first.click()
    page.get_by_role("button", name="Force release").click()

    assert wait_until_ended(waiter).status == "success"
    depot.open_gate()
    expect(page.get_by_text("No table is locked")).to_be_visible()
    assert depot.list_writers() == ["sales"]


def test_a_change_to_a_busy_table_runs_when_it_is_free(page, live_server, depot, holder, editor):
    sign_in(page, f"{live_server.url}/t/acme/workflows/payroll/", editor)
    page.get_by_role("link", name="Change a table").click()
    page.get_by_label("Column", exact=True).fill("note")
    page.get_by_label("Type", exact=True).fill("text")
    page.get_by_role("button", name="Change the table").click()
    expect(page.get_by_role("alert")).to_contain_text("orders")
    assert Run.objects.count() == 1

    page.get_by_role("button", name="Run when free").click()
    expect(page.locator("#summary .tp-status")).to_have_text("Waiting")
    depot.open_gate()

    expect(page.locator("#summary .tp-status")).to_have_text("Success")
    assert depot.database.execute("SELECT writer, note FROM orders").fetchall() == [("payroll", None)]


def test_each_sees_and_releases_only_what_they_may(
    holder, waiter, viewer, tenant_admin, outsider, site_admin
):
    Run.objects.filter(pk=holder.pk).update(type="warehouse")
    Grant.objects.filter(role=viewer.role, type="warehouse").delete()
    release = f"/api/v1/locks/{Lock.objects.get(state='held').pk}/release/"

    def read_holders(member):
        waits = make_client(member).get(f"/api/v1/runs/{waiter.pk}/").json()["waits"]
        return [wait["holder"] for wait in waits]

    def list_locks(member):
        locks = make_client(member).get("/api/v1/locks/").json()["results"]
        return [(one["workflow"], one["state"], one["wait"] and one["wait"]["holder"]) for one in locks]

    named = {"id": holder.pk, "workflow": "payroll"}
    assert (read_holders(tenant_admin), read_holders(viewer)) == ([named], [None])
    assert list_locks(tenant_admin) == [("payroll", "held", None), ("sales", "waiting", named)]
    assert (list_locks(viewer), list_locks(outsider)) == ([("sales", "waiting", None)], [])
    for route in "locks/", f"runs/{waiter.pk}/":
        text = client_for(viewer).get(f"/t/acme/{route}").text
        assert ("may not see" in text, "payroll" in text) == (True, False)
    assert "payroll" in client_for(site_admin).get("/admin/locks/").text

    assert [make_client(who).post(release).status_code for who in (outsider, viewer, tenant_admin)] == [
        404,
        404,
        204,
    ]
    assert wait_until_ended(waiter).status == "success"
