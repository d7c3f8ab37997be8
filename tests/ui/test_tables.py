"""How a list fits a phone and a desktop."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from apps.core.formats import format_name
from apps.tenants.models import Tenant
from tests.support.layout import PHONE, find_layout_faults, resize
from tests.support.pages import add_run, add_workflow, client_for, sign_in

LONG_NAME = ("customer_orders_" * 7)[:100]
CAUSE = "The table `orders` has no column `total`. " * 5 + "Add it."
LIST_CUT = "all => all.filter(e => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight)"


@pytest.fixture
def phone(browser, page_problems):
    with browser.new_context(
        viewport=PHONE, is_mobile=True, has_touch=True, reduced_motion="reduce"
    ) as context:
        context.on("weberror", lambda error: page_problems.append(str(error.error)))
        yield context.new_page()
    assert not page_problems


def list_roles(page):
    """Return the roles in the browser's own accessibility tree, which a table's styles can change."""
    nodes = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    return [node["role"]["value"] for node in nodes if not node["ignored"]]


def test_runs_are_sorted_filtered_and_stopped_with_a_thumb(phone, live_server, acme, prices, operator):
    running = add_run(prices, "running")
    add_run(add_workflow(acme, LONG_NAME), "failed", error=CAUSE)
    for name in "abc":
        add_workflow(acme, name)
    sign_in(phone, f"{live_server.url}/t/acme/runs/", operator)
    names = phone.locator("td.tp-name")

    expect(names).to_have_text([LONG_NAME, "prices"])
    assert find_layout_faults(phone) == []
    cards = phone.locator(".tp-workflow-card:visible strong")
    expect(cards).to_have_count(4)
    phone.get_by_text("All 5 workflows").tap()
    expect(cards).to_have_count(5)
    assert cards.evaluate_all(LIST_CUT) == []
    roles = list_roles(phone)
    # The failed run's note is a further row of two cells.
    assert [roles.count(role) for role in ("table", "row", "columnheader", "cell")] == [1, 4, 11, 24]

    phone.locator(".tp-ago time").first.tap()
    expect(phone.locator(".tp-ago").first).to_contain_text(":")
    phone.get_by_text("Sort, filter and show more").tap()
    phone.get_by_role("link", name="Job ID").tap()
    expect(names).to_have_text(["prices", LONG_NAME])
    phone.get_by_label("Filter by Status").tap()
    phone.get_by_role("checkbox", name="Running", exact=True).tap()
    expect(names).to_have_text(["prices"])
    assert find_layout_faults(phone, within=":popover-open") == []
    phone.get_by_role("button", name="Done").tap()
    phone.get_by_role("button", name="Actions on").tap()
    phone.evaluate("scrollTo(0, 0)")
    behind = phone.get_by_role("button", name="Times in UTC").bounding_box()
    expect(phone.get_by_role("menuitem", name="Stop")).to_be_in_viewport()
    phone.touchscreen.tap(behind["x"] + 9, behind["y"] + 9)
    expect(phone.get_by_role("menu")).to_be_hidden()
    expect(phone.get_by_role("button", name="Times in UTC")).to_have_attribute("aria-pressed", "false")

    phone.get_by_label(f"Select {running}").tap()
    stop = phone.get_by_role("button", name="Stop")
    for target in stop, phone.get_by_role("button", name="Actions on"), phone.locator("td.tp-select label"):
        box = target.bounding_box()
        assert min(box["width"], box["height"]) >= 40
    assert stop.bounding_box()["y"] > PHONE["height"] - 100
    stop.tap()
    expect(phone.get_by_role("button", name="Stop 1 run")).to_be_in_viewport()


def test_names_and_causes_are_whole_and_dates_on_one_line(page, live_server, acme, prices, site_admin):
    widest = {"id": 1_234_567, "workflow_name": LONG_NAME, "restarts": 12, "error": "e" * 900}
    add_run(add_workflow(acme, LONG_NAME), "running_error", **widest)
    add_run(prices, "failed", error=CAUSE, loaded=1_234_567_890, duration=timedelta(minutes=59))

    for path in "/t/acme/", "/admin/runs/":
        sign_in(page, live_server.url + path, site_admin)
        for width in 768, 1024, 1280:
            resize(page, {"width": width, "height": 800})
            assert find_layout_faults(page) == [], (path, width)
            cells = page.locator("td.tp-name, .tp-note td")
            assert cells.evaluate_all(LIST_CUT) == [], (path, width)
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "1")  # full, with no history
        expect(page.get_by_role("link", name="Job ID")).to_be_in_viewport()
        assert page.locator("td time").evaluate_all("all => all.every(e => e.getClientRects().length === 1)")


def test_a_long_name_wraps_at_its_underscores_and_stays_text():
    assert format_name("<b>order_lines") == "&lt;b&gt;order_lines"
    assert format_name("<general_ledger_entries_daily") == "&lt;general_<wbr>ledger_<wbr>entries_<wbr>daily"


def test_an_admin_list_is_labelled_escaped_and_paged(site_admin):
    Tenant.objects.bulk_create(Tenant(slug=f"t{n}", name=f"</td><i>{n:02}") for n in range(51))
    client = client_for(site_admin)

    first, second = (client.get(f"/admin/tenants/{query}").text for query in ("", "?p=2"))

    assert first.count('<td class="tp-name" data-label="Name">') == 50
    assert "&lt;/td&gt;&lt;i&gt;00" in first
    assert "<i>" not in first
    assert ("1–50 of 51" in first, 'aria-label="Next page" href="?p=2"' in first) == (True, True)
    assert ("51–51 of 51" in second, 'aria-label="Previous page" href="?p=1"' in second) == (True, True)
