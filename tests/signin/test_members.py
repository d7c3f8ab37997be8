from datetime import timedelta

import pytest
from click.testing import CliRunner
from django.contrib.auth.models import User
from django.http import QueryDict
from django.test import Client
from django.utils import timezone
from rest_framework.test import APIClient

from apps.core.errors import Refused
from apps.exports.models import Export
from apps.exports.services import start_export
from apps.ops.cli import main
from apps.permissions.invitations import invite
from apps.permissions.members import remove_member, set_member
from apps.permissions.models import Invitation, Token
from apps.permissions.roles import save_role
from apps.permissions.web.exports import AuditSource
from tests.support.api import make_client
from tests.support.cast import join, reload
from tests.support.mail import serve_mail
from tests.support.pages import client_for
from tests.support.sign_in import NEW_PASSWORD, find_path, give_email


def accept(path, **form):
    passwords = {"password1": NEW_PASSWORD, "password2": NEW_PASSWORD}
    return Client().post(
        path, {"username": "ana", "email": "ana@example.com", **passwords, **form}, follow=True
    )


def test_a_mailed_invitation_makes_one_account_with_that_address(tenant_admin, mail):
    form = {"email": "Ana@example.com", "role": "editor"}
    shown = client_for(tenant_admin).post("/t/acme/members/invite/", form).context["link"]

    member = accept(find_path(mail[0])).wsgi_request.member

    assert (member.user.email, member.role.name) == ("ana@example.com", "editor")
    assert {accept(path, username="bo").status_code for path in (shown, find_path(mail[0]))} == {404}


def test_a_sender_cannot_plant_an_account_under_the_address(tenant_admin, mail):
    link = invite(member=tenant_admin, email="ana@example.com", role="viewer").link

    assert "Use letters, digits" in accept(link, username="ana@example.com").text
    assert accept(link).wsgi_request.user.email == ""


def test_a_sender_cannot_put_their_own_address_on_an_account(tenant_admin, outsider, mail):
    invite(member=tenant_admin, email="sender@example.com", role="viewer")
    passed_on = find_path(mail[0])

    assert "went to another address" in accept(passed_on).text
    assert client_for(outsider).post(passed_on).url == "/t/acme/"
    assert not User.objects.exclude(email="").exists()


def test_an_admin_cannot_take_over_another_tenants_member(tenant_admin, outsider, mail):
    give_email(outsider, "ana@example.com")
    before = User.objects.values().get(pk=outsider.user_id)
    link = invite(member=tenant_admin, email="ana@example.com", role="viewer").link

    assert "already exists" in accept(link, username="Outsider").text
    assert "has an account already" in accept(find_path(mail[0])).text
    shared = set_member(member=tenant_admin, user=outsider.user, role="viewer")
    change = {"email": "sender@example.com", "password": "x", "user": tenant_admin.user_id}
    client_for(tenant_admin).post(f"/t/acme/members/{shared.pk}/change/", {"role": shared.role_id, **change})
    make_client(tenant_admin).put(f"/api/v1/members/{shared.pk}/", {"role": "viewer", **change}, "json")
    assert User.objects.values().get(pk=outsider.user_id) == before


@pytest.mark.parametrize("end", ["expired", "withdrawn", "replaced", "sender demoted", "sender switched off"])
def test_an_invitation_ends_and_leaves_the_lists(acme, tenant_admin, end):
    sent, other = invite(member=tenant_admin, email="a@example.com", role="admin"), join(acme, "bo", "admin")
    assert Client().get(sent.link).status_code == 200
    assert "is invited as admin" in client_for(other).get("/t/acme/members/").text
    {
        "expired": lambda: Invitation.objects.update(expires_at=timezone.now()),
        "withdrawn": lambda: client_for(other).post(f"/t/acme/invitations/{sent.invitation.pk}/withdraw/"),
        "replaced": lambda: invite(member=other, email="A@example.com", role="viewer"),
        "sender demoted": lambda: set_member(member=other, user=tenant_admin.user, role="editor"),
        "sender switched off": lambda: User.objects.filter(pk=tenant_admin.user_id).update(is_active=False),
    }[end]()

    assert "is invited as admin" not in client_for(other).get("/t/acme/members/").text
    assert "admin" not in make_client(other).get("/api/v1/invitations/").text
    set_member(member=other, user=tenant_admin.user, role="admin")
    assert accept(sent.link).status_code == 404


