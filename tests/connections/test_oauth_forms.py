"""Entering and changing a web service's OAuth 2 credentials and secret headers."""

import pytest
from click.testing import CliRunner

from apps.connections.models import Allowance, Connection
from apps.connections.services import add_connection, change_connection, read_endpoint
from apps.core.errors import Invalid
from apps.ops.cli import main
from apps.permissions.models import AuditEvent
from tests.support.api import make_client
from tests.support.oauth import CLIENT, FIRST_TOKEN, SECRET, serve_oauth
from tests.support.pages import client_for

URL = "https://127.0.0.1:8001/v1"
PUBLIC = {"token_url": "https://127.0.0.1:8002/token", "client_id": "towpath", "scope": "read write"}
SECRETS = {"client_secret": "hush-1", "refresh_token": "hush-2", "secret_headers": "X-Key: hush-3"}


@pytest.fixture(autouse=True)
def allowed(acme):
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")


def read():
    endpoint = read_endpoint(Connection.objects.get())
    return endpoint.options, endpoint.secrets


@pytest.mark.parametrize("way", ["form", "wizard", "api", "command"])
def test_credentials_are_write_only_and_can_be_removed(editor, tmp_path, way):
    browser, api, values = client_for(editor), make_client(editor), {"name": "api", "url": URL}
    if way == "form":
        browser.post("/t/acme/connections/add/", values | PUBLIC | SECRETS)
    elif way == "wizard":
        browser.post(
            "/t/acme/new/connection/", values | PUBLIC | SECRETS | {"scheme": "https", "go": "anyway"}
        )
    elif way == "api":
        api.post("/api/v1/connections/", values | {"parts": PUBLIC | SECRETS})
    else:
        command = ["connection", "add", "api", URL, "--tenant", "acme"]
        assert (
            "--part client_secret" in CliRunner().invoke(main, [*command, "--set", "client_secret=a"]).output
        )
        for name, text in SECRETS.items():
            (tmp_path / name).write_text(f"{text}\n")
            command += ["--part", f"{name}={tmp_path / name}"]
        CliRunner().invoke(main, [*command, *(f"--set={name}={text}" for name, text in PUBLIC.items())])
    assert read() == (PUBLIC, SECRETS)

    address = f"/t/acme/connections/{Connection.objects.get().pk}/change/"
    shown = [
        browser.get(address).text,
        api.get("/api/v1/connections/api/").text,
        str([*AuditEvent.objects.values()]),
    ]
    assert all(PUBLIC["token_url"] in text and "hush" not in text for text in shown)
    browser.post(address, {"url": URL, **PUBLIC, "removed_parts": ["secret_headers", "refresh_token"]})
    assert read() == (PUBLIC, {"client_secret": "hush-1"})


def test_no_secret_follows_a_new_token_url(editor):
    connection = add_connection(member=editor, name="api", url=URL, parts=PUBLIC | SECRETS)
    change, moved = {"member": editor, "connection": connection, "url": URL}, {"token_url": f"{URL}/token"}
    with pytest.raises(Invalid, match=r"enter the .*client secret and refresh token.* again"):
        change_connection(**change, parts=moved)
    for omitted in SECRETS:
        others = {name: text for name, text in SECRETS.items() if name != omitted}
        with pytest.raises(Invalid, match=f"also enter the {omitted.replace('_', ' ')} again"):
            change_connection(**change, parts=moved | others)
    change_connection(**change, parts=moved | dict.fromkeys(SECRETS, "") | {"refresh_token": "other"})
    assert read() == (PUBLIC | moved, {"refresh_token": "other"})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"token_url": "https://127.0.0.2/token"}, "token_url.*private address"),
        ({"token_url": "http://127.0.0.1/token"}, "must start with https"),
        ({"token_url": "127.0.0.1/token"}, "must look like"),
        ({"token_url": "https://a:hush@127.0.0.1/token"}, "no credentials"),
        ({"token_url": "https://127.0.0.1/token?client_secret=hush"}, "holds a secret"),
        ({"token_url": ""}, "needs a token_url"),
        ({"client_id": ""}, "needs a client_id"),
        ({"refresh_token": "hush\nhush"}, "one line"),
        ({"token_parameters": "client_secret=hush"}, "others can read"),
        ({"token_parameters": "audience: a"}, "name=value"),
        ({"secret_headers": "hush"}, "name: value"),
        ({"secret_headers": "X-Key: hush\rHost: b"}, "cannot have"),
        ({"secret_headers": "Host: hush"}, "itself"),
        ({"secret_headers": "A: hush\na: hush"}, "twice"),
        ({"secret_headers": "Authorization: hush"}, "already sets"),
    ],
)
def test_a_bad_part_is_refused_and_not_quoted(editor, parts, cause):
    with pytest.raises(Invalid, match=cause) as raised:
        add_connection(member=editor, name="api", url=URL, parts=PUBLIC | SECRETS | parts)
    assert "hush" not in str(raised.value)


def test_provisioning_does_not_undo_a_rotation(tmp_path):
    def provision(base):
        parts = f"token_url: {provider.login.url}, client_id: {CLIENT}, client_secret: {SECRET}"
        api = f"{{url: {base}, {parts}, refresh_token_env: TOKEN}}"
        (file := tmp_path / "site.yaml").write_text(f"tenants: {{acme: {{connections: {{api: {api}}}}}}}")
        output = runner.invoke(main, ["provision", str(file)]).output
        assert "A web server" in runner.invoke(main, "connection test api --tenant acme").output
        return output

    runner = CliRunner(env={"TOKEN": FIRST_TOKEN})
    with serve_oauth() as provider:
        assert "refresh_token set" in provision(provider.api.url)
        assert "refresh_token" not in provision(provider.api.url)
        assert "/v1/next" in provision(f"{provider.api.url}/next")
    assert len(provider.issued) == 3
