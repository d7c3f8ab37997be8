"""What verify runs and schema changes show: pages, the API, the command, alerts and retention."""

import json
from datetime import timedelta

import pytest
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Channel, Incident
from apps.alerts.routes import route_incidents
from apps.execution.actions.reset import reset_workflow
from apps.execution.models import RunChange
from apps.monitoring.prometheus import render_metrics
from apps.ops.retention import work_on_retention
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.verification.models import Verification
from tests.execution.replicate.conftest import ORDERS
from tests.support.api import make_client
from tests.support.cast import apply
from tests.support.pages import client_for
from tests.support.running import read_log, run_now, work_off
from tests.support.verification import verify

SECRET = "<b>eve@example.com"


@pytest.fixture
def tampered(mirror, warehouse):
    run_now(mirror)
    warehouse.query(f"UPDATE customers SET email = '{SECRET}' WHERE id = 2")
    warehouse.query("DELETE FROM orders WHERE id = 3")
    return mirror


def find_identity(workflow, table):
    return workflow.table_uses.get(name__endswith=table, is_read=False).identity


def send_alerts():
    while evaluate_ended_runs():
        pass
    route_incidents(timezone.now())


def list_events(channel):
    return [(one["event"], one["kind"]) for sent in channel.deliveries.all() for one in sent.events]


def add_channel(tenant, **rule):
    channel = Channel.objects.create(tenant=tenant, name="standby", medium="email")
    channel.rules.create(**rule)
    return channel


def test_values_show_only_to_those_who_may_view_objects(tampered, viewer, operator, outsider):
    run, table = verify(tampered), find_identity(tampered, "customers")
    pages = [f"/t/acme/runs/{run.pk}/", f"/t/acme/tables/{table}/"]
    calls = [f"runs/{run.pk}/verification/", f"tables/{table}/", f"tables/{table}/verifications/"]

    for member in viewer, operator:
        browser, api = client_for(member), make_client(member)
        for text in [browser.get(page).text for page in pages]:
            assert "<b>email</b> in 1 row" in text
            assert ("&lt;b&gt;eve@example.com" in text) == (member is operator)
        for text in [api.get(f"/api/v1/{call}").text for call in calls]:
            assert '"columns":{"email":1}' in text
            assert (SECRET in text) == (member is operator)
    assert SECRET not in read_log(run) + str(list(run.nodes.values()))
    assert {make_client(outsider).get(f"/api/v1/{call}").status_code for call in calls} == {404}


def test_a_table_says_when_it_was_last_proved_equal(acme, shop, warehouse, operator):
    mirror = apply(acme, ORDERS)
    run_now(mirror)
    table, api, browser = find_identity(mirror, "orders"), make_client(operator), client_for(operator)
    assert api.get(f"/api/v1/tables/{table}/").json()["differs"] is None
    assert browser.post("/t/acme/workflows/mirror/verify/").status_code == 302
    work_off()
    equal = api.get(f"/api/v1/tables/{table}/").json()
    warehouse.query("DELETE FROM orders WHERE id = 3")

    started = api.post(f"/api/v1/tables/{table}/verify/").json()
    work_off()

    later = api.get(f"/api/v1/tables/{table}/").json()
    assert (equal["differs"], later["differs"]) == (False, True)
    assert equal["verified_at"] == later["equal_at"] < later["verified_at"]
    report = api.get(f"/api/v1/runs/{started['id']}/verification/").json()
    assert [(one["table"], one["missing"]) for one in report["tables"]] == [("orders", 1)]
    assert b'towpath_tables_differing{tenant="acme"} 1.0' in render_metrics()

    repair = api.post("/api/v1/workflows/mirror/verify/", {"repair": True}, format="json").json()
    work_off()

    assert api.get(f"/api/v1/runs/{repair['id']}/verification/").json()["ok"]

    reset_workflow(member=command_line_member(acme), workflow=mirror, truncate=True)
    work_off()

    assert api.get(f"/api/v1/tables/{table}/").json()["differs"] is None
    assert "The last verification is outdated" in browser.get(f"/t/acme/tables/{table}/").text
    assert "Outdated" in browser.get("/t/acme/tables/").text


