"""No way in makes a second account with a username or an address, and a stored pair keeps working."""

from functools import partial

import pytest
from click.testing import CliRunner
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from apps.core.errors import Invalid
from apps.ops.cli import main
from apps.ops.provision.inputs import RequestInputs
from apps.ops.provision.problems import InvalidFile
from apps.ops.provision.service import provision
from apps.permissions.invitations import invite
from apps.permissions.provision import create_user
from tests.support.api import make_site_client
from tests.support.cast import PASSWORD, reload
from tests.support.pages import client_for
from tests.support.races import on_postgresql, race
from tests.support.sign_in import enter

PASSWORDS = {"password1": PASSWORD, "password2": PASSWORD}


def test_every_way_in_refuses_a_name_or_an_address_in_other_capitals(client, site_admin, tenant_admin):
    create_user(username="vic", password=PASSWORD, email="vic@example.com")
    create_user(username="émile", password=PASSWORD)
    console, api, other = client_for(site_admin), make_site_client(site_admin), tenant_admin.user_id
    before = list(User.objects.order_by("pk").values_list("username", "email"))

    for name, email, cause in (
        ("Vic", "", "already a user named vic"),
        ("Émile", "", "already a user named émile"),
        ("victor", "VIC@example.com", "vic has the address"),
    ):
        form = {"username": name, "email": email}
        assert "already" in console.post("/admin/users/add/", form | PASSWORDS).context["errors"].as_text()
        assert cause in console.post(f"/admin/users/{other}/change/", form).text
        assert cause in api.post("/api/v1/site/users/", form).text
        assert cause in api.patch(f"/api/v1/site/users/{other}/", form).text
        with pytest.raises(CommandError, match=cause):
            call_command("createsuperuser", username=name, email=email or "a@example.com", interactive=False)
        with pytest.raises(InvalidFile) as refusal:
            users = f"users: {{{name}: {{email: {email or 'a@example.com'}}}}}"
            provision(text=f"{users}\ntenants: {{}}", inputs=RequestInputs({}), by=site_admin)
        assert cause in str(refusal.value.problems)
    assert (
        "already a user named vic"
        in CliRunner().invoke(main, "user add Vic --role viewer --tenant acme").output
    )
    link = invite(member=tenant_admin, email="a@example.com", role="viewer").link
    assert "already exists" in client.post(link, {"username": "VIC", **PASSWORDS}).text

    assert list(User.objects.order_by("pk").values_list("username", "email")) == before


def test_a_stored_pair_signs_in_and_can_be_edited_and_told_apart(site_admin, acme):
    lower, upper = (User.objects.create_user(name, "vic@example.com", PASSWORD) for name in ("vic", "Vic"))
    console = client_for(site_admin)

    assert [enter(name).wsgi_request.user for name in ("vic", "Vic")] == [lower, upper]
    page = console.get("/admin/users/").text
    assert "Vic and vic have one name" in page and "Vic and vic have one email address" in page
    text = "tenants: {acme: {members: {vic: viewer, Vic: editor}}}"
    assert provision(text=text, inputs=RequestInputs({}), by=site_admin).is_saved

    change = partial(console.post, f"/admin/users/{upper.pk}/change/")
    change({"username": "Vic", "email": upper.email})
    assert not reload(upper).is_active
    change({"username": "victor", "email": "victor@example.com"})
    assert "have one" not in console.get("/admin/users/").text


@on_postgresql
def test_of_several_at_once_one_gets_the_name(transactional_db):
    def add(name):
        try:
            return create_user(username=name, password=PASSWORD)
        except Invalid:
            return None

    for stem in ("ana", "bo", "cy"):
        added = race(*(partial(add, name) for name in (stem, stem.title(), stem.upper())))
        assert sum(map(bool, added)) == 1
