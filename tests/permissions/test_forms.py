"""What the admin's forms say and offer, and what happens when one is sent twice."""

import re
from functools import partial

import pytest
from django.test import Client
from playwright.sync_api import expect

from apps.permissions.invitations import invite
from apps.permissions.models import AuditEvent, Member, Token
from apps.permissions.roles import delete_role, save_role
from tests.support.cast import LOAD_PRICES, PASSWORD
from tests.support.pages import client_for, sign_in
from tests.support.races import on_postgresql, race


def fill(client, url, **typed):
    """What a browser would send for this showing of the form."""
    return {
        "csrfmiddlewaretoken": re.search(r'csrfmiddlewaretoken" value="(\w+)', client.get(url).text)[1],
        **typed,
    }


def test_a_success_message_is_text(site_admin):
    form = {"slug": "rd", "name": "<i>R&D</i> `2`", "time_zone": "UTC", "max_running_nodes": 8}

    page = client_for(site_admin).post("/admin/tenants/add/", form, follow=True).text

    assert ">The tenant “&lt;i&gt;R&amp;D&lt;/i&gt; `2`” was added successfully.<" in page
    assert "<i>R" not in page


def test_a_message_keeps_the_backticks_in_a_name(acme, site_admin):
    acme.name, acme.deletion_note = "O`Neil d`Arc", "The step `load` runs."
    acme.save()

    page = client_for(site_admin).post(f"/admin/tenants/{acme.pk}/suspend/", follow=True).text

    assert ">O`Neil d`Arc is suspended." in page
    assert '“O`Neil d`Arc” is not deleted yet. The step <code class="tp-word">load</code> runs.' in page


@pytest.mark.parametrize(
    ("url", "typed", "action"),
    [
        ("/t/acme/tokens/add/", {"name": "report"}, "token.add"),
        ("/admin/tokens/add/", {"name": "report"}, "site_token.add"),
        ("/t/acme/members/invite/", {"email": "ana@example.com", "role": "viewer"}, "invitation.add"),
        (
            "/t/acme/workflows/prices/edit/",
            {"source": LOAD_PRICES, "base_version": 1, "test": ""},
            "run.start",
        ),
    ],
)
def test_a_form_that_is_answered_with_a_page_acts_once(site_admin, prices, url, typed, action):
    client, done = client_for(site_admin), AuditEvent.objects.filter(action=action)
    form = fill(client, url, **typed)

    client.post(url, form)
    prices.runs.update(status="success")
    assert "already" in client.post(url, form).text
    assert done.count() == 1

    client.post(url, fill(client, url, **typed))
    assert done.count() == 2


@on_postgresql
def test_two_sendings_at_once_make_one_token(transactional_db, viewer):
    url, clients = "/t/acme/tokens/add/", [client_for(viewer) for _ in range(3)]
    form = fill(clients[0], url, name="report")

    pages = race(*(partial(client.post, url, form) for client in clients))

    assert sum("Copy your token" in page.text for page in pages) == Token.objects.count() == 1


def test_the_console_offers_only_the_chosen_tenants_roles(
    page, live_server, site_admin, tenant_admin, outsider
):
    save_role(member=outsider, name="globex-auditor", grants={})
    save_role(member=tenant_admin, name="acme-auditor", grants={})
    delete_role(member=tenant_admin, role=tenant_admin.tenant.roles.get(name="editor"))
    sign_in(page, f"{live_server.url}/admin/members/add/?user={outsider.user_id}", site_admin)
    roles = page.locator("#id_role_name option")
    expect(roles).to_have_text(["viewer", "operator", "editor", "admin"])

    page.select_option("#id_tenant", label="Acme")
    expect(roles).to_have_text(["viewer", "operator", "admin", "acme-auditor"])
    page.select_option("#id_role_name", "acme-auditor")
    page.get_by_role("button", name="Save").click()

    expect(page.get_by_text("was added successfully")).to_be_visible()
    added = Member.objects.get(role__name="acme-auditor")
    assert "globex-auditor" not in client_for(site_admin).get(f"/admin/members/{added.pk}/change/").text


def test_a_double_click_sends_a_form_outside_the_sites_once(page, live_server, tenant_admin):
    page.goto(live_server.url + invite(member=tenant_admin, email="a@example.com", role="viewer").link)
    for name, text in {"username": "ana", "password1": PASSWORD, "password2": PASSWORD}.items():
        page.fill(f"[name={name}]", text)

    sent = page.evaluate(
        """() => {
          const sent = [];
          addEventListener("submit", (event) => sent.push(!event.defaultPrevented));
          for (const _ of [1, 2]) document.querySelector("form button").click();
          return sent;
        }"""
    )

    assert sent == [True, False]
    page.wait_for_url("**/t/acme/")


def test_single_sign_on_is_not_offered_without_a_provider(acme, site_admin):
    client, url = client_for(site_admin), "/t/acme/members/sign-in/"
    assert 'value="oidc"' not in client.get(url).text
    assert "no OpenID Connect provider" in client.post(url, {"requirement": "oidc"}).text

    acme.required_sign_in = "oidc"  # as when the site gives its provider up
    acme.save()
    link = client.post("/t/acme/members/invite/", {"email": "a@example.com", "role": "viewer"}).context[
        "link"
    ]
    assert "the site has no provider" in client.get("/t/acme/members/").text
    assert "which this site does not offer" in Client().get(link).text
