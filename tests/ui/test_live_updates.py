"""Pages that update themselves, in a real browser."""

from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from apps.runs.models import Run
from tests.support.pages import add_log, add_node, add_run, add_workflow, sign_in


@pytest.fixture
def visit(page, live_server, operator):
    return lambda route: sign_in(page, f"{live_server.url}/t/acme/{route}", operator)


def choose_status(page, label):
    page.locator("#jobs").get_by_label("Filter by Status").click()
    page.get_by_role("checkbox", name=label, exact=True).check()
    page.keyboard.press("Escape")


def change(run, **values):
    Run.objects.filter(pk=run.pk).update(**values)


def test_rows_update_and_keep_focus_selection_and_scroll(page, visit, prices):
    runs = [add_run(prices, "running") for _ in range(40)]
    visit("runs/")
    row = page.locator(f"#jobs-row-{runs[5].pk}")
    row.locator(".tp-status").focus()
    selected = row.locator("time").evaluate("e => (getSelection().selectAllChildren(e), e.textContent)")
    top = row.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    change(runs[5], status="success")
    add_run(prices, "running")

    expect(row.locator(".tp-status")).to_have_text("Success")
    expect(page.locator("#jobs tbody")).to_have_count(41)
    expect(row.locator(".tp-status")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == selected
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_each_grid_keeps_its_state_in_the_address(page, visit, acme, prices):
    orders = add_workflow(acme, "orders")
    add_run(orders, "failed")
    running = [add_run(prices, "running", loaded=count) for count in range(12)]
    visit("")

    page.get_by_placeholder("Search workflows").press_sequentially("ord")
    expect(page.locator("#transforms .tp-name a[href*=workflows]")).to_have_text(["orders"])
    page.locator("#jobs").get_by_role("link", name="Records Processed").click()
    expect(page.locator("#jobs [aria-sort] a")).to_have_text("Records Processed")
    page.get_by_label("Next page").click()
    expect(page.locator("#jobs .tp-pager")).to_contain_text("11–13 of 13")
    choose_status(page, "Running")
    expect(page.locator("#jobs .tp-pager")).to_contain_text("1–10 of 12")

    change(running[0], loaded=5000)

    expect(page.locator("#jobs tbody").first).to_contain_text("5,000")
    state = {"transforms-q": ["ord"], "jobs-status": ["running"], "jobs-sort": ["-records"]}
    assert parse_qs(urlsplit(page.url).query) == state
    page.reload()
    expect(page.get_by_placeholder("Search workflows")).to_have_value("ord")
    expect(page.locator("#jobs .tp-pager")).to_contain_text("1–10 of 12")

    page.get_by_placeholder("Search jobs").fill("nothing like it")
    page.get_by_role("link", name="Clear the filters").click()
    expect(page.locator("#jobs .tp-pager")).to_contain_text("1–10 of 13")
    expect(page.get_by_placeholder("Search jobs")).to_have_value("")
    expect(page.locator("#jobs .tp-chip")).to_have_count(0)


def test_a_slow_update_does_not_undo_what_the_user_asked_for(page, visit, prices):
    running = add_run(prices, "running")
    add_run(prices, "failed")
    page.clock.install()
    visit("runs/")
    held = []
    page.route("**/runs/", lambda route: held.append(route))
    update = page.wait_for_event("request", lambda request: request.url.endswith("/runs/"))

    page.get_by_placeholder("Search jobs").fill("failed")
    expect(page.locator("#jobs td .tp-status")).to_have_text(["Failed"])
    change(running, status="success")
    # The next poll is sent once the answer to this one has been dealt with.
    with page.expect_request(lambda request: "q=failed" in request.headers.get("towpath-live", "")):
        held[0].continue_()

    assert update.response().ok
    assert page.locator("#jobs td .tp-status").all_inner_texts() == ["Failed"]


def test_updates_pause_in_a_hidden_tab_and_end_with_the_run(page, visit, prices):
    run = add_run(prices, "running")
    page.clock.install()
    visit(f"runs/{run.pk}/")
    page.evaluate("""() => {
        window.asked = 0;
        document.addEventListener("htmx:confirm", () => asked++);
        Object.defineProperty(document, "hidden", {value: true, configurable: true});
    }""")

    page.clock.run_for(10_000)
    assert page.evaluate("asked") == 0

    change(run, status="success")
    page.evaluate("delete document.hidden")
    expect(page.locator("section[hx-trigger]")).to_have_count(0)
    asked = page.evaluate("asked")
    page.clock.run_for(10_000)
    assert page.evaluate("asked") == asked > 0


def test_a_page_says_when_it_is_not_updating_and_leaves_when_the_session_ends(
    page, page_problems, visit, prices
):
    add_run(prices, "running")
    visit("runs/?status=running")

    page.context.set_offline(True)
    expect(page.get_by_text("Not updating")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("Not updating")).to_be_hidden()

    Session.objects.all().delete()
    page.wait_for_url("**/sign-in/**")
    assert parse_qs(urlsplit(page.url).query) == {"next": ["/t/acme/runs/?status=running"]}
    assert any("401" in problem for problem in page_problems)
    page_problems.clear()


def test_long_text_does_not_widen_a_page(page, visit, acme, warehouse):
    name = "w" * 60
    run = add_run(add_workflow(acme, name), "running_error", error="e" * 900, loaded=1_234_567_890)
    add_log(run, "m" * 900, node=add_node(run, "s" * 200, error="e" * 900))
    page.set_viewport_size({"width": 1280, "height": 800})

    for route in "", "runs/", f"runs/{run.pk}/":
        visit(route)
        expect(page.locator(".tp-table, .tp-log").first).to_be_visible()
        boxes = page.locator("html, .tp-scroll, .tp-log, .tp-panel")
        assert boxes.evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).length") == 0
