"""The main jobs, done with no pointer, and what a screen reader is told meanwhile."""

import csv
import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from apps.runs.models import Run
from tests.support.cast import PASSWORD, apply, reload
from tests.support.full_site import OTHER_TENANT, send_invoices
from tests.support.layout import PHONE
from tests.support.pages import add_node, add_run, client_for, sign_in
from tests.support.running import work_off

MAX_TABS = 150
# Notes each text that a live region comes to hold.
LISTEN = """
    window.heard = [];
    addEventListener("load", () => {
        const REGIONS = "[role=status], [role=alert], [aria-live], output";
        const read = (one) => (one.checkVisibility() ? one.textContent.trim().replace(/\\s+/g, " ") : "");
        const last = new Map([...document.querySelectorAll(REGIONS)].map((region) => [region, read(region)]));
        new MutationObserver(() => {
            for (const region of document.querySelectorAll(REGIONS)) {
                if (read(region) && read(region) !== last.get(region)) heard.push(read(region));
                last.set(region, read(region));
            }
        }).observe(document.body, { subtree: true, childList: true, characterData: true });
    });
"""
# Whether the element has the focus, and is on the screen with nothing over it.
IS_IN_USE = """(element) => {
    if (element !== document.activeElement) return null;
    const { left, top, width, height } = element.getClientRects()[0];
    const [x, y] = [left + Math.min(width / 2, 16), Math.max(top, 0) + Math.min(height / 2, 16)];
    const found = document.elementFromPoint(x, y);
    return element.contains(found) || found?.control === element;
}"""


class Keyboard:
    def __init__(self, page):
        self.page, self.press, self.type = page, page.keyboard.press, page.keyboard.type
        page.add_init_script(LISTEN)

    def reach(self, target):
        """Press Tab, or Shift and Tab, until the target has the focus."""
        expect(target).to_be_attached()
        self.page.wait_for_load_state()
        element = target.element_handle()
        is_behind = element.evaluate("(one) => document.activeElement.compareDocumentPosition(one) === 2")
        for _ in range(MAX_TABS):
            if (is_seen := element.evaluate(IS_IN_USE)) is not None:
                assert is_seen, f"{target} has the focus, but is hidden."
                return
            self.press("Shift+Tab" if is_behind else "Tab")
        pytest.fail(f"Tab does not reach {target}.")

    def use(self, role, name, key="Enter", within=None):
        target = (within or self.page).get_by_role(role, name=name).first
        self.reach(target)
        self.press(key)
        return target

    def follow(self, role, name, within=None):
        # A change of the address within the page, as by the skip link, would count as a navigation too.
        with self.page.expect_event("load"):
            self.use(role, name, within=within)

    def skip_menu(self):
        self.press("Tab")
        expect(self.page.get_by_role("link", name="Skip to the content")).to_be_focused()
        self.press("Enter")
        expect(self.page.get_by_role("heading", level=1)).to_be_focused()

    def hear(self, words):
        self.page.wait_for_function("(words) => heard.some((one) => one.includes(words))", arg=words)


@pytest.fixture
def keys(page):
    return Keyboard(page)


def test_from_signing_in_to_a_rejected_row_and_retry(page, keys, live_server, full_site, inbox):
    failed = full_site.runs["failed"]
    page.set_viewport_size(PHONE)
    page.goto(live_server.url)
    keys.reach(page.get_by_label("Username"))
    keys.type("tenant-admin")
    keys.press("Tab")
    keys.type(PASSWORD)
    keys.follow("button", "Sign in")
    keys.follow("link", "Acme")

    # The closed menu is not among the stops.
    keys.press("Tab")
    keys.press("Tab")
    menu = page.get_by_role("button", name="Menu", exact=True)
    expect(menu).to_be_focused()
    keys.press("Enter")
    expect(menu).to_have_attribute("aria-expanded", "true")
    expect(page.get_by_role("link", name="Home")).to_be_focused()
    keys.press("Escape")
    expect(page.get_by_role("navigation", name="Main")).to_be_hidden()
    expect(menu).to_be_focused()

    with page.expect_event("load"):
        keys.reach(page.locator(f"#main a[href*='/runs/{failed.pk}/']").first)
        keys.press("Enter")
    keys.skip_menu()
    expect(page.get_by_role("alert")).to_contain_text("load-invoice-lines")
    keys.follow("link", "Rejected rows")
    expect(page.get_by_role("cell", name="to be confirmed").first).to_be_visible()
    opener = keys.use("button", "Exception of")
    expect(page.get_by_role("dialog")).to_contain_text("load-invoice-lines")
    keys.press("Escape")
    expect(opener).to_be_focused()

    send_invoices(inbox, 3, bad=0)
    keys.follow("link", "Retry from failure")
    keys.follow("button", "Restart")
    work_off()
    keys.hear("Success")
    assert reload(failed).status == "success"

    keys.use("button", "Menu")
    expect(page.get_by_role("link", name="Runs", exact=True).first).to_be_focused()
    keys.reach(page.get_by_label("Switch tenant"))
    keys.press("Enter")
    keys.follow("link", OTHER_TENANT)
    assert page.url.endswith("/t/kingfisher/")


