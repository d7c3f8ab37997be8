import pytest
from playwright.sync_api import expect

from apps.permissions.models import AuditEvent
from apps.portal.web.layouts import add_page, find_page
from apps.ui import webparts
from tests.support.api import make_client
from tests.support.pages import client_for, sign_in


def test_an_admin_arranges_pages_from_the_keyboard(page, live_server, tenant_admin, viewer, prices):
    def press(name, role="button"):
        with page.expect_navigation():
            page.get_by_role(role, name=name, exact=True).press("Enter")

    def list_parts():
        return page.locator(".tp-stack section:not(#freshness)[id]").evaluate_all(
            "all => all.map(one => one.id)"
        )

    sign_in(page, f"{live_server.url}/t/acme/", tenant_admin)
    press("Page Admin Mode")
    page.get_by_label("Web part", exact=True).select_option(label="Locks")
    press("Add web part")
    press("Move up: Locks")
    expect(page.get_by_role("button", name="Move up: Locks")).to_be_focused()
    press("Move up: Locks")
    press("Remove: Data Transforms")
    assert list_parts() == ["open-alerts", "locks", "jobs"]

    press("Add page", "link")
    page.get_by_label("Name").fill("<b>Night</b>")
    press("Add page")
    press("Add web part")
    press("Rename page", "link")
    page.get_by_label("Name").fill("<i>Dawn</i>")
    press("Rename")
    expect(page.get_by_role("link", name="<i>Dawn</i>")).to_have_attribute("aria-current", "page")
    assert list_parts() == ["agents"]
    assert "Dawn" in client_for(viewer).get("/t/acme/").text

    press("Delete page", "link")
    press("Delete")
    press("Exit Admin Mode")
    expect(page.get_by_role("button", name="Move up: Locks")).to_have_count(0)
    assert list_parts() == ["open-alerts", "locks", "jobs"]
    assert AuditEvent.objects.filter(action__startswith="page.", actor="tenant-admin").count() == 8


def test_a_part_that_is_no_longer_installed_breaks_nothing(tenant_admin, viewer, monkeypatch):
    add_page(member=tenant_admin, title="Night", parts=["locks", "agents"])
    monkeypatch.delitem(webparts.registry, "locks")
    admin = client_for(tenant_admin)

    assert 'id="agents"' in client_for(viewer).get("/t/acme/pages/night/").text
    admin.post("/t/acme/page-admin/", {"mode": "enter"})
    assert "no longer installed" in admin.get("/t/acme/pages/night/").text
    admin.post("/t/acme/pages/night/arrange/", {"part": "agents", "change": "up"})
    assert find_page(viewer, "night").parts == ["agents", "locks"]
    admin.post("/t/acme/pages/night/arrange/", {"part": "locks", "change": "remove"})
    assert find_page(viewer, "night").parts == ["agents"]


def test_the_api_lays_out_pages_for_one_tenant(tenant_admin, outsider):
    client = make_client(tenant_admin)
    offered = client.get("/api/v1/web-parts/").json()["results"]

    client.patch("/api/v1/pages/home/", {"parts": ["locks"]})
    for title in "夜", "朝":
        client.post("/api/v1/pages/", {"title": title})

    titles = {"Data Transforms", "Data Transform Jobs", "Runs", "Schedules", "Locks", "Agents"}
    assert {part["title"] for part in offered} >= titles
    pages = client.get("/api/v1/pages/").json()["results"]
    assert [(one["slug"], one["parts"]) for one in pages] == [
        ("home", ["locks"]),
        ("page", []),
        ("page-2", []),
    ]
    assert find_page(outsider, "home").parts == ["open-alerts", "transforms", "jobs"]
    assert client.delete("/api/v1/pages/home/").status_code == 409


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"title": "Night", "parts": ["weather"]}, "no web part “weather”"),
        ({"title": "Night", "parts": ["locks", "locks"]}, "only once"),
        ({"title": "HOME"}, "already a page"),
        ({"title": " "}, "blank"),
    ],
)
def test_a_bad_page_is_refused(tenant_admin, body, cause):
    response = make_client(tenant_admin).post("/api/v1/pages/", body)

    assert (response.status_code, cause in response.json()["detail"]) == (400, True)
