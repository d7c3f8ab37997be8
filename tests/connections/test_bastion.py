"""Connections with a bastion in the portal. tests/engine/ssh has the tunnels themselves."""

import json
import socket
from functools import partial

import psycopg
import pytest
from click.testing import CliRunner

from apps.cdc.models import Subscription
from apps.connections.endpoints import load_endpoints
from apps.connections.models import Allowance, Connection
from apps.core.errors import Invalid
from apps.execution.worker import rpc_previews
from apps.execution.worker.recovery import recover_lost_nodes
from apps.health.error_text import mask_message
from apps.ops.cli import main
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.workflows.connections import add_connection, change_connection, delete_connection
from apps.workflows.keep_or_reset import Unanswered
from tests.support.api import make_client
from tests.support.bastion import Bastion
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import lose_worker, run_now
from tests.support.slots import guard_slots

# Nothing connects to these.
SHOP, VIA = "postgresql://etl@127.0.0.1:1/shop", "ssh://jump@127.0.0.1:2"
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhush-hush\n-----END OPENSSH PRIVATE KEY-----"
HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f"
KEYS = {"via_host_key": HOST_KEY, "via_private_key": KEY}
LOAD = """
    name: orders
    steps:
      - id: load
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: orders, mode: append}
          incremental: {column: id}
"""
ORDERS = "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders SELECT generate_series(1, 3)"


@pytest.fixture
def allowed(acme):
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")


def read(tenant, name="shop"):
    return load_endpoints(tenant.pk, [name])[name]


def execute(url, sql):
    with psycopg.connect(url, autocommit=True) as session:
        cursor = session.execute(sql)
        return cursor.description and cursor.fetchall()


def command(*arguments, expect=0):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


@pytest.mark.parametrize("way", ["form", "wizard", "api", "command", "provision"])
def test_a_bastion_is_shown_and_its_secrets_never(acme, editor, allowed, tmp_path, way):
    browser, api = client_for(editor), make_client(editor)
    values = {"name": "shop", "url": SHOP, "via": "jump:hush%2F@127.0.0.1:2/"}
    if way == "form":
        browser.post("/t/acme/connections/add/", values | KEYS)
    elif way == "wizard":
        browser.post("/t/acme/new/connection/", values | KEYS | {"scheme": "postgresql", "go": "anyway"})
    elif way == "api":
        api.post("/api/v1/connections/", values | {"parts": KEYS})
    elif way == "command":
        for name, text in KEYS.items():
            (tmp_path / name).write_text(f"{text}\n")
        parts = [f"--part={name}={tmp_path / name}" for name in KEYS]
        command("connection", "add", "shop", SHOP, "--tenant", "acme", "--via", values["via"], *parts)
    else:
        shop = {"url": SHOP, "via": values["via"], **KEYS}
        (site := tmp_path / "site.yaml").write_text(
            json.dumps({"tenants": {"acme": {"connections": {"shop": shop}}}})
        )
        assert "hush" not in command("provision", site)
        command("provision", site, "--check")

    page = f"/t/acme/connections/{Connection.objects.get().pk}/change/"
    shown = [
        browser.get(page).text,
        str([*AuditEvent.objects.values()]),
        api.get("/api/v1/connections/shop/").json()["via"],
    ]
    assert all(VIA in text for text in shown)
    assert f"{SHOP} via ssh://127.0.0.1:2" in browser.get("/t/acme/connections/").text
    assert "hush" not in str([*shown, *Connection.objects.values()])
    assert browser.post(page, {"url": SHOP, "via": VIA, "via_host_key": HOST_KEY}).status_code == 302
    assert read(acme).secrets == {"via_private_key": KEY, "via_password": "hush/"}
    assert browser.post(page, {"url": SHOP, "via": "", "via_host_key": HOST_KEY}).status_code == 302
    assert (read(acme).secrets, read(acme).options) == ({}, {})


