"""Who may open which page."""

import re

import pytest
from django.template.loader import render_to_string
from django.urls import URLResolver, get_resolver

from apps.connections.models import Connection
from apps.permissions.members import set_member
from apps.permissions.models import Grant
from apps.permissions.tokens import create_token
from apps.portal.middleware import get_urlconf
from apps.runs.models import Run
from tests.support.cast import PASSWORD
from tests.support.pages import add_run, add_workflow, client_for

ROLES = ["viewer", "operator", "editor", "tenant_admin"]
EVERYONE = (200, 200, 200, 200)
# What each role gets from a GET of each of acme's pages, in the order of ROLES.
TENANT_PAGES = {
    "": EVERYONE,
    "jsi18n/": EVERYONE,
    "runs/": EVERYONE,
    "runs/{run}/": EVERYONE,
    "runs/{run}/stop/": EVERYONE,
    "runs/{run}/restart/": EVERYONE,
    "runs/{run}/nodes/0/restart/": (404, 404, 404, 404),
    "runs/{run}/delete/": EVERYONE,
    "locks/": EVERYONE,
    "locks/1/release/": (403, 403, 403, 200),
    "workflows/prices/options/": (403, 200, 200, 200),
    "workflows/prices/alter/": (403, 403, 200, 200),
    "connections/{connection}/test/": (405, 405, 405, 405),
    "schedules/": EVERYONE,
    "agents/": EVERYONE,
    "agents/default/runs/": EVERYONE,
    "workflows/prices/schedule/": (405, 405, 405, 405),
    "workflows/": EVERYONE,
    "workflows/prices/": EVERYONE,
    "runs/{run}/nodes/1/reload/": (405, 405, 405, 405),
    "workflows/prices/run/": (403, 200, 200, 200),
    "workflows/prices/range/": (403, 403, 200, 200),
    "workflows/prices/reset/": (403, 403, 200, 200),
    "workflows/prices/truncate/": (403, 403, 200, 200),
    "workflows/prices/watermarks/load/": (403, 403, 404, 404),
    "connections/": (403, 200, 200, 200),
    "connections/add/": (403, 403, 200, 200),
    "connections/{connection}/change/": (403, 200, 200, 200),
    "connections/{connection}/delete/": (403, 403, 200, 200),
    "members/": (403, 403, 403, 200),
    "members/add/": (403, 403, 403, 403),
    "members/{member}/change/": (403, 403, 403, 200),
    "members/{member}/delete/": (403, 403, 403, 403),
    "tokens/": EVERYONE,
    "tokens/add/": EVERYONE,
    "tokens/{token}/change/": (404, 200, 404, 200),
    "tokens/{token}/delete/": (404, 200, 404, 200),
}


@pytest.fixture
def pages(prices, operator):
    ids = {
        "run": add_run(prices).pk,
        "connection": Connection.objects.get(name="inbox").pk,
        "member": operator.pk,
        "token": create_token(member=operator)[0].pk,
    }
    return {f"/t/acme/{route.format(**ids)}": statuses for route, statuses in TENANT_PAGES.items()}


def list_names(resolver):
    for pattern in resolver.url_patterns:
        if isinstance(pattern, URLResolver):
            yield from list_names(pattern)
        elif pattern.name:
            yield pattern.name


def test_the_table_holds_every_page_of_a_tenant(pages):
    urlconf = get_urlconf("acme")

    assert {get_resolver(urlconf).resolve(url).url_name for url in pages} == set(list_names(urlconf[0]))


@pytest.mark.parametrize("role", ROLES)
def test_each_role_opens_its_pages(request, pages, role):
    client = client_for(request.getfixturevalue(role))

    found = {url: client.get(url).status_code for url in pages}

    assert found == {url: statuses[ROLES.index(role)] for url, statuses in pages.items()}


def test_an_outsider_cannot_tell_a_tenant_from_none(pages, outsider):
    client = client_for(outsider)
    unknown = client.get("/t/nobody/")

    for url in pages:
        for response in client.get(url), client.post(url):
            assert (response.status_code, response.content) == (404, unknown.content), url
    assert Run.objects.count() == 1


def test_an_outsider_cannot_reach_rows_through_their_own_tenant(pages, outsider):
    client = client_for(outsider)

    for url in filter(re.compile(r"/(\d+|prices)/(change/)?$").search, pages):
        assert client.get(url.replace("acme", "globex")).status_code == 404, url
    assert client.post("/t/globex/workflows/prices/run/").status_code == 404
    for route in "", "runs/", "workflows/", "connections/", "members/", "tokens/":
        text = client.get(f"/t/globex/{route}").text
        assert not re.search(r"prices|inbox|operator|Acme", text), route


def test_anonymous_users_are_sent_to_sign_in(client, pages):
    for url in [*pages, "/", "/admin/", "/admin/users/", "/t/nobody/"]:
        assert client.get(url).url == f"/sign-in/?next={url}"


def test_the_console_is_for_site_admins(tenant_admin, site_admin):
    tenant_admin.user.is_staff = True
    tenant_admin.user.save()
    lists = [f"/admin/{name}/" for name in ("tenants", "users", "members", "connections", "allowed")]
    user = f"/admin/users/{tenant_admin.user_id}"
    urls = ["/admin/", *lists, *(f"{url}add/" for url in lists), f"{user}/change/", f"{user}/password/"]

    for who, status in (tenant_admin, 403), (site_admin, 200):
        client = client_for(who)
        assert {url: client.get(url).status_code for url in urls} == dict.fromkeys(urls, status)


def test_a_type_that_a_role_may_not_view_is_on_no_page(acme, prices, viewer):
    run = add_run(add_workflow(acme, "payroll", type="warehouse"))
    Grant.objects.filter(role=viewer.role, type="warehouse").delete()
    client = client_for(viewer)

    assert "prices" in client.get("/t/acme/").text
    assert "payroll" not in client.get("/t/acme/").text
    assert client.get("/t/acme/workflows/payroll/").status_code == 404
    assert client.get(f"/t/acme/runs/{run.pk}/").status_code == 404


def test_signing_in_leads_to_the_right_place(client, operator, outsider, site_admin):
    response = client.post("/sign-in/", {"username": "operator", "password": PASSWORD}, follow=True)
    assert response.redirect_chain[-1][0] == "/t/acme/"
    assert client_for(site_admin).get("/").url == "/admin/"

    set_member(member=outsider, user=operator.user, role="viewer")
    assert re.findall(r'href="(/t/.*?)"', client.get("/").text) == ["/t/acme/", "/t/globex/"]
    assert 'href="/t/globex/"' in client.get("/t/acme/").text

    operator.user.memberships.all().delete()
    assert "You are in no tenant yet" in client.get("/").text


def test_a_member_changes_their_password_and_signs_out(operator):
    client, new = client_for(operator), "tow rope and windlass"

    form = {"old_password": PASSWORD, "new_password1": new, "new_password2": new}
    assert "Your password was changed." in client.post("/password/", form, follow=True).text
    client.post("/sign-out/")

    assert client.get("/t/acme/").status_code == 302
    assert client.login(username="operator", password=new)


def test_health_needs_no_sign_in(client, db):
    assert client.get("/healthz").json() == {"status": "ok"}


def test_the_page_for_a_server_error_needs_no_request_or_database():
    assert "Something went wrong" in render_to_string("500.html")
