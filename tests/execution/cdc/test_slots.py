"""Slots are measured, kept within their limit, and dropped when no step needs them."""

import signal
import socket
from datetime import timedelta

import pytest
from click.testing import CliRunner
from cryptography.fernet import Fernet
from django.utils import timezone

from apps.alerts.models import Channel, Delivery, Incident
from apps.cdc import guard, periodic
from apps.cdc.models import Subscription
from apps.cdc.register import register_log
from apps.connections.encryption import decrypt
from apps.connections.models import Connection
from apps.core import broker
from apps.core.formats import format_elapsed
from apps.execution.actions.reset import reset_workflow
from apps.execution.restores.strays import adopt_strays
from apps.monitoring.prometheus import render_metrics
from apps.ops.cli import main
from apps.ops.key_rotation import reencrypt_secrets
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.workflows.archive import archive_workflow
from apps.workflows.connections import change_connection, delete_connection
from tests.execution.cdc.conftest import STREAM
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.support.slots import add_subscription, guard_slots, sweep_alerts
from tests.support.waiting import wait_for

ORDERS = STREAM.replace("connection: shop", "connection: shop, tables: [orders]")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def run(line):
        result = CliRunner().invoke(main, f"{line} --tenant acme", catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


def list_made(shop):
    """Return the names of the database's slots, and then those of its publications."""
    slots = "SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database()"
    return [name for (name,) in shop.execute(f"{slots} UNION ALL SELECT pubname::text FROM pg_publication")]


def list_open():
    return dict(Incident.objects.filter(closed_at=None).values_list("kind", "reason"))


def test_a_slot_alerts_at_half_its_limit_and_is_dropped_past_it_without_losing_a_change(
    acme, shop, warehouse, viewer, outsider, command
):
    mirror = apply(acme, ORDERS)
    run_now(mirror)
    guard_slots()
    before = Subscription.objects.get()
    assert (list_made(shop), before.max_retained, list_open()) == ([before.slot] * 2, 10**10, {})

    # The lag grows while nothing runs, and a run without work brings it back.
    synced_at = (timezone.now() - timedelta(hours=2)).replace(microsecond=0)
    Subscription.objects.update(synced_at=synced_at, retained=6 * 10**9)
    sweep_alerts()
    assert "retains 6 GB of WAL. Past 10 GB" in list_open()["retained_wal"]
    for url in ("/t/acme/workflows/mirror/", "/t/acme/tasks/"):
        page = client_for(viewer).get(url).text
        assert (format_elapsed(synced_at) in page, "6 GB of 10 GB" in page) == (True, True)
    assert "mirror" not in client_for(outsider).get("/t/globex/tasks/").text
    found = make_client(viewer).get("/api/v1/workflows/mirror/").json()
    assert (found["lag_seconds"] // 3600, found["logs"][0]["retained_bytes"]) == (2, 6 * 10**9)
    assert b'towpath_cdc_lag_seconds{tenant="acme",workflow="mirror"} 72' in render_metrics()
    assert b'towpath_cdc_retained_bytes{tenant="acme"} 6e+09' in render_metrics()
    idle = run_now(mirror)
    assert (idle.status, reload(before).synced_at >= idle.queued_at) == ("no_work", True)
    guard_slots()
    assert list_open() == {}
    sweep_alerts(later=timedelta(minutes=16))
    assert "has not been measured" in list_open()["retained_wal"]

    # Nothing runs, and the guard acts by itself.
    shop.execute("DELETE FROM orders WHERE id = 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apps.engine.definition.log.MIN_RETAINED_BYTES", 1)
        mirror = apply(acme, ORDERS + "          log: {max_retained: 1B}\n")
        guard_slots()
    assert (list_made(shop), list(list_open())) == ([], ["slot_dropped"])
    assert AuditEvent.objects.get(action="slot.drop").subject == before.slot
    run = run_now(apply(acme, ORDERS))
    assert (run.status, warehouse.query("SELECT id FROM orders")) == ("warning", [(2,), (3,)])
    assert f"Towpath dropped the slot {before.slot} when it retained" in run.warning
    shop.execute("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    guard_slots()
    assert list_open() == {}
    shop.execute("UPDATE orders SET total = 0")  # It fails while the table is published.

    # A command checks the slot, although no scheduler runs.
    shop.execute("ALTER TABLE orders ADD PRIMARY KEY (id)")
    Subscription.objects.update(measured_at=None)
    command("run mirror")
    assert reload(before).measured_at


def test_a_slot_survives_renames_and_goes_with_reset_archive_and_a_changed_step(
    acme, shop, warehouse, editor, command
):
    run_now(apply(acme, ORDERS))
    made = list_made(shop)
    renamed = ORDERS.replace("name: mirror", "name: copy\n    renamed_from: mirror").replace(
        "id: shop", "id: store"
    )
    workflow = apply(acme, renamed + "          log: {max_retained: 20GB}\n")
    reset_workflow(member=editor, workflow=workflow, table="orders")
    work_off()
    guard_slots()
    assert list_made(shop) == made
    assert list(Subscription.objects.values_list("step", "max_retained")) == [("store", 2 * 10**10)]
    for page in ("reset", "archive"):
        assert (
            "drops its replication slot in shop"
            in client_for(editor).get(f"/t/acme/workflows/copy/{page}/").text
        )

    for drop in (
        lambda: command("reset copy"),
        lambda: (command("workflow archive copy"), command("workflow restore copy")),
        lambda: (apply(acme, renamed.replace("warehouse", "warehouse, prefix: new_")), guard_slots()),
        lambda: (apply(acme, renamed.replace("changes: log", "changes: compare")), guard_slots()),
    ):
        run_now(reload(workflow))
        assert list_made(shop) == made
        drop()
        assert (list_made(shop), Subscription.objects.count()) == ([], 0)


def test_a_slot_that_is_made_just_after_its_workflow_was_archived_is_not_forgotten(
    acme, shop, warehouse, monkeypatch
):
    mirror = apply(acme, ORDERS)

    def register_and_archive(*arguments):
        register_log(*arguments)
        archive_workflow(member=command_line_member(acme), workflow=mirror)
        guard_slots()
        assert Subscription.objects.get().retired_at

    monkeypatch.setattr("apps.execution.worker.node_portal.register_log", register_and_archive)
    assert (run_now(mirror).loaded, len(list_made(shop))) == (3, 2)
    guard_slots()
    assert (list_made(shop), Subscription.objects.count()) == ([], 0)


def test_lag_goes_on_growing_while_a_table_fails_to_load(acme, shop, warehouse):
    mirror = apply(acme, STREAM + "          tables: {customers: {key: [nickname]}}\n")
    assert (run_now(mirror).status, Subscription.objects.get().synced_at) == ("failed", None)
    assert warehouse.query("SELECT count(*) FROM orders") == [(3,)]
    assert run_now(apply(acme, STREAM)).queued_at <= Subscription.objects.get().synced_at


def test_a_loop_has_a_slot_for_each_item_that_it_still_has(acme, shop, warehouse):
    source = """
        name: mirror
        steps:
          - id: each
            for_each: {items: [a, ab]}
            steps:
              - id: shop
                replicate:
                  from: {connection: shop, tables: [orders]}
                  to: {connection: warehouse, prefix: "{{ item }}_"}
                  changes: log
    """
    run_now(apply(acme, source))
    kept = Subscription.objects.get(stream='shop["ab"]')
    assert len(list_made(shop)) == 4

    run_now(apply(acme, source.replace("[a, ab]", "[ab]")))
    guard_slots()

    assert (list_made(shop), list(Subscription.objects.all())) == ([kept.slot] * 2, [kept])


def test_a_slot_is_dropped_after_its_connection_and_workflow_have_gone(
    acme, shop, warehouse, site_admin, settings
):
    admin, mirror = command_line_member(acme), apply(acme, ORDERS)
    run_now(mirror)
    Channel.objects.create(name="site", medium="email").rules.create()
    # A restored database finds the slot that its backup lacked, and the next run claims it.
    Subscription.objects.all().delete()
    assert (len(list(adopt_strays())), list(adopt_strays())) == (1, [])
    sweep_alerts()
    # It may be another site's, so past the limit it is only reported again.
    Delivery.objects.all().delete()
    Subscription.objects.update(max_retained=1)
    guard_slots()
    assert (len(list_made(shop)), "It last retained" in Delivery.objects.get().events[0]["reason"]) == (
        2,
        True,
    )
    assert run_now(mirror).status == "no_work"
    slot = Subscription.objects.get()
    Delivery.objects.all().delete()

    connection = Connection.objects.get(name="shop")
    password = decrypt(connection.sealed_secrets, owner="").get("password", "new secret")
    Subscription.objects.update(sealed_secrets="")
    connection = change_connection(
        member=admin, connection=connection, url=connection.display_url, password=password
    )
    delete_connection(member=admin, connection=connection)
    assert reload(slot).sealed_secrets
    # A connection that is added in its place gives the slot its password too.
    Subscription.objects.update(sealed_secrets="")
    connect(acme, "shop", connection.display_url.replace("@", f":{password}@"))
    delete_connection(member=admin, connection=Connection.objects.get(name="shop"))
    key = Fernet.generate_key().decode()
    settings.TOWPATH_ENCRYPTION_KEYS = [key, *settings.TOWPATH_ENCRYPTION_KEYS]
    reencrypt_secrets()
    settings.TOWPATH_ENCRYPTION_KEYS = [key]
    assert decrypt(reload(slot).sealed_secrets, owner="") == {"password": password}

    # The outbound guard applies to the copy too.
    Subscription.objects.update(source=slot.source | {"is_trusted": False})
    archive_workflow(member=admin, workflow=mirror)
    guard_slots()
    sweep_alerts()
    assert list(Incident.objects.values_list("kind", "closed_at")) == [("slot_left", None)]
    Subscription.objects.update(workflow=None, tenant=None)
    sweep_alerts()
    sweep_alerts()
    [event] = (one for one in Delivery.objects.get().events if not one["incident"])
    assert f"pg_drop_replication_slot('{slot.slot}')" in event["reason"]
    page = client_for(site_admin).get("/admin/slots/").text
    assert (f"DROP PUBLICATION IF EXISTS {slot.slot};" in page, password in page) == (True, False)
    assert len(list_made(shop)) == 2

    Subscription.objects.update(networks=["127.0.0.1/32"])
    guard_slots()
    assert (list_made(shop), Subscription.objects.count()) == ([], 0)


def test_an_owners_slot_has_one_reader_and_is_watched_until_its_owner_drops_it(
    acme, globex, shop, warehouse, tmp_path, command
):
    slot = f"own_{shop.info.dbname}".lower()
    shop.execute("CREATE PUBLICATION own FOR TABLE orders")
    shop.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
    source = ORDERS + f"          log: {{slot: {slot}, publication: own}}\n"
    mirror = apply(acme, source)
    assert run_now(mirror).loaded == 3
    connection = Connection.objects.get(name="shop")
    password = decrypt(connection.sealed_secrets, owner="").get("password", "")
    url = connection.display_url.replace("@127.0.0.1", f":{password}@localhost")
    connect(globex, "shop", url)
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/globex.db")
    other = apply(globex, source)

    refused = run_now(other)
    assert (refused.error_code, "acme" in refused.error) == ("slot_in_use", False)

    command("reset mirror --yes")
    assert Subscription.objects.live().get().slot == slot  # So its limit still applies.

    assert f"pg_drop_replication_slot('{slot}')" in command("workflow archive mirror")
    Subscription.objects.update(max_retained=0)
    guard_slots()
    assert (list_made(shop), AuditEvent.objects.filter(action="slot.advance").count()) == ([slot, "own"], 1)
    assert "owner made it, so it stays" in list_open()["slot_left"]
    assert (run_now(other).loaded, Subscription.objects.get().workflow) == (3, other)

    archive_workflow(member=command_line_member(globex), workflow=other)
    guard_slots()
    shop.execute("SELECT pg_drop_replication_slot(%s)", [slot])
    guard_slots()
    assert (Subscription.objects.count(), list_open()) == (0, {})


def test_the_scheduler_wakes_the_workflows_agent_and_a_hung_source_delays_no_other(
    acme, shop, warehouse, site_admin, monkeypatch
):
    run_now(apply(acme, ORDERS))
    healthy, sent = Subscription.objects.get(), []
    monkeypatch.setattr(broker, "count_messages", lambda queue: 0)
    monkeypatch.setattr(broker, "send", lambda task, queue, agent, count: sent.append(queue))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        source = healthy.source | {"port": silent.getsockname()[1]}
        due = timezone.now() - timedelta(hours=1)
        hung = add_subscription(None, is_stray=True, source=source, check_at=due, agent="far")
        periodic.watch_slots()
        assert sorted(sent) == ["guard.default", "guard.far"]

        threads = guard.start_checks(Subscription.objects.all())
        wait_for(lambda: reload(healthy).measured_at)
        periodic.watch_slots()
        assert (threads[0].is_alive(), len(sent)) == (True, 2)
    for thread in threads:
        thread.join()
    assert reload(hung).problem

    for slot in (hung, healthy):
        client_for(site_admin).post(f"/admin/slots/{slot.pk}/forget/")
    assert list(Subscription.objects.all()) == [healthy]
