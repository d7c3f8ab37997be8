"""A user adds or changes their own email address."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from apps.permissions.invitations import invite
from apps.permissions.models import AuditEvent
from tests.support.cast import PASSWORD, reload
from tests.support.pages import client_for
from tests.support.races import on_postgresql
from tests.support.sign_in import NEW_PASSWORD, enter, find_path, give_email

ANA = {"sub": "1", "email": "ana@example.com", "email_verified": True}


def ask(client, mail, email="ana@example.com", password=PASSWORD):
    client.post("/confirm/", {"password": password})
    assert client.post("/email/", {"email": email}).url == "/email/"
    assert mail[-1].to == [email]
    return find_path(mail[-1])


def test_whoever_joins_by_a_copied_link_can_add_an_address(client, tenant_admin, mail, provider):
    link = invite(member=tenant_admin, email="ana@example.com", role="viewer").link
    joined = client.post(
        link, {"username": "ana", "password1": NEW_PASSWORD, "password2": NEW_PASSWORD}, follow=True
    )
    assert "choose Email address" in joined.text and 'href="/email/"' in joined.text
    user, path = User.objects.get(username="ana"), ask(client, mail, password=NEW_PASSWORD)

    assert client.get(path).status_code == 200
    Client().post("/password/reset/", {"email": "ana@example.com"})
    assert (reload(user).email, len(mail)) == ("", 2)
    assert "No account here" in provider.sign_in(Client(), **ANA).text

    confirmed = client.post(path, follow=True)
    assert "Your address is ana@example.com" in confirmed.text and confirmed.wsgi_request.path == "/t/acme/"
    assert provider.sign_in(Client(), **ANA).wsgi_request.user == user
    assert client.post(path).status_code == 403
    assert AuditEvent.objects.get(action="user.change").details["before"] == {"email": ""}


def test_a_link_is_only_for_its_own_account_and_for_an_hour(viewer, operator, mail, monkeypatch):
    client = enter("viewer").client
    path = ask(client, mail)

    assert Client().post(path).url.startswith("/sign-in/")
    assert client_for(operator).post(path).status_code == 403
    monkeypatch.setattr("apps.signin.addresses.LIFETIME", timedelta(seconds=-1))
    assert client.post(path).status_code == 403
    assert reload(viewer.user).email == reload(operator.user).email == ""


def test_only_its_reader_learns_that_an_address_is_taken(viewer, operator, mail):
    give_email(operator, "Ana@example.com")
    give_email(viewer, "old@example.com")
    client = enter("viewer").client

    assert "Another account has this address" in client.post(ask(client, mail)).text
    client.post(ask(client, mail, "new@example.com"))
    assert (mail[-1].to, reload(viewer.user).email) == (["old@example.com"], "new@example.com")
    *_, refused = (client.post("/email/", {"email": f"{number}@example.com"}) for number in range(4))
    assert "Too many links" in refused.text


def test_an_open_session_or_a_stolen_password_is_not_enough(acme, viewer, mail):
    assert client_for(viewer).post("/email/", {"email": "ana@example.com"}).url.startswith("/confirm/")
    thief = enter("viewer").client
    path = ask(thief, mail)
    acme.required_sign_in = "oidc"
    acme.save()

    assert "requires single sign-on" in thief.post("/email/", {"email": "bo@example.com"}).text
    assert "requires single sign-on" in thief.post(path).text
    assert (reload(viewer.user).email, len(mail)) == ("", 1)


@on_postgresql
def test_single_sign_on_takes_no_look_alike_address_for_its_own(viewer, operator, provider, monkeypatch):
    # A prepared statement cannot follow a column's change of collation, and would outlive the test.
    monkeypatch.setitem(connection.settings_dict, "DISABLE_SERVER_SIDE_CURSORS", True)
    connection.check_constraints()
    with connection.cursor() as cursor:  # The tests' server has no locale, unlike most.
        cursor.execute('ALTER TABLE auth_user ALTER email TYPE varchar(254) COLLATE "und-x-icu"')
    give_email(viewer, "ana@ma\N{LATIN SMALL LETTER DOTLESS I}l.example")
    claims = ANA | {"email": "ana@mail.example"}

    assert "No account here" in provider.sign_in(Client(), **claims).text
    give_email(operator, "Ana@mail.example")
    assert provider.sign_in(Client(), **claims).wsgi_request.user == operator.user


def test_a_site_without_mail_says_whom_to_ask(viewer):
    assert "Ask a site admin" in enter("viewer").client.post("/email/", {"email": "ana@example.com"}).text
