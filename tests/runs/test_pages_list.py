"""The runs table, as someone would use it in a browser."""

import csv
import json
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from apps.runs.models import Run
from apps.workflows.models import Schedule
from tests.support.cast import apply, connect
from tests.support.pages import add_run, add_workflow, sign_in

DEFAULT_COLUMNS = [
    *("Job ID", "Workflow Name", "Start Date", "Status", "Duration"),
    *("Execution Type", "Run Scope", "Current Date", "Restarted", "Actions"),
]


@pytest.fixture
def visit(page, live_server):
    page.set_viewport_size({"width": 1280, "height": 800})
    return lambda who, path="/t/acme/runs/": sign_in(page, live_server.url + path, who)


def expect_rows(page, *runs):
    expect(page.locator("#jobs td:nth-child(2).tp-number")).to_have_text([str(run.pk) for run in runs])


def find_row(page, run):
    return page.locator(f"#jobs-row-{run.pk}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_cards_scopes_columns_and_notes(page, visit, acme, prices, operator):
    old, order = add_run(prices, "failed"), add_run(add_workflow(acme, "orders"))
    new, trial = add_run(prices), add_run(prices, scope="test")
    visit(operator)
    headings = page.locator("th .tp-heading > :first-child")
    expect(headings).to_have_text(DEFAULT_COLUMNS)
    expect_rows(page, new, order, old)

    card = page.locator("#jobs-card-prices")
    expect(card).to_contain_text("Success")
    expect(card.locator("i")).to_have_class(["tp-bad", "tp-good"])
    card.click()
    expect_rows(page, new, old)
    card.click()
    expect_rows(page, new, order, old)
    page.get_by_label("Other scopes 1").check()
    expect_rows(page, trial, new, order, old)

    press(page, "Columns")
    chooser = page.get_by_role("dialog", name="Columns")
    expect(chooser.get_by_role("checkbox")).to_have_count(17)
    chooser.get_by_label("Note").check()
    chooser.get_by_label("Restarted").uncheck()
    expect(headings).to_have_text([*DEFAULT_COLUMNS[:-2], "Note", "Actions"])
    page.keyboard.press("Escape")
    page.get_by_label(f"Note on {old}").fill('Asked <b>"Ops"</b>')
    with page.expect_response("**/note/"):
        page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_label(f"Note on {old}")).to_have_value('Asked <b>"Ops"</b>')

    press(page, "Columns")
    press(page, "Default columns")
    expect(headings).to_have_text(DEFAULT_COLUMNS)


@pytest.mark.both_stacks
def test_filters(page, page_problems, visit, prices, operator):
    night = datetime(2026, 3, 1, 23, 30, tzinfo=UTC)
    slow = add_run(prices, duration=timedelta(hours=1), started_at=night, starter=operator.user)
    bad = add_run(prices, "failed", error="Disk full", started_at=night + timedelta(hours=2))
    visit(operator)

    press(page, "Filter by Status")
    choices = page.get_by_role("dialog", name="Status filter").locator("label")
    expect(choices).to_have_text(["Success", "Failed"])
    choices.last.click()
    expect_rows(page, bad)
    page.keyboard.press("Escape")
    expect(page.locator(".tp-chip")).to_have_text("Status: Failed")
    press(page, "Filter by Status (set)")
    expect(choices).to_have_text(["Failed", "Success"])
    press(page, "Clear")
    expect_rows(page, bad, slow)

    press(page, "Filter by Duration")
    for _ in range(3):
        page.get_by_label("Shortest").press("ArrowRight")
    expect(page.locator(".tp-chip")).to_have_text("Duration: from 5 s")
    expect_rows(page, slow)
    press(page, "Clear")

    press(page, "Filter by Start Date")
    page.get_by_role("dialog").get_by_label("From").fill("2026-03-02")
    expect_rows(page, bad)
    press(page, "Done")
    page.get_by_label("Remove the filter on Start Date").click()
    expect_rows(page, bad, slow)

    press(page, "More filters")
    page.get_by_label("Started by me").check()
    expect_rows(page, slow)
    page.get_by_role("group", name="Time of day").get_by_label("Before").fill("23:30")
    expect(page.get_by_text("No jobs found")).to_be_visible()
    press(page, "Clear")
    page.get_by_placeholder("Search jobs").fill("disk")
    expect_rows(page, bad)

    page.context.set_offline(True)
    press(page, "Filter by Workflow Name")
    expect(page.get_by_role("alert").filter(has_text="could not be loaded")).to_be_visible()
    page.context.set_offline(False)
    press(page, "Try again")
    expect(page.get_by_role("dialog").get_by_label("prices")).to_be_visible()
    assert all("DISCONNECTED" in problem or "htmx:" in problem for problem in page_problems)
    page_problems.clear()


