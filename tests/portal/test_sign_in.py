import re

from django.template.loader import render_to_string

from apps.permissions.members import set_member
from tests.support.cast import PASSWORD
from tests.support.pages import client_for


def test_signing_in_leads_to_the_right_place(client, operator, outsider, site_admin):
    response = client.post("/sign-in/", {"login": "operator", "password": PASSWORD}, follow=True)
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
    assert client.post("/sign-in/", {"login": "operator", "password": new}).url == "/"


def test_health_needs_no_sign_in(client, db):
    assert client.get("/healthz").json() == {"status": "ok"}


def test_the_page_for_a_server_error_needs_no_request_or_database():
    assert "Something went wrong" in render_to_string("500.html")
