"""The menus, and the Ctrl-K search in the pages, the API and the command."""

import json
import re
from html import unescape

import pytest
from click.testing import CliRunner
from django.urls import reverse
from django.utils import timezone
from playwright.sync_api import expect

from apps.ops.cli import main
from apps.portal.web.search import Search
from apps.tenants.models import Tenant
from apps.workflows.models import TableUse, Workflow
from tests.support.api import make_client, make_site_client
from tests.support.pages import add_run, add_workflow, client_for, sign_in
from tests.support.search import MARK


def read_menu(client, url):
    links = client.get(url).text.partition('class="tp-links"')[2].partition("tp-account")[0]
    return re.findall(r"<summary>([^<]+)", links), re.findall(r'href="([^"]+)"', links)


def search(client, text, home="/t/acme/"):
    response = client.get(f"{home}search/", {"q": text})
    assert response.status_code == 200
    return [unescape(title) for title in re.findall(r"<strong>(.*?)</strong>", response.text)]


def test_the_menu_has_only_groups_with_something_permitted(viewer, tenant_admin):
    groups, links = read_menu(client_for(viewer), "/t/acme/locks/")
    assert groups == ["Investigate", "Operate", "Automate"]
    assert links[:3] == ["/t/acme/", "/t/acme/alerts/", "/t/acme/runs/"]
    assert "/api/" in links

    admin = client_for(tenant_admin)
    admin.post("/t/acme/page-admin/add/", {"title": "Night shift"})
    groups, links = read_menu(admin, "/t/acme/locks/")
    assert groups == ["Investigate", "Operate", "Pages", "Build", "Manage", "Automate"]
    assert "/t/acme/pages/night-shift/" in links
    assert search(admin, "night") == ["Night shift"]


def test_the_menu_marks_the_entry_that_a_page_belongs_to(tenant_admin, viewer):
    def find_marked(member, route):
        links = client_for(member).get(f"/t/acme/{route}").text.partition('class="tp-links"')[2]
        return re.findall(r'href="/t/acme/([^"]*)" aria-current', links.partition("tp-account")[0])

    entries = {"": "", "editor/": "new/", "archive/": "workflows/", "members/invite/": "members/"}
    for route, entry in entries.items():
        assert find_marked(tenant_admin, route) == [entry]
    assert find_marked(viewer, "uploads/") == []


def test_pages_are_found_by_their_usual_words_if_permitted(viewer, tenant_admin, site_admin):
    client, admin = client_for(viewer), client_for(tenant_admin)
    assert search(client, "workflows")[0] == "Data Transforms"
    assert search(client, "cron") == ["Schedules"]
    assert (search(client, "invite"), search(admin, "invite")) == ([], ["Members"])
    assert (search(client, "yaml"), search(admin, "yaml")) == ([], ["Write a workflow in YAML"])
    assert search(client, "")[:3] == ["Home", "Alerts", "Runs"]
    assert search(client_for(site_admin), "jobs", "/admin/") == ["All Job Histories"]


def test_the_best_match_comes_first(acme, prices, viewer):
    names = ["archived-orders", "back-orders", "orders", "orders-eu", "sales", "sales-eu"]
    _, back, orders, _, sales, _ = (add_workflow(acme, name) for name in names)
    Workflow.objects.filter(name="archived-orders").update(archived_at=timezone.now())
    Workflow.objects.filter(name="sales").update(description="Totals of orders")
    old, new = add_run(orders, external_id="night-7"), add_run(orders, external_id="night-77")
    noted = add_run(sales, note=f"As in {old.pk:03} and #{old.pk} before")
    use = {"workflow": back, "version": back.version, "is_copy": True, "used_at": timezone.now()}
    # More uses of one table than the search reads at once must not crowd out the next.
    readers = Workflow.objects.bulk_create(
        Workflow(tenant=acme, name=f"w{n}", type_id="lake") for n in range(60)
    )
    TableUse.objects.bulk_create(
        TableUse(**{**use, "workflow": one}, identity="a", name="db: public.stock") for one in readers
    )
    TableUse.objects.create(**use, identity="b", name="db: old_stock_levels")
    client = client_for(viewer)

    workflows = ["orders", "orders-eu", "back-orders", "archived-orders", "sales"]
    assert search(client, "ORDERS") == [*workflows, str(new), str(old)]
    assert search(client, "orders eu") == ["orders-eu"]
    assert search(client, "night-7") == [str(old), str(new)]
    assert search(client, f"run {old.pk}")[0] == search(client, f"(#{old.pk}),")[0] == str(old)
    assert search(client, "before") == [str(noted)]
    assert search(client, "db old") == ["db: old_stock_levels"]
    assert search(client, "stock") == ["db: public.stock", "db: old_stock_levels"]


def test_more_matches_are_a_link_to_the_list(prices, viewer):
    runs = [add_run(prices, "failed", error="Disk & tape are full", scope="test") for _ in range(7)]
    client = client_for(viewer)

    html = client.get("/t/acme/search/", {"q": "& TAPE"}).text

    assert search(client, "& TAPE") == [str(run) for run in runs[:1:-1]]
    more = unescape(re.search(r'id="tp-found-run-more"[^>]* href="([^"]+)"', html)[1])
    assert client.get(more).text.count('id="jobs-row-') == 7


