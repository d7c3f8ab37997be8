import re

from rest_framework.test import APIClient

from apps.permissions.members import command_line_member
from apps.permissions.tokens import create_token
from apps.signin.requirements import set_requirement
from tests.support.api import make_client
from tests.support.cast import reload
from tests.support.sign_in import enter, turn_on_totp

RULE = "/t/acme/members/sign-in/"


def bearing(text):
    return APIClient(HTTP_AUTHORIZATION=f"Bearer {text}")


def make_token(client, name="script"):
    return bearing(re.search(r"tp_[\w-]{40,}", client.post("/t/acme/tokens/add/", {"name": name}).text)[0])


def works(api):
    return api.get("/api/v1/runs/").status_code == 200


def test_a_token_meets_only_the_rule_that_its_creators_session_met(acme, viewer):
    client, command_line = enter("viewer").client, command_line_member(acme)
    weak = make_token(client)
    turn_on_totp(client)
    strong = make_token(client)
    tokens = [weak, strong]
    tokens += [bearing(one.post("/api/v1/tokens/", {"name": "child"}).json()["text"]) for one in tokens]
    tokens.append(bearing(create_token(member=command_line, user=viewer.user)[1]))

    set_requirement(member=command_line, requirement="totp")

    assert list(map(works, tokens)) == [False, True, False, True, True]
    assert "requires a code" in weak.post("/api/v1/tokens/", {"name": "new"}).json()["detail"]
    assert client.get("/t/acme/tokens/").text.count("does not meet the sign-in rule") == 2
    assert client.get("/t/acme/tokens/").text.count("exempt from the sign-in rule") == 1
    client.post("/two-step/off/")
    assert list(map(works, tokens)) == [False, False, False, False, True]
    set_requirement(member=command_line, requirement="")
    assert all(map(works, tokens))


def test_the_admin_is_told_which_tokens_a_rule_would_stop(acme, viewer, tenant_admin):
    create_token(member=viewer, name="nightly report")
    turn_on_totp(admin := enter("tenant-admin").client)

    assert "nightly report (viewer)" in admin.post(RULE, {"requirement": "totp"}).text
    assert reload(acme).required_sign_in == ""
    admin.post(RULE, {"requirement": "totp", "stop_tokens": "on"})
    assert reload(acme).required_sign_in == "totp"


def test_the_rule_is_set_through_the_api_by_a_token_that_meets_it(tenant_admin):
    rule = {"required_sign_in": "totp"}
    assert "lock you out" in make_client(tenant_admin).patch("/api/v1/tenant/", rule).json()["detail"]

    turn_on_totp(admin := enter("tenant-admin").client)
    api = make_token(admin)
    assert api.patch("/api/v1/tenant/", rule).json()["required_sign_in"] == "totp"
    assert api.patch("/api/v1/tenant/", {"required_sign_in": ""}).json()["required_sign_in"] == ""