def test_a_removed_member_loses_everything_at_once(acme, tenant_admin):
    leaver = join(acme, "leaver", "admin")
    browser, script = client_for(leaver), make_client(leaver)
    start_export(source=AuditSource(leaver.user, leaver), format="xlsx", query=QueryDict())
    way_back = invite(member=leaver, email="leaver@example.com", role="admin").link

    client_for(tenant_admin).post(f"/t/acme/members/{leaver.pk}/delete/", {"post": "yes"})

    assert browser.get("/t/acme/").status_code == browser.post(way_back).status_code == 404
    assert script.get("/api/v1/runs/").status_code == 401
    assert not Export.objects.exists()
    assert make_client(tenant_admin).delete(f"/api/v1/members/{tenant_admin.pk}/").status_code == 409
    assert reload(tenant_admin).is_admin


def test_a_token_makes_none_that_is_stronger_or_lives_longer(operator):
    end = timezone.now() + timedelta(days=1)
    client = make_client(operator, expires_at=end)

    def mint(client, **body):
        return client.post("/api/v1/tokens/", {"name": "child", **body}, "json")

    assert mint(make_client(operator, read_only=True)).status_code == 403
    assert mint(client, expires_at=end + timedelta(seconds=1)).status_code == 400
    text = mint(client).json()["text"]
    assert Token.objects.get(name="child").expires_at == end
    assert APIClient(headers={"Authorization": f"Bearer {text}"}).get("/api/v1/runs/").status_code == 200


def test_a_download_stops_when_its_owner_is_removed(acme, tenant_admin, monkeypatch):
    monkeypatch.setattr("apps.exports.services.REPORT_SECONDS", -1)
    leaver = join(acme, "leaver", "admin")
    download = client_for(leaver).post("/t/acme/audit/export/", {"format": "csv"})

    remove_member(member=tenant_admin, user=leaver.user)

    with pytest.raises(Refused, match="no longer a member"):
        download.getvalue()


def test_the_command_line_makes_a_token_that_expires_and_revokes_it(viewer, monkeypatch):
    monkeypatch.setattr("apps.ops.cli.tenants.open_portal", lambda: None)
    text = CliRunner().invoke(main, ["token", "add", "viewer", "--tenant", "acme", "--days", "2"]).output
    assert (Token.objects.get().expires_at - timezone.now()).days == 1

    CliRunner().invoke(main, ["token", "revoke", text[:9], "--tenant", "acme"])
    assert not Token.objects.exists()


@pytest.mark.parametrize(
    ("held", "invited", "given"),
    [
        ("viewer", "admin", "admin"),
        ("operator", "editor", "editor"),
        ("own", "viewer", "viewer"),
        ("editor", "viewer", "editor"),
        ("admin", "editor", "admin"),
    ],
)
def test_an_invitation_raises_a_members_role_and_never_lowers_it(acme, tenant_admin, held, invited, given):
    grants = acme.roles.get(name="editor").matrix
    save_role(member=tenant_admin, name="own", grants=grants, own_runs_only=True)
    member = join(acme, "ana", held)
    link = invite(member=tenant_admin, email="ana@example.com", role=invited).link

    page = client_for(member).post(link, follow=True)

    assert (page.status_code, reload(member).role.name) == (200, given)
    assert ("was not used" in page.text) == Invitation.objects.exists() == (given == held)


def test_an_earlier_invitation_does_not_undo_a_change_of_role(tenant_admin, editor):
    give_email(editor, "Ana@example.com")
    link = invite(member=tenant_admin, email="ana@example.com", role="admin").link
    set_member(member=tenant_admin, user=editor.user, role="viewer")

    assert client_for(editor).post(link).status_code == 404


def test_the_mail_servers_refusal_of_an_invitation_is_shown(tenant_admin, settings):
    form = {"email": "ana@example.com", "role": "viewer"}
    with serve_mail(settings, {"ana@example.com": "550 No such user"}):
        assert "550 No such user" in client_for(tenant_admin).post("/t/acme/members/invite/", form).text
        sent = make_client(tenant_admin).post("/api/v1/invitations/", form).json()
    assert (sent["was_mailed"], "550" in sent["mail_error"]) == (False, True)
