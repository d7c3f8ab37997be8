from ipaddress import ip_network

import pytest
from axes.models import AccessAttempt
from django.core.management import call_command
from django.test import Client

from apps.signin.models import CacheEntry
from tests.support.api import make_site_client
from tests.support.cast import PASSWORD
from tests.support.pages import client_for
from tests.support.sign_in import NEW_PASSWORD, enter, find_path, give_email

NEW = {"new_password1": NEW_PASSWORD, "new_password2": NEW_PASSWORD}


@pytest.mark.parametrize(
    ("path", "field"), [("/sign-in/", "password"), ("/password/", "old_password"), ("/confirm/", "password")]
)
def test_five_wrong_guesses_block_every_sign_in(viewer, operator, path, field):
    client = Client() if path == "/sign-in/" else client_for(viewer)

    def guess(password):
        return client.post(path, {"login": "viewer", field: password, **NEW}).status_code

    assert [guess("wrong") for _ in range(5)] == [200, 200, 200, 200, 429]
    assert guess(PASSWORD) == enter("viewer").status_code == 429
    assert enter("operator").url == enter("viewer", REMOTE_ADDR="192.0.2.1").url == "/"


@pytest.mark.parametrize("way", ["console", "api", "command", "mail"])
def test_a_new_password_lifts_the_lockout(viewer, site_admin, mail, monkeypatch, way):
    give_email(viewer, "vi@example.com")
    for number in range(10):
        enter("viewer", "wrong", REMOTE_ADDR="127.0.0.1" if number < 5 else f"192.0.2.{number}")
    assert "Too many wrong attempts" in enter("viewer").text

    page = f"users/{viewer.user_id}/password/"
    if way == "console":
        form = {"password1": NEW_PASSWORD, "password2": NEW_PASSWORD, "usable_password": "true"}
        client_for(site_admin).post(f"/admin/{page}", form)
    elif way == "api":
        make_site_client(site_admin).post(f"/api/v1/site/{page}", {"password": NEW_PASSWORD})
    elif way == "command":
        monkeypatch.setattr("getpass.getpass", lambda prompt: NEW_PASSWORD)
        call_command("changepassword", "viewer")
    else:
        (client := Client()).post("/password/reset/", {"email": "vi@example.com"})
        client.post(client.get(find_path(mail[0])).url, NEW)

    assert enter("viewer", NEW_PASSWORD).url == "/"


def test_guesses_from_many_addresses_add_up_in_the_database(viewer):
    for number in range(10):
        enter("viewer", "wrong", REMOTE_ADDR=f"192.0.2.{number}")

    assert "Too many wrong attempts" in enter("viewer").text
    CacheEntry.objects.all().delete()
    assert enter("viewer").url == "/"


@pytest.mark.parametrize(
    ("proxies", "caller", "is_secure"),
    [
        ([], "127.0.0.1", False),
        (["127.0.0.1"], "10.0.0.2", True),
        (["127.0.0.1", "10.0.0.0/8"], "192.0.2.7", True),
    ],
)
def test_forwarded_headers_count_only_from_stated_proxies(settings, viewer, proxies, caller, is_secure):
    settings.TOWPATH_TRUSTED_PROXIES = [ip_network(one) for one in proxies]
    headers = {"X-Forwarded-For": "198.51.100.1, 192.0.2.7, 10.0.0.2", "X-Forwarded-Proto": "https"}

    assert enter("viewer", "wrong", headers=headers).wsgi_request.is_secure() == is_secure
    assert AccessAttempt.objects.get().ip_address == caller


def test_a_reset_link_has_the_sites_address_and_works_once(client, viewer, mail):
    give_email(viewer, "vi@example.com")
    old_session = client_for(viewer)

    known, unknown = (
        client.post("/password/reset/", {"email": f"{one}@example.com"}) for one in ("Vi", "no")
    )
    assert known.text == unknown.text
    [message] = mail
    client.post(client.get(find_path(message)).url, NEW)

    assert client.get("/t/acme/").status_code == old_session.get("/t/acme/").status_code == 302
    assert enter("viewer", NEW_PASSWORD).url == "/"
    assert "has been used" in Client().get(find_path(message)).text
    assert [client.post("/password/reset/", {"email": "vi@example.com"}).status_code for _ in "123"][
        -1
    ] == 429


def test_without_mail_the_reset_page_says_whom_to_ask(client, db):
    assert "cannot send mail. Ask a site admin" in client.get("/password/reset/").text
