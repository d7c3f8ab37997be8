from datetime import timedelta
from functools import partial

import pytest
from click.testing import CliRunner
from django.utils import timezone

from apps.ops.cli import main
from apps.permissions.members import find_member, set_member
from apps.permissions.models import AuditEvent, Token
from apps.permissions.provision import create_user
from apps.permissions.tokens import authenticate, create_site_token, create_token
from apps.permissions.users import change_user
from tests.support.api import make_client, make_site_client
from tests.support.pages import client_for
from tests.support.site_api import SITE, list_api_entries, pick, read_all


def towpath(line, expect=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def test_the_command_line_adds_lists_and_revokes(site_admin, acme):
    [text] = towpath("token add site-admin --site --name onboarding --read-only --days 2").splitlines()

    admin = authenticate(text)
    assert (admin.user, admin.read_only) == (site_admin, True)
    assert timedelta(days=1) < admin.expires_at - timezone.now() <= timedelta(days=2)
    assert "onboarding" in towpath("token list --site")
    assert "onboarding" not in towpath("token list --tenant acme")
    assert "No token starts" in towpath(f"token revoke {text[:9]} --tenant acme", expect=1)

    towpath(f"token revoke {text[:9]} --site")

    assert authenticate(text) is None
    assert list(AuditEvent.objects.filter(tenant=None).values_list("action", "channel")) == [
        ("site_token.revoke", "command"),
        ("site_token.add", "command"),
    ]


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("token add tenant-admin --site", 1, "not an active site admin"),
        ("token add nobody --site", 1, "no user named nobody"),
        ("token add site-admin", 2, "either --tenant SLUG or --site"),
        ("token add site-admin --site --tenant acme", 2, "either --tenant SLUG or --site"),
        ("token add site-admin --tenant ''", 1, "no tenant named"),
    ],
)
def test_a_mistake_makes_no_token(site_admin, tenant_admin, line, code, message):
    assert message in towpath(line, expect=code)
    assert not Token.objects.exists()


def test_the_console_makes_and_revokes_only_site_tokens(site_admin, acme):
    browser = client_for(site_admin)
    of_tenant, _ = create_token(member=find_member(site_admin, acme), name="of-acme")

    token = browser.post("/admin/tokens/add/", {"name": "onboarding", "lifetime": "30"}).context["token"]

    assert authenticate(token.text).expires_at > timezone.now()
    page = browser.get("/admin/tokens/").content.decode()
    assert "onboarding" in page and "of-acme" not in page and token.text not in page
    assert b"onboarding" not in browser.get("/t/acme/tokens/").content
    assert browser.post(f"/admin/tokens/{of_tenant.pk}/delete/", {"post": "yes"}).status_code == 404
    assert browser.post(f"/t/acme/tokens/{token.pk}/delete/", {"post": "yes"}).status_code == 404

    browser.post(f"/admin/tokens/{token.pk}/delete/", {"post": "yes"})

    assert authenticate(token.text) is None


def test_a_tenant_neither_sees_nor_revokes_a_site_token(site_admin, tenant_admin):
    token, _ = create_site_token(user=site_admin)
    client = make_client(tenant_admin)

    assert pick(client.get("/api/v1/tokens/").json()["results"], "owner") == ["tenant-admin"]
    assert client.delete(f"/api/v1/tokens/{token.pk}/").status_code == 404


@pytest.mark.parametrize("field", ["is_superuser", "is_active"])
def test_a_token_stays_dead_when_its_owner_is_a_site_admin_again(site_admin, field):
    other = create_user(username="other", password="-", site_admin=True)
    _, text = create_site_token(user=other)

    for value in False, True:
        change_user(by=site_admin, user=other, **{field: value})

    assert authenticate(text) is None


def test_a_token_that_it_makes_does_not_outlive_it(site_admin, acme):
    end = timezone.now() + timedelta(days=1)
    client = make_site_client(site_admin, expires_at=end)

    for url, tenant in (f"{SITE}tokens/", ""), ("/api/v1/tokens/", "acme"):
        post = partial(client.post, url, headers={"Towpath-Tenant": tenant})
        assert authenticate(post({"name": "next"}).json()["text"]).expires_at == end
        assert "outlive" in post({"name": "next", "expires_at": end + timedelta(1)}).json()["detail"]
    assert pick(read_all(client, "tokens/"), "name") == ["next", "API token"]
    assert list_api_entries() == [(None, "site_token.add"), ("acme", "token.add")]


def test_it_passes_on_only_the_sign_in_checks_that_its_maker_met(site_admin, acme):
    acme.required_sign_in = "totp"
    acme.save()
    set_member(member=find_member(site_admin, acme), user=site_admin, role="admin")
    text = client_for(site_admin).post("/admin/tokens/add/", {"name": "no code"}).context["token"].text
    client = make_site_client(site_admin)

    def call(method, route, token, body=None):
        headers = {"Authorization": f"Bearer {token}", "Towpath-Tenant": "acme"}
        return getattr(client, method)(f"/api/v1/{route}", body, headers=headers)

    made = call("post", "tokens/", text, {"name": "of acme"}).json()["text"]
    assert call("get", "runs/", made).status_code == 200
    change_user(by=None, user=site_admin, is_superuser=False)

    assert "requires a code" in call("get", "runs/", made).json()["detail"]
    assert call("get", "runs/", text).status_code == 401


def test_in_the_tenant_api_it_acts_in_the_named_tenant_alone(site_admin, both):
    response = make_site_client(site_admin, "globex").post("/api/v1/workflows/orders/run/")

    assert response.json()["started_by"] == "site-admin"
    assert [workflow.runs.count() for workflow in both] == [0, 1]
    assert [tenant for tenant, _ in list_api_entries()] == ["globex"]
    assert (
        make_site_client(site_admin, "acme").get(f"/api/v1/runs/{response.json()['id']}/").status_code == 404
    )


@pytest.mark.parametrize(("slug", "status"), [("", 400), ("nowhere", 404), ("ACME", 404), ("a\0", 404)])
def test_in_the_tenant_api_it_must_name_a_tenant(site_admin, acme, slug, status):
    response = make_site_client(site_admin, slug).get("/api/v1/workflows/")

    assert (response.status_code, "Towpath-Tenant" in response.json()["detail"]) == (status, True)


def test_the_header_takes_no_tenants_token_elsewhere(site_admin, tenant_admin, globex):
    for member in tenant_admin, find_member(site_admin, tenant_admin.tenant):
        client = make_client(member)
        own, other, unknown = (
            client.get("/api/v1/tenant/", headers={"Towpath-Tenant": slug})
            for slug in ("acme", "globex", "nowhere")
        )
        assert (own.status_code, other.status_code) == (200, 403)
        assert other.content == unknown.content


def test_its_calls_are_limited(client, settings, monkeypatch):
    monkeypatch.setattr("apps.portal.api.throttles.time", type("Clock", (), {"time": lambda: 600}))
    settings.TOWPATH_API_CALLS_PER_MINUTE = 2

    assert [client.get(f"{SITE}tokens/").status_code for _ in range(3)] == [200, 200, 429]
