"""Test connection tries what is typed, saves nothing, and sends a stored secret nowhere new."""

import pytest
from click.testing import CliRunner

from apps.connections.models import Allowance, Connection
from apps.execution.models import RpcRequest
from apps.ops.cli import main
from apps.permissions.models import AuditEvent
from apps.workflows.agents import save_agent
from apps.workflows.connections import add_connection
from tests.support.api import make_client
from tests.support.oauth import serve_oauth
from tests.support.pages import client_for
from tests.support.web import serve_pages

pytestmark = pytest.mark.usefixtures("answered", "unhurried")


@pytest.fixture
def service(acme):
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")
    with serve_pages() as server:
        server.answer = lambda query: []
        yield server


@pytest.fixture
def shop(editor, service):
    return add_connection(member=editor, name="shop", url=service.url, password="stored-token")


def list_calls(service):
    return [(one.path, one.headers["Authorization"]) for one in service.requests]


def test_the_form_tests_what_is_typed_and_keeps_it(editor, service, shop):
    client, stored = client_for(editor), Connection.objects.values().get()

    def press(page, **typed):
        return client.post(f"/t/acme/connections/{page}/", {"_test": "", **typed}).text

    assert 'name="_test"' in client.get("/t/acme/connections/add/").text
    assert "The connection works" in press(f"{shop.pk}/change", url=service.url)
    page = press(f"{shop.pk}/change", url=f"{service.url}b", password="typed-token", description="Till")
    assert "The connection works" in press("add", url=f"{service.url}c", password="new-token")

    assert list_calls(service) == [
        ("/v1", "Bearer stored-token"),
        ("/v1b", "Bearer typed-token"),
        ("/v1c", "Bearer new-token"),
    ]
    assert "The connection works" in page and "errornote" not in page
    assert all(f'value="{typed}"' in page for typed in (f"{service.url}b", "typed-token", "Till"))
    assert Connection.objects.values().get() == stored
    assert not RpcRequest.objects.exists()
    tested = AuditEvent.objects.filter(action="connection.test").order_by("id")
    assert [one.details["url"] for one in tested] == [f"{service.url}b", f"{service.url}c"]
    assert "-token" not in str(list(AuditEvent.objects.values()))


def test_a_stored_secret_goes_to_no_other_address_bastion_or_agent(acme, editor, operator, service, shop):
    save_agent(name="far", tenants=[acme])
    server = f"postgresql://etl@127.0.0.1:{service.server_port}/crm"
    crm = add_connection(member=editor, name="crm", url=server, password="stored-password")
    client, api = client_for(editor), make_client(editor)

    for connection, change in (
        (shop, {"url": f"{service.url}b"}),
        (shop, {"agent": "far"}),
        (crm, {"via": f"ssh://me@127.0.0.1:{service.server_port}"}),
    ):
        form = {"url": connection.display_url, "_test": "", **change}
        assert (
            "enter the password again"
            in client.post(f"/t/acme/connections/{connection.pk}/change/", form).text
        )
        assert "enter the password again" in api.post(f"/api/v1/connections/{connection}/test/", change).text

    form = {"url": service.url, "_test": ""}
    assert client_for(operator).post(f"/t/acme/connections/{shop.pk}/change/", form).status_code == 403
    assert service.requests == []


def test_a_typed_address_does_not_inherit_a_site_admins_trust(editor, inbox, tmp_path):
    page = f"/t/acme/connections/{Connection.objects.get().pk}/change/"

    def press(folder):
        return client_for(editor).post(page, {"url": f"file://{folder}", "_test": ""}).text

    assert "The connection works" in press(inbox)
    assert "The connection works" not in press(tmp_path)


def test_a_rotating_refresh_token_outlives_its_tests(editor, service):
    api = make_client(editor)
    with serve_oauth() as provider:
        form = {"name": "crm", "url": provider.api.url, **provider.rotating}
        assert (
            "connection works"
            in client_for(editor).post("/t/acme/connections/add/", form | {"_test": ""}).text
        )
        client_for(editor).post("/t/acme/connections/add/", form)

        moved = {"url": f"{provider.api.url}b", "parts": provider.rotating}
        for change, works in ({"parts": {"client_secret": "wrong"}}, False), (moved, True), ({}, True):
            assert (
                "answer" in api.post("/api/v1/connections/crm/test/", change, format="json").json()
            ) == works
        assert "again" in api.post("/api/v1/connections/crm/test/", {"url": service.url}).text

    assert (len(provider.issued), service.requests) == (3, [])


def test_the_api_and_the_command_line_test_a_change_too(editor, service, shop):
    stored = Connection.objects.values().get()

    make_client(editor).post("/api/v1/connections/shop/test/", {"password": "by-api"})
    for verb, name in ("change", "shop"), ("add", "other"):
        command = f"connection {verb} {name} {service.url}/{verb} --password-stdin --test --tenant acme"
        assert CliRunner().invoke(main, command, input="typed\n").exit_code == 0

    assert list_calls(service) == [
        ("/v1", "Bearer by-api"),
        ("/v1/change", "Bearer typed"),
        ("/v1/add", "Bearer typed"),
    ]
    assert Connection.objects.values().get() == stored


def test_no_connection_is_named_request_but_a_stored_one_can_be_changed(editor, service, shop):
    api, form = make_client(editor), {"name": "request", "url": service.url}

    assert "call to a listener" in client_for(editor).post("/t/acme/connections/add/", form).text
    assert "call to a listener" in api.post("/api/v1/connections/", form).text
    Connection.objects.update(name="request")
    assert api.patch("/api/v1/connections/request/", {"description": "Old"}).status_code == 200
    assert api.post("/api/v1/connections/request/test/").status_code == 200
