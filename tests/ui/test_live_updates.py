"""Pages that update themselves, in a real browser."""

from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from apps.permissions.members import command_line_member, set_member
from apps.runs.models import Run
from tests.support.pages import add_log, add_node, add_run, add_workflow, sign_in
from tests.support.waiting import wait_for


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
    selected = row.locator(".tp-ago time").evaluate(
        "e => (getSelection().selectAllChildren(e), e.textContent)"
    )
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


def poll_now(page):
    page.evaluate("dispatchEvent(new Event('online'))")


def test_a_slow_update_does_not_undo_what_the_user_asked_for(page, visit, prices):
    running, _ = add_run(prices, "running"), add_run(prices, "failed")
    visit("runs/")
    held = []

    def hold_patches(route):
        has_hashes = len(route.request.headers["towpath-live"]) > 200
        return held.append(route) if has_hashes else route.continue_()

    page.route("**/runs/", hold_patches)
    change(running, status="success")
    poll_now(page)
    wait_for(lambda: page.title() and held)

    page.get_by_placeholder("Search jobs").fill("failed")
    expect(page.locator("#jobs td .tp-status")).to_have_text(["Failed"])
    page.evaluate("""() => {
        const read = Response.prototype.json;
        Response.prototype.json = function () {
            return read.call(this).then((answer) => (setTimeout(() => (window.answer = answer)), answer));
        };
    }""")
    held[0].continue_()

    assert "Success" in str(page.wait_for_function("window.answer").json_value())
    assert page.locator("#jobs td .tp-status").all_inner_texts() == ["Failed"]


def test_a_field_catches_up_when_it_is_left_and_saves_after_a_new_sign_in(page, visit, prices, operator):
    run = add_run(prices, "running")
    visit("runs/?columns=id,status,note")
    page.locator(f"#note-{run.pk}").focus()

    change(run, status="success", note="From a colleague")
    expect(page.locator("#jobs td .tp-status")).to_have_text(["Success"])
    expect(page.locator(f"#note-{run.pk}")).to_have_value("")
    page.locator(f"#note-{run.pk}").blur()
    poll_now(page)

    expect(page.locator(f"#note-{run.pk}")).to_have_value("From a colleague")

    # Signing in again, in another tab, replaces the CSRF token.
    page.evaluate(f"document.cookie = 'csrftoken={'x' * 32}; path=/'")
    with page.expect_response(lambda response: "towpath-live" in response.request.headers):
        poll_now(page)
    page.locator(f"#note-{run.pk}").fill("Mine")
    with page.expect_response("**/note/") as saved:
        page.keyboard.press("Enter")
    assert saved.value.ok


def test_a_hidden_tab_rests_and_catches_up_when_shown(page, visit, prices):
    run = add_run(prices, "failed")
    page.clock.install()
    visit(f"runs/{run.pk}/")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    page.evaluate("""() => {
        window.asked = 0;
        document.addEventListener("towpath:poll", () => asked++);
        Object.defineProperty(document, "hidden", {value: true, configurable: true});
    }""")
    change(run, status="running", finished_at=None)
    add_log(run, "Going on again")

    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0

    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    page.clock.run_for(1)
    assert page.evaluate("asked") > 0
    page.clock.resume()
    expect(page.locator("#summary .tp-status")).to_have_text("Running")
    expect(page.locator("#log-lines")).to_contain_text("Going on again")


def test_a_page_backs_off_says_so_and_leaves_when_the_session_ends(page, page_problems, visit, prices):
    add_run(prices, "running")
    page.clock.install()
    visit("runs/?status=running")
    page.evaluate("""() => {
        window.asked = 0;
        window.works = fetch;
        window.fetch = async () => (asked++, new Response("", {status: 503}));
    }""")

    page.clock.run_for(60_000)
    expect(page.locator("#tp-stale")).to_be_visible()
    assert page.evaluate("asked") < 10
    page.evaluate("void (window.fetch = works)")
    poll_now(page)
    expect(page.locator("#tp-stale")).to_be_hidden()

    Session.objects.all().delete()
    page.wait_for_url("**/sign-in/**")
    assert parse_qs(urlsplit(page.url).query) == {"next": ["/t/acme/runs/?status=running"]}


def test_unsaved_work_is_hidden_but_kept_while_the_user_lacks_the_right(page, live_server, prices, editor):
    admin = command_line_member(editor.tenant)
    sign_in(page, f"{live_server.url}/t/acme/workflows/prices/edit/", editor)
    text = page.locator("#editor textarea")
    with page.expect_response(lambda response: "unsaved" in (response.request.post_data or "")):
        text.fill("name: unsaved")

    set_member(member=admin, user=editor.user, role="viewer")
    poll_now(page)
    expect(page.get_by_text("Your unsaved work is kept")).to_be_visible()
    expect(text).to_be_hidden()

    set_member(member=admin, user=editor.user, role="admin")
    poll_now(page)
    expect(text).to_be_visible()
    expect(text).to_have_value("name: unsaved")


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
