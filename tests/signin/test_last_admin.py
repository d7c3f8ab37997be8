import pytest
from allauth.socialaccount.models import SocialAccount
from click.testing import CliRunner
from django.test import Client
from django.urls import reverse

from apps.core.errors import Refused
from apps.ops.cli import main
from apps.permissions.members import find_member, remove_member, set_member
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from tests.support.api import make_client
from tests.support.cast import join, reload
from tests.support.pages import client_for

WARNING = "acme is left with no admin who can sign in"


@pytest.mark.parametrize("obstacle", ["switched off", "no password", "no single sign-on"])
def test_an_admin_who_cannot_sign_in_does_not_count(acme, tenant_admin, provider, obstacle):
    other = join(acme, "other", "admin").user
    other.is_active = obstacle != "switched off"
    if obstacle == "no password":
        other.set_unusable_password()
    other.save()
    if obstacle == "no single sign-on":
        Tenant.objects.update(required_sign_in="oidc")

    with pytest.raises(Refused, match="only admin who can sign in"):
        remove_member(member=tenant_admin, user=tenant_admin.user)
    with pytest.raises(Refused, match="only admin who can sign in"):
        set_member(member=tenant_admin, user=tenant_admin.user, role="editor")

    other.is_active = True
    other.save()
    SocialAccount.objects.create(user=other, provider="sso", uid="1")
    remove_member(member=tenant_admin, user=tenant_admin.user)
    assert Member.objects.get().user == other


def test_pages_and_api_refuse_the_last_admin_but_remove_one_who_is_switched_off(acme, tenant_admin):
    other = join(acme, "other", "admin")
    other.user.is_active = False
    other.user.save()
    browser, api = client_for(tenant_admin), make_client(tenant_admin)

    left = browser.post(f"/t/acme/members/{tenant_admin.pk}/delete/", {"post": "yes"}, follow=True)
    assert "only admin who can sign in" in left.text
    assert api.put(f"/api/v1/members/{tenant_admin.pk}/", {"role": "viewer"}).status_code == 409
    assert api.delete(f"/api/v1/members/{other.pk}/").status_code == 204


@pytest.mark.parametrize("has_another", [False, True])
@pytest.mark.parametrize(
    ("path", "form"),
    [
        ("{console}members/{member}/change/", {"role_name": "viewer"}),
        ("{console}members/{member}/delete/", {"post": "yes"}),
        ("{console}users/{user}/change/", {"username": "tenant-admin"}),
        ("{console}users/{user}/password/", {"usable_password": "false", "unset-password": "1"}),
        ("/t/acme/members/{member}/change/", {}),
        ("/t/acme/members/{member}/delete/", {"post": "yes"}),
    ],
)
def test_a_site_admin_is_warned_on_the_pages(acme, tenant_admin, site_admin, path, form, has_another):
    if has_another:
        join(acme, "other", "admin")
    (browser := Client()).force_login(site_admin, "django.contrib.auth.backends.ModelBackend")
    root = reverse("admin:index")
    url = path.format(console=root, member=tenant_admin.pk, user=tenant_admin.user_id)

    page = browser.post(url, {"role": acme.roles.get(name="viewer").pk, **form}, follow=True)

    assert (WARNING in page.text) != has_another
    assert browser.get(f"{root}tenants/").context["cl"].result_list[0].has_admin == has_another


@pytest.mark.parametrize("change", ["demote", "remove", "require"])
def test_a_site_admin_is_warned_in_the_api(acme, tenant_admin, site_admin, provider, change):
    api, url = make_client(find_member(site_admin, acme)), f"/api/v1/members/{tenant_admin.pk}/"
    assert "Towpath-Warning" not in api.put(url, {"role": "admin"})

    answer = {
        "demote": lambda: api.put(url, {"role": "viewer"}),
        "remove": lambda: api.delete(url),
        "require": lambda: api.patch("/api/v1/tenant/", {"required_sign_in": "oidc"}),
    }[change]()

    assert WARNING in answer["Towpath-Warning"]


def test_the_command_line_warns(tenant_admin, monkeypatch):
    monkeypatch.setattr("apps.ops.cli.tenants.open_portal", lambda: None)
    result = CliRunner().invoke(main, ["user", "add", "tenant-admin", "--role", "viewer", "--tenant", "acme"])
    assert (result.exit_code, reload(tenant_admin).role.name) == (0, "viewer")
    assert WARNING in result.stderr