def test_one_alert_stays_open_until_a_verify_succeeds_and_one_until_all_is_equal(acme, tampered, shop):
    channel = add_channel(acme, kinds=["differences"])
    moved = shop.path.rename(shop.path.with_suffix(".old"))
    shop.path.mkdir()
    assert verify(tampered).status == "failed"
    send_alerts()
    assert Incident.objects.get(closed_at=None).kind == "verify_failed"

    shop.path.rmdir()
    moved.rename(shop.path)
    verify(tampered)
    send_alerts()
    assert Incident.objects.get(closed_at=None).reason == (
        "Rows differ from the source in customers, orders: 1 missing, 1 different."
    )

    verify(tampered, repair=True, tables=["orders"])
    send_alerts()
    assert (
        Incident.objects.get(closed_at=None).reason
        == "Rows differ from the source in customers: 1 different."
    )

    verify(tampered, repair=True, tables=["customers"])
    send_alerts()
    assert list_events(channel) == [("opened", "differences"), ("recovered", "differences")]


def test_losses_reach_every_rule_and_other_schema_changes_only_rules_that_ask(acme, mirror, shop, viewer):
    everything, asking = add_channel(acme), add_channel(acme, kinds=["schema_change"])
    run_now(mirror)
    shop.query("ALTER TABLE orders DROP COLUMN total")
    shop.query("ALTER TABLE orders ADD COLUMN note text")
    run_now(mirror)
    send_alerts()
    shop.query("DROP TABLE customers")
    run_now(mirror)
    send_alerts()

    assert list_events(everything) == [("opened", "schema_loss")] * 2
    assert list_events(asking) == [("opened", "schema_change")]
    assert Incident.objects.get(closed_at=None).can_be_dismissed
    table = find_identity(mirror, "orders")
    changes = make_client(viewer).get(f"/api/v1/tables/{table}/schema-changes/").json()["results"]
    assert {("column_lost", "total"), ("column_added", "note")} <= {
        (one["kind"], one["column"]) for one in changes
    }
    assert (
        "Schema changes"
        in client_for(viewer).get(f"/t/acme/tables/{find_identity(mirror, 'customers')}/").text
    )


def test_retention_removes_samples_and_keeps_the_run_that_an_alert_rests_on(tampered):
    found = verify(tampered, tables=["orders"])
    run_now(tampered)
    send_alerts()
    RunChange.objects.all().delete()
    Run.objects.update(finished_at=timezone.now() - timedelta(days=9))
    Tenant.objects.update(keep_runs_days=5, keep_rejects_days=5, retention_due_at=timezone.now())
    assert Verification.objects.get().samples

    work_on_retention()

    assert list(Verification.objects.values_list("run", "missing", "samples")) == [(found.pk, 1, "")]


def test_the_command_exits_with_1_until_the_differences_are_repaired(tampered, command, answered):
    found = command("verify mirror", expect=1)
    repaired = json.loads(command("verify mirror --repair --json"))

    assert ["orders", "3", "1", "0", "0"] in [line.split() for line in found.splitlines()]
    assert "Missing: id = 3" in found
    counts = [
        [one[name] for name in ("table", "rows", "missing", "extra", "different")]
        for one in repaired["tables"]
    ]
    assert counts == [["customers", 2, 0, 0, 0], ["orders", 3, 0, 0, 0]]
    assert (repaired["repair"]["inserted"], repaired["repair"]["updated"]) == (1, 1)
    again = command("verify mirror --repair")
    assert "There was nothing to repair." in again and "writes nothing" not in again

    undone = json.loads(command(f"undo {repaired['repair']['run']} --yes --json"))

    assert Verification.objects.outstanding().filter(run__caused_by=undone["id"]).count() == 2
