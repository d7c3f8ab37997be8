"""From the browser, through a real worker, to the target."""

import pytest
from playwright.sync_api import expect

from tests.support.cast import PASSWORD
from tests.support.pages import client_for


@pytest.mark.both_stacks
def test_an_operator_presses_run_now_and_watches_the_rows_arrive(
    page, live_server, start_worker, prices, inbox, warehouse, operator, outsider
):
    page.goto(live_server.url)
    page.get_by_label("Username").fill("operator")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Run Now: prices").click()
    status = page.locator("#summary .tp-status")
    expect(status).to_have_text("Queued")
    page.evaluate("window.neverReloaded = true")

    start_worker()

    expect(status).to_have_text("Success")
    expect(page.locator("#summary")).to_contain_text("3 loaded")
    expect(page.locator("#timeline").get_by_label("Success")).to_be_visible()
    expect(page.locator("#log .tp-log-step", has_text="load").first).to_be_visible()
    assert page.evaluate("window.neverReloaded")
    assert warehouse.query("SELECT name FROM prices ORDER BY sku") == [("Rope",), ("Windlass",), ("Fender",)]
    assert client_for(outsider).get(page.url.removeprefix(live_server.url)).status_code == 404

    (inbox / "prices.csv").unlink()
    page.get_by_role("link", name="prices", exact=True).click()
    page.get_by_role("button", name="Run Now: prices").click()

    expect(page.get_by_role("alert")).to_contain_text("Step “load” failed")
    expect(page.get_by_role("alert")).to_contain_text("prices.csv")
    assert warehouse.query("SELECT count(*) FROM prices") == [(3,)]
