from contextlib import suppress
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied

from apps.core.errors import Invalid
from apps.permissions.models import AuditEvent, Token
from apps.permissions.provision import create_user
from apps.permissions.tokens import create_site_token
from apps.permissions.users import change_user
from tests.support.api import make_client
from tests.support.cast import find_by_password, reload
from tests.support.pages import client_for
from tests.support.races import on_postgresql, race
from tests.support.site_api import SITE, list_api_entries, pick, read_all

CHOSEN = " a long, unusual phrase "


def test_a_password_is_shown_once_and_only_if_it_was_generated(client):
    ada = client.post(f"{SITE}users/", {"username": "ada", "site_admin": True}).json()
    bo = client.post(f"{SITE}users/", {"username": "bo", "password": CHOSEN}).json()

    assert find_by_password("ada", ada["password"]).is_superuser
    assert not find_by_password("bo", CHOSEN).is_superuser
    assert bo["password"] is None
    stored = f"{read_all(client, 'users/')} {list(AuditEvent.objects.values())}"
    assert ada["password"] not in stored and CHOSEN not in stored and "md5" not in stored
    assert pick(read_all(client, "users/?site_admin=true&limit=1"), "username") == ["ada", "site-admin"]
    assert list_api_entries() == [(None, "user.add")] * 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"username": "Site-Admin"}, "already a user named site-admin"),
        ({"username": "ｓite-admin"}, "already a user named site-admin"),
        ({"username": "a b"}, "valid username"),
        ({"username": "ada", "password": "short"}, "too short"),
        ({"username": "ada", "email": "ada"}, "valid email"),
        ({"username": "ada", "is_superuser": True}, "is_superuser: Unknown"),
    ],
)
def test_a_bad_account_is_not_added(client, body, message):
    response = client.post(f"{SITE}users/", body)

    assert (response.status_code, User.objects.count()) == (400, 1)
    assert message in response.json()["detail"]


def test_switching_off_ends_access_and_warns_of_a_lost_admin(client, tenant_admin):
    theirs, url = make_client(tenant_admin), f"{SITE}users/{tenant_admin.user_id}/"

    response = client.patch(url, {"active": False})
    client.patch(url, {"active": False})

    assert response.json()["active"] is False
    assert "acme is left with no admin" in response["Towpath-Warning"]
    assert theirs.get("/api/v1/runs/").status_code == 401
    assert list_api_entries() == [("acme", "user.change")]


def test_a_new_password_ends_sessions_and_null_takes_it_away(client, tenant_admin):
    browser, url = client_for(tenant_admin), f"{SITE}users/{tenant_admin.user_id}/password/"

    assert client.post(url, {"password": "password"}).status_code == 400
    assert client.post(url, {}).status_code == 400
    assert browser.get("/t/acme/runs/").status_code == 200
    client.post(url, {"password": CHOSEN})
    assert find_by_password("tenant-admin", CHOSEN)
    assert browser.get("/t/acme/runs/").status_code == 302

    assert "no admin" in client.post(url, {"password": None})["Towpath-Warning"]
    assert not reload(tenant_admin.user).has_usable_password()


@pytest.mark.parametrize("field", ["active", "site_admin"])
def test_nobody_locks_themselves_out(client, site_admin, field):
    url = f"{SITE}users/{site_admin.pk}/"

    assert client.patch(url, {field: False, "email": "lost@example.com"}).status_code == 409
    assert client.patch(url, {field: True}).json()["email"] == ""


def test_the_console_demotes_through_the_same_service(site_admin):
    other = create_user(username="other", password="-", site_admin=True)
    create_site_token(user=other)

    client_for(site_admin).post(f"/admin/users/{other.pk}/change/", {"username": "other", "is_active": "on"})

    assert (reload(other).is_superuser, reload(other).is_staff, Token.objects.count()) == (False, False, 0)
    entries = AuditEvent.objects.filter(actor="site-admin", channel="browser")
    assert list(entries.values_list("action", flat=True)) == ["site_token.revoke", "user.change"]


@on_postgresql
def test_races_leave_a_site_admin_and_no_token_of_a_demoted_one(transactional_db):
    def demote(by, user):
        with suppress(PermissionDenied):
            change_user(by=by, user=user, is_superuser=False)

    def make_token(user):
        with suppress(Invalid):
            create_site_token(user=user)

    for round in range(5):
        pair = [create_user(username=f"{name}{round}", password="-", site_admin=True) for name in "ab"]
        race(
            partial(demote, *pair), partial(demote, *pair[::-1]), *(partial(make_token, one) for one in pair)
        )

        assert sum(reload(one).is_superuser for one in pair) == 1
        assert not Token.objects.filter(user__is_superuser=False).exists()
