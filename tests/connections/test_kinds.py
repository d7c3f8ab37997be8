import sys

import pytest
from click.testing import CliRunner

from apps.connections.endpoints import load_endpoints
from apps.connections.models import Allowance, Connection
from apps.connections.services import add_connection, change_connection
from apps.core.errors import Invalid
from apps.engine.connectors import check_connection
from apps.engine.errors import StepError
from apps.ops.cli import main
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.workflows.validation import InvalidDefinition
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.pages import client_for
from tests.support.programs import free_port
from tests.support.web import make_certificate

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhush-hush\n-----END OPENSSH PRIVATE KEY-----"
HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f"
PARTS = {"private_key": KEY, "host_key": HOST_KEY}


@pytest.fixture
def sftp_url(acme):
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")
    return f"sftp://etl@127.0.0.1:{free_port()}/in"


def read(tenant, name="drop"):
    return load_endpoints(tenant.pk, [name])[name]


@pytest.mark.parametrize("way", ["form", "wizard", "api", "command"])
def test_a_key_is_write_only_and_a_host_key_is_shown(acme, editor, sftp_url, tmp_path, way):
    browser, api, values = client_for(editor), make_client(editor), {"name": "drop", "url": sftp_url}
    typed = values | PARTS | {"private_key": KEY.replace("\n", "\r\n")}
    if way == "form":
        browser.post("/t/acme/connections/add/", typed)
    elif way == "wizard":
        browser.post("/t/acme/new/connection/", typed | {"scheme": "postgresql", "go": "anyway"})
    elif way == "api":
        api.post("/api/v1/connections/", values | {"parts": PARTS})
    else:
        for name, text in PARTS.items():
            (tmp_path / name).write_text(f"{text}\n")
        parts = " ".join(f"--part {name}={tmp_path / name}" for name in PARTS)
        CliRunner().invoke(main, f"connection add drop {sftp_url} --tenant acme {parts}")

    address = f"/t/acme/connections/{Connection.objects.get().pk}/change/"
    shown = [browser.get(address).text, api.get("/api/v1/connections/drop/").text]
    assert all(HOST_KEY in text for text in shown)
    assert "hush" not in str([*shown, *Connection.objects.values(), *AuditEvent.objects.values()])
    assert browser.post(address, {"url": sftp_url, "host_key": HOST_KEY}).status_code == 302
    assert (read(acme).secrets, read(acme).options) == ({"private_key": KEY}, {"host_key": HOST_KEY})


def test_secrets_stay_beside_each_other_but_never_follow_a_new_host_key(acme, editor, sftp_url):
    drop = add_connection(member=editor, name="drop", url=sftp_url, parts=PARTS)
    change = {"member": editor, "connection": drop, "url": sftp_url}

    change_connection(**change, password="word")
    assert read(acme).secrets == {"private_key": KEY, "password": "word"}
    with pytest.raises(Invalid, match="again"):
        change_connection(**change, parts={"host_key": HOST_KEY[:-1] + "g"})
    change_connection(**change, parts={"private_key": ""})
    assert (read(acme).secrets, read(acme).options) == ({"password": "word"}, {"host_key": HOST_KEY})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"ca_certificate": "ca.pem"}, "whole text"),
        ({"ca_certificate": "-----BEGIN CERTIFICATE-----\ncut"}, "cannot be read"),
        ({"ca_certificate": KEY}, "holds a private key"),
        ({"passfile": "/etc/passwd"}, "takes no passfile"),
    ],
)
def test_a_wrong_text_is_refused(editor, postgres_url, parts, cause):
    with pytest.raises(Invalid, match=cause):
        add_connection(member=editor, name="shop", url=postgres_url, parts=parts)


def test_a_missing_extra_is_named_when_the_connection_is_added(acme, sftp_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(Invalid, match=r'pip install "\.\[sftp\]"'):
        connect(acme, "drop", sftp_url)


def test_only_site_admins_add_duckdb(acme, tenant_admin, tmp_path):
    Allowance.objects.create(tenant=acme, kind="folder", value=str(tmp_path))
    url = f"duckdb:///{tmp_path}/a.duckdb"
    with pytest.raises(Invalid, match="Only a site admin"):
        add_connection(member=tenant_admin, name="duck", url=url)
    duck = connect(acme, "duck", url)
    with pytest.raises(Invalid, match="Only a site admin"):
        change_connection(member=tenant_admin, connection=duck, url=url + "2")


@pytest.mark.parametrize(
    ("source", "target", "line", "cause"),
    [
        ("inbox, table: a", "warehouse, table: b", 5, "cannot be read with `table`. Use `path`"),
        ("inbox, path: a, http: {next: n}", "warehouse, table: b", 5, "cannot be read with `http`"),
        ("inbox, path: a", "api, table: b", 6, "cannot be written to"),
        ("inbox, path: a", "warehouse, path: b.csv", 6, "Use `table`"),
        ("api, path: a", "warehouse, table: b", 7, "cannot find new rows by `files`. Use `column`"),
    ],
)
def test_what_a_connector_cannot_do_is_refused_at_its_line(
    acme, inbox, warehouse, source, target, line, cause
):
    connect(acme, "api", f"http://127.0.0.1:{free_port()}/")
    text = f"""
        name: w
        steps:
          - id: s
            copy:
              from: {{connection: {source}}}
              to: {{connection: {target}}}
              incremental: {"{files: true}" if "path" in source else "{column: c}"}
    """
    with pytest.raises(InvalidDefinition) as raised:
        apply(acme, text)
    [problem] = raised.value.problems
    assert problem.line == line
    assert cause in problem.message


def test_postgresql_is_verified_against_a_private_ca(acme, postgres_url, postgres_authority, tmp_path):
    def describe_over_tls(name, certificate, query=""):
        parts = {"ca_certificate": certificate}
        add_connection(member=command_line_member(acme), name=name, url=postgres_url + query, parts=parts)
        return check_connection(read(acme, name))

    assert "PostgreSQL" in describe_over_tls("right", postgres_authority)
    with pytest.raises(StepError, match="certificate verify failed"):
        describe_over_tls("wrong", make_certificate(tmp_path / "other")[0].read_text())
    with pytest.raises(StepError, match="allows unverified"):
        describe_over_tls("lax", postgres_authority, "?sslmode=prefer")
