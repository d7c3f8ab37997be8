"""Provisioning through the site API and the console."""

import re

import pytest

from apps.alerts.models import Channel
from apps.permissions.models import AuditEvent
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow
from tests.provision.conftest import ACME, ASK, SECRET, read_secrets
from tests.support.api import make_site_client
from tests.support.pages import client_for, sign_in

API, PAGE = "/api/v1/site/provision/", "/admin/provision/"
SECRETS = {"SHOP_PASSWORD": SECRET}
WITH_WORKFLOWS = ACME + "        workflows: flows\n"


@pytest.fixture
def post(site_admin):
    client = make_site_client(site_admin)

    def call(file, status=200, **body):
        response = client.post(API, {"file": file, **body})
        assert response.status_code == status, response.content
        assert b"Tiller" not in response.content
        return response.json()

    return call


def test_the_api_checks_saves_and_prunes_as_its_site_admin(post):
    text = WITH_WORKFLOWS + "    channels: {ops: {recipients: ops@example.com}}"
    body = {"secrets": SECRETS, "workflows": {"flows/ask.yaml": ASK, "other/wrong.yaml": "x"}}

    checked = post(text, check=True, **body)
    assert not (checked["is_saved"] or Tenant.objects.exists())
    saved = post(text, **body)

    assert saved["changes"] == checked["changes"]
    assert [one["kind"] for one in saved["changes"]] == [
        *("channel", "rule", "tenant", "user", "member", "connection", "workflow")
    ]
    assert read_secrets("acme", "shop") == {"password": SECRET}
    assert set(AuditEvent.objects.exclude(action="site_token.add").values_list("actor", "channel")) == {
        ("site-admin", "api")
    }

    pruned = post(WITH_WORKFLOWS + "    channels: {}", secrets=SECRETS, prune=True)
    assert not Channel.objects.exists()
    assert Workflow.objects.get().archived_at is None
    assert any("Workflows are left alone" in note for note in pruned["notes"])


def test_a_request_cannot_reach_the_servers_environment_or_files(post, site_admin, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", SECRET)
    (tmp_path / "password").write_text(SECRET)
    (tmp_path / "ask.yaml").write_text(ASK)

    for text in ACME, ACME.replace("_env: SHOP_PASSWORD", f"_file: {tmp_path}/password"):
        (problem,) = post(text, 400)["problems"]
        assert problem["line"] == 8
        assert "is missing or empty" in problem["message"]
        assert b"is missing or empty" in client_for(site_admin).post(PAGE, {"file": text}).content
    refused = post(WITH_WORKFLOWS.replace("flows\n", f"{tmp_path}\n"), 400, secrets=SECRETS, workflows={})

    assert "hold nothing at" in refused["detail"]


def test_the_page_applies_only_the_difference_that_it_showed(site_admin):
    client = client_for(site_admin)
    shown = client.post(PAGE, {"file": "tenants: {acme: {name: <b>}}"}).text
    confirmation = re.search(r'name="confirmation" value="(\w+)"', shown)[1]
    assert "name: &lt;b&gt;" in shown

    answer = client.post(PAGE, {"file": "tenants: {globex: }", "confirmation": confirmation}).text

    assert "has changed since it was shown" in answer
    assert not Tenant.objects.exists()


@pytest.mark.parametrize(
    ("line", "words"), [("Tiller", "as NAME=VALUE"), ('A="Tiller"', "Take the quotes off")]
)
def test_a_wrong_line_of_secrets_is_not_quoted(site_admin, line, words):
    answer = client_for(site_admin).post(PAGE, {"file": ACME, "secrets": line}).text

    assert words in answer
    assert "Tiller" not in answer


def test_a_file_is_pasted_checked_and_applied_in_a_browser(live_server, page, page_problems, site_admin):
    sign_in(page, live_server.url + PAGE, site_admin)
    page.get_by_label("File", exact=True).fill(ACME)
    page.get_by_label("Secrets").fill(f"SHOP_PASSWORD={SECRET}")

    page.get_by_role("button", name="Show the difference").click()
    page.get_by_text("acme: connection shop: would be created").wait_for()
    assert not Tenant.objects.exists()
    assert page.get_by_text("No answer came").is_hidden()

    page.route(f"**{PAGE}", lambda route: route.fulfill(status=504), times=1)  # as a proxy gives up
    page.get_by_role("button", name="Apply").click()
    page.get_by_text("No answer came").wait_for()
    assert page.get_by_text("would be created").first.is_hidden()
    page.get_by_role("button", name="Show the difference").click()
    page.get_by_role("button", name="Apply").click()
    page.get_by_text("Saved 4 changes.").wait_for()
    assert all("504" in one for one in page_problems)
    page_problems.clear()

    assert read_secrets("acme", "shop") == {"password": SECRET}
    assert "Tiller" not in page.content()