def test_finding_editing_running_and_stopping_a_workflow(page, keys, live_server, prices, editor):
    sign_in(page, f"{live_server.url}/t/acme/", editor)
    keys.follow("link", "Data Transforms", page.get_by_role("navigation", name="Main"))
    keys.skip_menu()
    keys.reach(page.locator("#main").get_by_role("searchbox"))
    keys.type("pri")
    keys.hear("Data Transforms: 1")
    keys.follow("link", "prices", page.get_by_role("table"))
    keys.skip_menu()
    keys.follow("link", "Edit")

    text = page.get_by_label("Definition")
    keys.reach(text)
    keys.press("Control+Home")
    keys.type("description: Prices of rope\n")
    keys.hear("Valid, not saved")
    for key in "Shift+Tab", "Tab":
        keys.press(key)
        expect(text).not_to_be_focused()
        keys.reach(text)
    with page.expect_event("load"):
        keys.press("Control+s")
    keys.hear("prices is saved")
    assert reload(prices).description == "Prices of rope"

    page.goto(f"{live_server.url}/t/acme/workflows/")
    keys.skip_menu()
    keys.follow("button", "Run Now: prices")
    keys.skip_menu()
    keys.follow("link", "Stop")
    keys.follow("button", "Stop")
    assert Run.objects.get().status == "cancelled"


def test_filtering_sorting_selecting_and_exporting_runs(page, keys, live_server, prices, tenant_admin):
    runs = [add_run(prices, "failed", error="It broke.", duration=timedelta(seconds=n)) for n in (5, 9, 7)]
    add_run(prices)
    sign_in(page, f"{live_server.url}/t/acme/runs/?card=pri", tenant_admin)  # The cards have a pager too.
    keys.skip_menu()

    button = keys.use("button", "Filter by Status")
    keys.use("checkbox", "Failed", "Space")
    keys.hear("Runs: 1–3 of 3")
    keys.press("Escape")
    expect(button).to_be_focused()
    heading = keys.use("link", "Duration")
    keys.hear("by Duration, descending")
    expect(heading).to_be_focused()

    keys.use("button", "Export")
    expect(page.locator("[name=format]:checked")).to_be_focused()
    keys.press("ArrowDown")
    with page.expect_download() as download:
        keys.use("button", "Export 3 rows")
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [int(row["Job ID"]) for row in rows] == [runs[at].pk for at in (1, 2, 0)]

    opener = page.locator("[data-menu]").first
    keys.reach(opener)
    keys.press("Enter")
    expect(page.get_by_role("menuitem").first).to_be_focused()
    keys.press("Escape")
    expect(opener).to_be_focused()

    keys.use("checkbox", "Select prices", "Space")
    keys.hear("1 selected")
    keys.press("Escape")
    expect(page.get_by_role("button", name="Delete")).to_be_hidden()
    for key in "Space", "ArrowDown", "ArrowDown", "Space":
        keys.press(key)
    keys.hear("2 selected")
    keys.follow("button", "Delete")
    keys.follow("button", "Delete 2")
    keys.hear("Deleted")
    assert list(Run.objects.filter(status="failed")) == [runs[2]]


def test_updates_keep_the_focus_and_say_only_what_matters(page, keys, live_server, prices, operator):
    other, run = add_run(prices, "running"), add_run(prices, "running")
    sign_in(page, f"{live_server.url}/t/acme/runs/", operator)
    box = page.get_by_role("checkbox", name=f"Select {run}")
    keys.reach(box)

    add_run(prices, "running")
    Run.objects.filter(pk=other.pk).update(status="failed")
    Run.objects.filter(pk=run.pk).update(status="stopping")
    keys.hear("Stopping")
    expect(page.get_by_role("table")).to_contain_text("Failed")
    expect(page.get_by_role("checkbox", name="Select prices")).to_have_count(3)
    expect(box).to_be_focused()
    assert page.evaluate("heard") == ["prices: Stopping"]

    run.delete()
    expect(page.get_by_role("button", name="Refresh")).to_be_focused()


def test_the_diagram_says_in_words_what_its_arrows_show(acme, warehouse, editor):
    query = "sql: {connection: warehouse, run: SELECT 1}"
    steps = f"[{{id: a, {query}}}, {{id: b, {query}, on_error: [{{id: c, {query}}}]}}]"
    run = add_run(apply(acme, f"{{name: two, steps: {steps}}}"), "failed")
    add_node(run, "a", "failed")

    drawing = client_for(editor).get(f"/t/acme/runs/{run.pk}/?view=diagram").text

    assert re.findall("<title>(.*)</title>", drawing)[1:] == [
        "a (sql): Failed. First.",
        "b (sql): Not run. After a.",
        "b on error (handler): Not run. Handles errors of b.",
        "c (sql): Not run. First. Within b on error.",
    ]
