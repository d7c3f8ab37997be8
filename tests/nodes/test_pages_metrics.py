from django.utils import timezone
from playwright.sync_api import expect

from apps.runs.models import Run
from tests.nodes.trees import ERROR, add_nested_loop
from tests.support.pages import sign_in
from tests.support.running import work_off


def test_the_one_failed_iteration_of_a_thousand_is_found_and_restarted(page, live_server, prices, operator):
    run, loop = add_nested_loop(operator.tenant, 1000, failing=[617])
    sign_in(page, f"{live_server.url}/t/acme/runs/{run.pk}/?view=hierarchy", operator)
    tree = page.locator("#hierarchy")
    expect(tree).to_contain_text("1,000 iterations, 1 failure, 0 retries")
    expect(tree.get_by_role("cell", name="region[1]/shop[617]", exact=True)).to_be_visible()

    tree.get_by_label("Exception of region[1]/shop[617]").click()
    dialog = page.get_by_role("dialog", name="Exception")
    for text in "region[1]/shop[617]", ERROR, "<b>deep</b>":
        expect(dialog).to_contain_text(text)
    dialog.get_by_role("link", name="Restart from here").click()
    page.get_by_role("button", name="Restart").click()
    page.locator("#summary").wait_for()
    work_off()

    assert list(loop.children.filter(attempt=2).values_list("iteration", "status")) == [(617, "success")]
    page.goto(f"{live_server.url}/t/acme/runs/{run.pk}/?view=hierarchy&hierarchy-all=open")
    expect(tree).to_contain_text("1,000 iterations, 0 failures, 1 retry")


def test_a_live_run_changes_under_what_the_user_has_arranged(page, live_server, prices, viewer):
    run, loop = add_nested_loop(viewer.tenant, 150)
    Run.objects.update(status="running", finished_at=None)
    busy = loop.children.filter(iteration=120)
    busy.update(status="running", activity="extracting", lease_until=timezone.now(), worker="host:1")
    address = f"{live_server.url}/t/acme/runs/{run.pk}/?view="
    sign_in(page, f"{address}hierarchy", viewer)
    tree, scroller = page.locator("#hierarchy"), page.locator("#hierarchy-scroll")

    tree.get_by_role("button", name="Expand All").click()
    tree.get_by_role("searchbox").wait_for()
    expect(tree).to_contain_text("Iterations 101–150")
    with page.expect_response(lambda response: "q=shop" in response.url):
        tree.get_by_role("searchbox").fill("shop")
    tree.get_by_role("button", name="Iterations 101–150").click()
    expect(tree).to_contain_text("shop [s150]")
    heading = tree.locator("th").nth(1)
    width = heading.bounding_box()["width"]
    heading.get_by_role("separator").press("ArrowRight")
    scroller.evaluate("box => box.scrollTop = 300")
    busy.update(received=4321)
    expect(tree).to_contain_text("4,321")
    expect(tree.get_by_role("searchbox")).to_have_value("shop")
    assert (scroller.evaluate("box => box.scrollTop"), heading.bounding_box()["width"]) == (300, width + 16)

    page.goto(f"{address}flat")
    page.get_by_label("Search Flat").fill("5,447")
    expect(page.locator("#flat")).to_contain_text("Nothing matches")
    busy.update(received=5000)
    expect(page.locator("#flat tbody")).to_contain_text("5,447")

    page.goto(f"{address}tasks")
    expect(page.locator("#tasks")).to_contain_text("Extracting")
    busy.update(activity="loading")
    expect(page.locator("#tasks .tp-status")).to_have_text("Loading")
