import re

from django.contrib.auth.models import User

from apps.permissions.models import AuditEvent, Member, Token
from apps.permissions.tokens import authenticate
from apps.tenants.models import Tenant
from tests.support.cast import PASSWORD, reload
from tests.support.pages import client_for


def test_a_token_is_shown_once_and_can_be_revoked(viewer):
    client = client_for(viewer)

    response = client.post("/t/acme/tokens/add/", {"name": "report", "lifetime": 30, "read_only": "on"})

    text = re.search(r'id="token".*?>(.*?)<', response.text)[1]
    token = Token.objects.get()
    assert authenticate(text).read_only
    assert round((token.expires_at - token.created_at).total_seconds() / 86400) == 30
    assert "no-store" in response["Cache-Control"]
    assert text not in client.get("/t/acme/tokens/").text
    assert client.get("/t/acme/tokens/?digest__startswith=a").status_code == 400

    client.post(f"/t/acme/tokens/{token.pk}/delete/", {"post": "yes"})
    assert authenticate(text) is None


def test_a_site_admin_sets_up_a_tenant_and_its_first_member(client, site_admin):
    console = client_for(site_admin)
    settings = {"name": "Initech", "time_zone": "Europe/Paris", "max_running_nodes": 3}

    console.post("/admin/tenants/add/", {"slug": "initech", **settings})
    tenant = Tenant.objects.get(slug="initech", **settings)
    added = console.post(
        "/admin/users/add/", {"username": "ana", "password1": PASSWORD, "password2": PASSWORD}
    )
    user = User.objects.get(username="ana", is_superuser=False)
    console.post(added.url, {"user": user.pk, "tenant": tenant.pk, "role_name": "viewer"})
    member = Member.objects.get()
    console.post(f"/admin/members/{member.pk}/change/", {"role_name": "editor"})
    console.post(f"/admin/tenants/{tenant.pk}/change/", {**settings, "name": "Initrode", "slug": "other"})

    assert reload(member).role.name == "editor"
    assert client.post("/sign-in/", {"login": "ana", "password": PASSWORD}).url == "/"
    assert "Initrode" in client.get("/t/initech/").text

    console.post(f"/admin/members/{member.pk}/delete/", {"post": "yes"})
    assert client.get("/t/initech/").status_code == 404
    actions = set(AuditEvent.objects.filter(actor="site-admin").values_list("action", flat=True))
    assert actions - {"user.add"} == {
        "tenant.add",
        "tenant.change",
        "member.add",
        "member.change",
        "member.remove",
    }
    assert "user.add" in actions


def test_a_site_admin_can_switch_off_others_but_not_themselves(site_admin, viewer):
    console, theirs = client_for(site_admin), client_for(viewer)

    for user in site_admin, viewer.user:
        response = console.post(f"/admin/users/{user.pk}/change/", {"username": user.username})
        assert response.status_code == 302

    assert console.get("/admin/").status_code == 200
    assert theirs.get("/t/acme/").status_code == 302


def test_a_site_admin_sets_a_forgotten_password(client, site_admin, viewer):
    new = "tow rope and windlass"

    url = f"/admin/users/{viewer.user_id}/password/"
    response = client_for(site_admin).post(url, {"password1": new, "password2": new}, follow=True)

    assert response.status_code == 200
    assert client.post("/sign-in/", {"login": "viewer", "password": new}).url == "/"


def test_the_console_says_where_an_account_comes_from_before_it_joins_another_tenant(site_admin, outsider):
    assert "outsider (no email; in globex)" in client_for(site_admin).get("/admin/members/add/").text
