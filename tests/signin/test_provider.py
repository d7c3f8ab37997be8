import re

import pytest
from allauth.socialaccount.models import SocialAccount
from django.contrib.auth.models import User
from django.test import Client

from apps.permissions.invitations import invite
from tests.support.sign_in import enter, give_email, make_code, turn_on_totp

VI = {"sub": "1", "email": "Vi@example.com", "email_verified": True}


def get_name(response):
    return response.wsgi_request.user.username


def test_a_verified_address_finds_its_account_once_and_for_all(provider, viewer):
    give_email(viewer, "vi@example.com")

    assert get_name(provider.sign_in(Client(), **VI)) == "viewer"
    assert get_name(provider.sign_in(Client(), sub="1", email="married@example.com")) == "viewer"
    assert "another identity" in provider.sign_in(Client(), **VI | {"sub": "2"}).text
    User.objects.update(is_active=False)
    assert "switched off" in provider.sign_in(Client(), **VI).text


@pytest.mark.parametrize(
    "claims",
    [
        {"email_verified": False},
        {"email_verified": "false"},
        {"email_verified": None},
        {"email": "stranger@example.com", "preferred_username": "viewer"},
        {"aud": "another client"},
    ],
)
def test_nobody_else_gets_or_makes_an_account(provider, viewer, claims):
    give_email(viewer, "vi@example.com")

    assert get_name(provider.sign_in(Client(), **VI | claims)) == ""
    assert (User.objects.count(), SocialAccount.objects.count()) == (1, 0)


def test_a_password_cannot_add_an_identity(provider, viewer):
    assert provider.sign_in(enter("viewer").client, {"process": "connect"}, **VI).status_code == 403
    assert not SocialAccount.objects.exists()


def test_the_provider_does_not_replace_an_accounts_code(provider, viewer):
    give_email(viewer, "vi@example.com")
    turn_on_totp(enter("viewer").client)

    assert provider.sign_in(Client(), **VI).wsgi_request.path == "/sign-in/code/"


def test_an_invitation_admits_a_new_identity_which_can_add_a_code(client, provider, tenant_admin):
    client.get(invite(member=tenant_admin, email="vi@example.com", role="editor").link)

    response = provider.sign_in(client, **VI | {"email_verified": False}, preferred_username="tenant-admin")

    member = response.wsgi_request.member
    assert (member.user.username, member.user.email, member.role.name) == ("tenant-admin2", "", "editor")
    key = re.search(r'id="key">(\w+)', client.get("/two-step/on/").text)[1]
    assert (
        len(client.post("/two-step/on/", {"code": make_code(key)}, follow=True).context["unused_codes"]) == 10
    )


def test_a_tenant_requires_the_provider_of_the_session(client, provider, tenant_admin):
    give_email(tenant_admin, "vi@example.com")
    by_password, rule = enter("tenant-admin").client, {"requirement": "oidc"}
    assert "would lock you out" in by_password.post("/t/acme/members/sign-in/", rule).text

    provider.sign_in(client, **VI)
    assert client.post("/t/acme/members/sign-in/", rule, follow=True).status_code == 200

    assert by_password.get("/t/acme/").status_code == 403
    assert provider.sign_in(by_password, {"next": "/t/acme/runs/"}, **VI).status_code == 200


def test_a_provider_that_is_down_is_named(client, db, provider):
    provider.shutdown()
    provider.server_close()

    assert "provider does not answer" in client.post("/sign-in/sso/start/").text
