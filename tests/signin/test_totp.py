from allauth.mfa.models import Authenticator
from click.testing import CliRunner

from apps.ops.cli import main
from tests.support.cast import reload
from tests.support.pages import client_for
from tests.support.sign_in import enter, make_code, turn_on_totp


def gets_in(code):
    client = enter("viewer").client
    assert client.get("/t/acme/").status_code == 302
    client.post("/sign-in/code/", {"code": code})
    return client.get("/t/acme/").status_code == 200


def test_each_code_signs_in_once_and_its_key_is_stored_encrypted(viewer):
    client = enter("viewer").client
    key, recovery = turn_on_totp(client)

    code = make_code(key)
    assert [gets_in(one) for one in (code, code, recovery[0], recovery[0])] == [True, False, True, False]
    assert key not in str([one.data for one in Authenticator.objects.all()])
    assert recovery[1] not in client.get("/two-step/codes/").text


def test_guesses_at_a_code_are_limited_though_the_password_is_known(viewer):
    key, _ = turn_on_totp(enter("viewer").client)

    assert not any(gets_in("wrong") for _ in range(10))
    assert not gets_in(make_code(key))


def test_a_tenant_requires_a_code_of_the_session(acme, viewer, tenant_admin, site_admin):
    admin, earlier, rule = enter("tenant-admin").client, enter("viewer").client, {"requirement": "totp"}
    assert "would lock you out" in admin.post("/t/acme/members/sign-in/", rule).text
    assert reload(acme).required_sign_in == ""

    turn_on_totp(admin)
    assert admin.post("/t/acme/members/sign-in/", rule, follow=True).status_code == 200
    assert "Turn on two-step sign-in" in earlier.get("/t/acme/").text

    key, _ = turn_on_totp(enter("viewer").client)
    assert earlier.get("/t/acme/").status_code == 403
    earlier.post("/confirm/code/", {"code": make_code(key)})
    assert earlier.get("/t/acme/").status_code == client_for(site_admin).get("/t/acme/").status_code == 200

    earlier.post("/two-step/off/")
    assert earlier.get("/t/acme/").status_code == 403


def test_a_site_admin_lets_in_someone_who_lost_their_phone(viewer, monkeypatch):
    monkeypatch.setattr("apps.ops.cli.users.open_portal", lambda: None)
    turn_on_totp(enter("viewer").client)

    CliRunner().invoke(main, ["user", "reset-two-step", "viewer"])

    assert enter("viewer").url == "/"
