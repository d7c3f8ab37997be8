"""Stop, Restart and Delete, and starting with options, from the browser."""

import re

import pytest
from playwright.sync_api import expect

from apps.connections.models import Connection
from apps.runs.models import Run
from tests.support.cast import LOAD_PRICES, PRICES, apply
from tests.support.pages import client_for, sign_in
from tests.support.running import list_statuses, run_now, start, work_off


def find_action(page, name):
    return page.locator("#summary").get_by_role("link", name=name, exact=True)


@pytest.mark.both_stacks
def test_a_run_is_stopped_restarted_and_deleted(page, live_server, depot, worker, tenant_admin):
    run = start(depot.add_writer("slow"))
    depot.wait_for_session()
    sign_in(page, f"{live_server.url}/t/acme/runs/{run.pk}/", tenant_admin)
    status = page.locator("#summary .tp-status")
    for name in "Restart", "Delete":
        expect(find_action(page, name)).to_be_disabled()
        expect(find_action(page, name)).to_have_attribute("title", re.compile("active|Stop|end"))

    find_action(page, "Stop").click()
    page.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("Cancelled")
    expect(find_action(page, "Stop")).to_be_disabled()
    assert depot.list_writers() == []

    depot.open_gate()
    find_action(page, "Restart").click()
    expect(page.locator(".tp-dialog tbody")).to_have_text(re.compile(r"write\s*Cancelled"))
    page.get_by_role("button", name="Restart").click()
    expect(status).to_have_text("Success")
    expect(page.locator("#timeline").get_by_label("Cancelled")).to_be_visible()
    expect(page.locator("#timeline .tp-good")).to_contain_text("attempt 2")

    find_action(page, "Delete").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("was deleted")).to_be_visible()
    assert (Run.objects.count(), depot.list_writers()) == (0, ["slow"])


def test_a_double_click_on_run_now_starts_one_run(page, live_server, prices, operator):
    sign_in(page, live_server.url, operator)
    posts = []
    # An empty answer leaves the page as it is, as a slow one does.
    page.route("**/run/", lambda route: (posts.append(route.fetch()), route.fulfill(status=204)))
    button = page.get_by_role("button", name="Run Now: prices")

    with page.expect_response("**/run/"):
        button.click()
    button.click()
    page.reload()

    assert (len(posts), Run.objects.count()) == (1, 1)


def test_delete_is_refused_before_any_confirmation(prices, tenant_admin, viewer):
    url = f"/t/acme/runs/{start(prices).pk}/delete/"

    for member in tenant_admin, viewer:
        text = client_for(member).get(url).text
        assert ("cannot be deleted" in text, "tp-danger" in text) == (True, False)
        client_for(member).post(url)
    assert Run.objects.count() == 1


@pytest.mark.django_db(transaction=True)
def test_restart_warns_of_rows_appended_twice_and_offers_the_newest_definition(
    acme, inbox, warehouse, operator
):
    (inbox / "prices.csv").write_text(PRICES)
    run = run_now(apply(acme, LOAD_PRICES.replace("replace", "append")))
    apply(acme, LOAD_PRICES)
    client, url = client_for(operator), f"/t/acme/runs/{run.pk}/nodes/{run.nodes.get().pk}/restart/"

    assert url in client.get(f"/t/acme/runs/{run.pk}/?node={run.nodes.get().pk}").text
    assert "a second time" in client.get(url).text
    client.post(url, {"definition": "newest"})
    work_off()

    assert (run.nodes.count(), warehouse.query("SELECT count(*) FROM prices")) == (2, [(3,)])


@pytest.mark.django_db(transaction=True)
def test_steps_are_listed_under_their_parents_with_the_reason_for_a_skip(acme, warehouse, viewer):
    source = """
        name: tree
        steps:
          - id: outer
            steps:
              - {id: broken, retries: 1, retry_delay: 0s, sql: {connection: warehouse, run: SELECT nothing}}
              - {id: never, sql: {connection: warehouse, run: SELECT 1}}
          - {id: aside, needs: [], sql: {connection: warehouse, run: SELECT 1}}
    """
    run = run_now(apply(acme, source))

    text = client_for(viewer).get(f"/t/acme/runs/{run.pk}/?view=hierarchy&hierarchy-all=open").text

    found = re.findall(r'--tp-depth: (\d)".*?data-node="\d+" title="[^"]*">(\w+)', text)
    assert found == [("0", "outer"), ("1", "broken"), ("1", "broken"), ("1", "never"), ("0", "aside")]
    assert "retry of attempt 1" in text
    assert run.nodes.get(step="never").skip_reason in text


@pytest.mark.django_db(transaction=True)
def test_a_test_for_a_date_reports_and_writes_nothing(prices, warehouse, operator):
    form = {"test": "on", "for_date": "2024-02-29"}
    client = client_for(operator)

    url = client.post("/t/acme/workflows/prices/options/", form).url
    work_off()

    assert "2024-02-29" in client.get(url).text
    assert list_statuses(Run.objects.get(scope="test")) == {"load": "success"}
    assert warehouse.query("SELECT name FROM sqlite_master WHERE name = 'prices'") == []


def test_a_connection_is_tested_by_a_worker(inbox, editor, worker):
    client, connection = client_for(editor), Connection.objects.get()
    url, typed = f"/t/acme/connections/{connection.pk}/change/", {"url": inbox.as_uri(), "_test": ""}

    assert "The connection works" in client.post(url, typed).text
    inbox.rmdir()
    assert "tp-message tp-error" in client.post(url, typed).text
