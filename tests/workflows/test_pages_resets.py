from playwright.sync_api import expect

from tests.support.cast import apply
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import sign_in
from tests.support.running import work_off


def test_an_editor_runs_a_range_moves_the_watermark_and_truncates(
    acme, orders, prices, warehouse, editor, answered, live_server, page
):
    apply(acme, LOAD_ORDERS + "    parameters: {note: nightly}\n")
    home = f"{live_server.url}/t/acme/"

    def see_success():
        expect(page.locator("#summary")).to_be_visible()
        work_off()
        page.reload()
        expect(page.locator("#summary")).to_contain_text("Success")

    sign_in(page, home, editor)
    page.get_by_label("More actions on prices").click()
    expect(page.get_by_role("menuitem")).to_contain_text(["View", "Verify", "Reset State"])
    expect(page.get_by_role("menuitem", name="Set Range")).to_have_count(0)
    page.keyboard.press("Escape")
    page.get_by_label("More actions on orders").click()
    page.get_by_role("menuitem", name="Set Range").click()
    expect(page.get_by_text("appended a second time to warehouse: orders")).to_be_visible()
    page.get_by_label("Before", exact=True).fill("2")
    page.get_by_role("button", name="Run this range").click()
    see_success()
    expect(page.get_by_text("Set Range: before 2.", exact=True)).to_be_visible()
    assert list_loaded(warehouse) == [1]

    page.goto(f"{home}workflows/orders/")
    page.get_by_role("link", name="Set a watermark for load").click()
    page.get_by_label("Watermark", exact=True).fill("2")
    page.get_by_role("button", name="Set watermark").click()
    see_success()

    page.goto(home)
    page.get_by_label("Run Now: orders").click()
    expect(page.get_by_label("note")).to_have_value("nightly")
    page.get_by_role("button", name="Run Now").click()
    see_success()
    assert list_loaded(warehouse) == [1, 3]

    page.goto(home)
    page.get_by_label("More actions on orders").click()
    page.get_by_role("menuitem", name="Reset State").click()
    page.get_by_role("link", name="Truncate and Reset…").click()
    expect(page.get_by_role("row", name="warehouse orders 2")).to_be_visible()
    page.get_by_role("button", name="Truncate and Reset").click()
    see_success()
    assert list_loaded(warehouse) == []