@pytest.mark.parametrize("who", ["own", "lake", "admin", "site"])
def test_no_word_finds_or_shows_what_is_hidden(marked_site, who):
    user, areas = marked_site.viewers[who]
    member = None if who == "site" else user
    found_in = set()

    for word, area in marked_site.areas.items():
        if who in ("admin", "site") and area in found_in:
            continue
        sections = Search(member, word.upper(), is_site_admin=member is None).find()
        shown = MARK.findall(" ".join(f"{hit.title} {hit.detail}" for one in sections for hit in one.hits))
        assert {marked_site.areas[one] for one in shown} <= areas, word
        found_in |= {area} if sections else set()

    assert found_in == areas
    for run, area in zip(marked_site.runs, ("own", "others", "hidden", "globex"), strict=True):
        sections = Search(member, f"#{run.pk}", is_site_admin=member is None).find()
        assert [hit.run for one in sections for hit in one.hits] == [run] * (area in areas)


def test_connections_and_tenants_are_for_those_who_may_see_them(
    warehouse, globex, viewer, operator, site_admin
):
    assert search(client_for(viewer), "warehouse") == search(client_for(operator), "globex") == []
    assert search(client_for(operator), "warehouse") == ["warehouse"]
    console = client_for(site_admin)
    assert search(console, "globex") == ["Globex"]
    assert search(console, "acme ware", "/admin/") == ["warehouse"]


def test_the_console_finds_only_what_it_can_open(acme, prices, site_admin):
    run = add_run(prices)
    Tenant.objects.filter(pk=acme.pk).update(name="Widgets")
    console = client_for(site_admin)
    assert {"Widgets", "prices", str(run), "warehouse"} <= set(search(console, "acme", "/admin/"))
    # These are where "All that match" leads.
    for name, row in ("workflows_workflow", "prices"), ("connections_connection", "warehouse"):
        assert f">{row}<" in console.get(reverse(f"admin:{name}_changelist"), {"q": "acme"}).text

    Tenant.objects.filter(pk=acme.pk).update(deleting_since=timezone.now())
    assert search(console, "acme", "/admin/") == []


def test_a_text_past_the_limits_is_refused_with_the_reason(viewer):
    client, api = client_for(viewer), make_client(viewer)
    for text, reason in ("x" * 201, "200 characters"), ("a " * 13, "12 words"), ("a\0b", "Null"):
        assert reason in client.get("/t/acme/search/", {"q": text}).text
        response = api.get("/api/v1/search/", {"q": text})
        assert (response.status_code, reason in response.text) == (400, True)
    assert search(client, "9" * 200) == search(client, "%") == []


def test_the_api_and_the_command_find_the_same(prices, viewer, site_admin):
    run = add_run(prices, "failed", error="No\x1b room", error_step="load")
    hit = {"kind": "run", "tenant": "acme", "title": str(run), "detail": "load: No␛ room", "run": run.pk}
    found = {"results": [{**hit, "url": f"/t/acme/runs/{run.pk}/"}]}

    assert make_client(viewer).get("/api/v1/search/?q=room").json() == found
    assert make_site_client(site_admin).get("/api/v1/site/search/?q=acme+room").json() == found
    assert json.loads(CliRunner().invoke(main, "search room --tenant acme --json").output) == found
    assert CliRunner().invoke(main, "search room").output.splitlines()[1].split()[:2] == ["run", "acme"]
    assert CliRunner().invoke(main, ["search", "caf\udce9s"]).output == "Nothing matches.\n"


def test_the_dialog_and_the_menu_in_a_browser(page, live_server, prices, tenant_admin):
    run = add_run(prices, "failed", error="<img src=x onerror=alert(1)> is no price")
    page.set_viewport_size({"width": 1366, "height": 650})
    sign_in(page, f"{live_server.url}/t/acme/locks/", tenant_admin)
    box, chosen = page.get_by_role("combobox", name="Search Acme"), page.get_by_role("option", selected=True)
    menu = page.get_by_role("navigation", name="Main")
    assert page.locator(".tp-links").evaluate("links => links.scrollHeight <= links.clientHeight")
    menu.get_by_text("Manage").click()

    menu.get_by_role("link", name="Runs").focus()
    page.keyboard.press("Control+k")
    expect(chosen).to_have_text("Home")
    page.keyboard.press("ArrowUp")
    expect(chosen).to_contain_text("API reference")
    expect(box).to_have_attribute("aria-activedescendant", chosen.get_attribute("id"))
    page.keyboard.press("Escape")
    expect(menu.get_by_role("link", name="Runs")).to_be_focused()

    # While the answer for `cron` is held back, nothing more is asked. Then only the last text is.
    held, asked = [], []
    page.clock.install()
    page.route("**/search/?q=cron", lambda route: held.append(route))
    page.get_by_role("button", name="Search everything").click()
    with page.expect_request("**/search/?q=cron"):
        box.fill("cron")
    page.on("request", lambda request: asked.extend(re.findall(r"/search/\?q=(.*)", request.url)))
    for text in "one", "onerror":
        box.fill(text)
        page.clock.run_for(500)
    held[0].continue_()
    expect(chosen).to_contain_text(run.error)
    assert asked == ["onerror"]
    expect(page.locator("#tp-found img")).to_have_count(0)
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(1)

    # Enter waits for the results of what was typed.
    box.fill("prices")
    page.keyboard.press("Enter")
    page.wait_for_url("**/workflows/prices/")
    expect(menu.get_by_role("link", name="Members")).to_be_visible()