@pytest.mark.parametrize(
    ("url", "parts", "cause"),
    [
        ("clickhouse://etl@127.0.0.1:1/shop", {"via": VIA}, "ClickHouse cannot use an SSH bastion.* mysql"),
        (SHOP, {"via": "127.0.0.1:2"}, "must look like"),
        (SHOP, {"via": f"{VIA},{VIA}"}, "one host"),
        (SHOP, {"via": "https://jump@127.0.0.1"}, "must look like"),
        (SHOP, {"via": "jump@127.0.0.2"}, "bastion of connection shop leads to a private address"),
        (SHOP, KEYS, "Name one as `via`"),
        (SHOP, {"via": VIA, "via_host_key": HOST_KEY[:-9]}, "no whole"),
        (SHOP, {"via": VIA, "via_host_key": KEY}, "holds a private key"),
        (SHOP, {"via": VIA, "via_private_key": HOST_KEY}, "PRIVATE KEY"),
        (SHOP, {"via": VIA, "via_private_key": "PuTTY-User-Key-File-3: ssh-rsa"}, "PuTTYgen"),
    ],
)
def test_a_mistake_is_named(editor, allowed, url, parts, cause):
    with pytest.raises(Invalid, match=cause):
        add_connection(member=editor, name="shop", url=url, parts=parts)


def test_no_secret_follows_a_change_of_either_hop(acme, editor, allowed, tmp_path):
    shop = add_connection(member=editor, name="shop", url=SHOP, password="word", parts={"via": VIA, **KEYS})

    def change(url=SHOP, password="", **parts):
        change_connection(member=editor, connection=shop, url=url, password=password, parts=parts)

    change(password="new")
    assert read(acme).secrets == {"password": "new", "via_private_key": KEY}
    with pytest.raises(Invalid, match="enter the password again"):
        change(via=f"{VIA}2", via_private_key=KEY)
    with pytest.raises(Invalid, match="enter the bastion's private key again"):
        change(url=f"{SHOP}2", password="new")

    site = {"tenants": {"acme": {"connections": {"shop": {"url": SHOP, "password": "newer"}}}}}
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    assert "Give its `via` too" in command("provision", tmp_path / "site.yaml", expect=1)


def test_customers_bastions_fail_for_one_cause():
    message = "The bastion gate.{0}.example of connection shop works, but could not reach port 1 of db-{0}."
    assert len({mask_message(message.format(word), "acme", "Acme") for word in ("one", "two")}) == 1


def test_the_portal_cannot_reach_a_database_and_loads_it_through_a_bastion(
    transactional_db, answered, acme, warehouse, private_network, private_postgres, sftp_server, monkeypatch
):
    monkeypatch.setattr(socket, "getaddrinfo", partial(socket.getaddrinfo, flags=socket.AI_NUMERICHOST))
    member, url = command_line_member(acme), private_postgres.create_database()
    execute(url, ORDERS)
    direct = private_postgres.name_inside(url, "127.0.0.1")
    shop, workflow = connect(acme, "shop", direct), apply(acme, LOAD)
    assert "Connection refused" in run_now(workflow).error

    with Bastion(sftp_server, network=private_network).running() as bastion:
        inside = private_postgres.name_inside(url)
        command("connection", "change", "shop", inside, "--tenant", "acme", *bastion.arguments)
        assert "via ssh://" in rpc_previews.try_connection(member=member, connection=reload(shop))["answer"]
        shown = rpc_previews.preview(member=member, connection=reload(shop), source={"table": "orders"})
        assert run_now(workflow).status == "success"
        assert len(shown["rows"]) == len(warehouse.query("SELECT * FROM orders")) == 3

    with pytest.raises(Unanswered):
        change_connection(
            member=member, connection=reload(shop), url=inside, parts=bastion.parts | {"via": VIA}
        )


def test_recovery_and_the_slot_guard_go_through_the_bastion(
    transactional_db, acme, bastion, make_postgres_database
):
    member, urls = (
        command_line_member(acme),
        {"shop": make_postgres_database(), "warehouse": make_postgres_database()},
    )
    execute(urls["shop"], ORDERS)
    shop, _ = (
        add_connection(member=member, name=name, url=url, parts=bastion.parts) for name, url in urls.items()
    )

    run, _ = lose_worker(apply(acme, LOAD), after_commit=True)
    bastion.cut()
    logins = bastion.logins
    recover_lost_nodes("default")
    assert (reload(run).status, bastion.logins) == ("success", logins + 1)

    follow = (
        "{from: {connection: shop, tables: [orders]}, to: {connection: warehouse, schema: s}, changes: log}"
    )
    assert (
        run_now(apply(acme, f"name: mirror\nsteps: [{{id: shop, replicate: {follow}}}]")).status == "success"
    )
    slot = f"SELECT 1 FROM pg_replication_slots WHERE slot_name = '{Subscription.objects.get().slot}'"
    assert execute(urls["shop"], slot)
    delete_connection(member=member, connection=shop)
    bastion.cut()
    logins = bastion.logins
    guard_slots()
    assert (execute(urls["shop"], slot), bastion.logins) == ([], logins + 1)