@pytest.mark.both_stacks
def test_sorting_paging_and_the_kept_set_up(page, visit, prices, globex, site_admin):
    runs = [add_run(prices, "failed" if n < 2 else "success", duration=timedelta(n)) for n in range(12)]
    visit(site_admin)
    page.get_by_label("Rows per page").select_option("10")
    page.get_by_label("Next page").click()
    expect_rows(page, runs[1], runs[0])

    page.get_by_role("link", name="Status", exact=True).click()
    expect(page.locator(".tp-pager")).to_contain_text("1–10 of 12")
    page.get_by_role("link", name="Duration").click(modifiers=["Shift"])
    expect(page.locator("#jobs-heading-duration").get_by_label("Sort key 2")).to_be_visible()
    in_order = [runs[1], runs[0], *runs[:3:-1]]
    expect_rows(page, *in_order)
    assert page.url.endswith("?size=10&sort=status%2C-duration")

    visit(site_admin, "/t/globex/runs/")
    expect(page.locator("#jobs")).to_be_visible()
    assert "?" not in page.url
    visit(site_admin)
    expect_rows(page, *in_order)
    page.clock.set_system_time(datetime.now(UTC) + timedelta(hours=2, seconds=1))
    visit(site_admin)
    expect_rows(page, *runs[::-1])


def test_updates_keep_menus_and_the_selection(page, visit, prices, operator):
    add_run(prices, duration=timedelta(hours=4))
    run = add_run(prices, "running", started_at=datetime.now(UTC) - timedelta(hours=1))
    visit(operator)
    filled = "Math.round(100 * document.querySelector('progress').position)"
    page.wait_for_function(f"{filled} == 25")
    page.get_by_label(f"Select {run}").check()
    press(page, "Filter by Status")
    page.get_by_role("checkbox", name="Running").focus()

    Run.objects.filter(pk=run.pk).update(started_at=datetime.now(UTC) - timedelta(hours=6))
    page.wait_for_function(f"{filled} == 100")
    expect(page.get_by_role("checkbox", name="Running")).to_be_focused()
    page.keyboard.press("Escape")
    press(page, f"Actions on {run}")
    newer = add_run(prices, "cancelled")
    expect(find_row(page, newer)).to_be_visible()
    expect(page.get_by_role("menuitem", name="View")).to_be_focused()
    expect(page.get_by_label(f"Select {run}")).to_be_checked()
    expect(page.get_by_label(f"Select {newer}")).not_to_be_checked()
    page.keyboard.press("Escape")

    with page.expect_request(lambda request: request.headers.get("hx-trigger") == "jobs-source"):
        press(page, "Refresh Runs")
    find_row(page, run).locator("time").first.dblclick()
    expect(page.locator("#summary")).to_contain_text("150%")


@pytest.mark.both_stacks
def test_export(page, visit, prices, viewer):
    runs = [add_run(prices) for _ in range(12)]
    visit(viewer, "/t/acme/runs/?size=10&sort=id&columns=id,status")

    def download(button):
        with page.expect_download() as started:
            press(page, button)
        return started.value.path().read_text("utf-8-sig")

    press(page, "Export")
    expect(page.get_by_label("Excel")).to_be_checked()
    page.get_by_label("JSON").check()
    assert len(json.loads(download("Export all 12 rows"))) == 12
    press(page, "Export")
    page.get_by_label("CSV").check()
    lines = list(csv.reader(download("Export this page’s 10 rows").splitlines()))
    assert lines[0] == ["Job ID", "Status"]
    assert [int(line[0]) for line in lines[1:]] == [run.pk for run in runs[:10]]

    visit(viewer, "/t/acme/runs/?status=failed")
    press(page, "Export")
    expect(page.get_by_label("CSV")).to_be_checked()
    expect(page.get_by_text("There is nothing to export.")).to_be_visible()


def test_the_row_menu_and_the_stack_trace(page, visit, prices, tenant_admin):
    run = add_run(prices, "failed", error_step="load", error="No `<b>id</b>` here", trace="Traceback <i>")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(tenant_admin, "/t/acme/runs/?status=failed")
    row = find_row(page, run)
    expect(row).to_contain_text("load: No <b>id</b> here")
    expect(row.locator("code")).to_have_text("<b>id</b>")

    row.get_by_role("link", name="Failed").click()
    press(page, "Copy")
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == (
        f"Run: {run}, {page.evaluate('location.origin')}/t/acme/runs/{run.pk}/\nExecution Path: load\n\n"
        "No `<b>id</b>` here\n\nTraceback <i>"
    )
    page.keyboard.press("Escape")

    row.locator("time").first.click(button="right")
    items = page.get_by_role("menuitem")
    expect(items).to_have_text(
        ["View", "Restart", "Stop This run has already ended: Failed.", "Delete", "Diagram"]
    )
    expect(items.nth(2)).to_be_disabled()
    expect(items.last).to_have_attribute("href", f"/t/acme/runs/{run.pk}/?view=diagram")
    for key in "End", "ArrowUp", "Enter":
        page.keyboard.press(key)
    press(page, "Delete")
    expect(page.get_by_text("No jobs found")).to_be_visible()
    assert not Run.objects.exists()


def test_the_home_page_lists_workflows_and_processed_jobs(page, visit, prices, viewer):
    run = add_run(prices, "failed", loaded=1234, error="Disk full", trace="SELECT secret")
    visit(viewer, "/t/acme/")
    expect(page.locator("#transforms tbody")).to_contain_text("Disk full")
    expect(page.locator("#transforms .tp-status").last).to_have_attribute("href", f"/t/acme/runs/{run.pk}/")
    row = page.get_by_role("table", name="Processed Data Transforms").locator("tbody")
    expect(row.locator("td")).to_contain_text(["prices", "1,234", "2.0 s", "Failed", "Log Run Details"])

    row.get_by_role("link", name="Failed").click()
    expect(page.get_by_role("dialog")).to_contain_text("Your role may not see the stack trace")
    assert "secret" not in page.content()
    press(page, "Close")
    page.get_by_role("link", name="View Processed Jobs").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")


def test_the_console_acts_on_a_selection_across_tenants(page, visit, acme, globex, warehouse, site_admin):
    connect(globex, "warehouse", "sqlite:////srv/data/other.db")
    source = (
        "name: tick\nschedule: {every: 1h}\nsteps: [{id: a, sql: {connection: warehouse, run: SELECT 1}}]"
    )
    ours, theirs = apply(acme, source), apply(globex, source)
    done, queued, waiting = add_run(ours), add_run(ours, "queued"), add_run(theirs, "queued")
    visit(site_admin, "/admin/runs/")
    expect(find_row(page, waiting)).to_contain_text(globex.name)
    link = find_row(page, waiting).get_by_role("link", name="tick")
    expect(link).to_have_attribute("href", f"/t/globex/runs/{waiting.pk}/")

    page.get_by_label("Select every row").check()
    press(page, "Stop")
    expect(page.get_by_role("row", name=str(done))).to_contain_text("already ended")
    press(page, "Stop 2 runs")
    expect(page.get_by_text("Stopped 2 runs.")).to_be_visible()
    assert not Run.objects.active().exists()

    page.get_by_label(f"Select {waiting}").check()
    page.get_by_label(f"Select {done}").click(modifiers=["Shift"])
    page.get_by_label(f"Select {queued}").uncheck()
    press(page, "Delete")
    press(page, "Delete 2 runs")
    expect_rows(page, queued)

    page.get_by_role("link", name="Schedules").click()
    page.get_by_label("Select every row").check()
    press(page, "Switch on")
    press(page, "Switch on 2 schedules")
    expect(page.get_by_text("Switched on 2 schedules.")).to_be_visible()
    assert Schedule.objects.filter(is_enabled=True).count() == 2
    page.get_by_label("Filter by Enabled").click()
    expect(page.get_by_role("dialog").locator("label")).to_have_text(["On"])
