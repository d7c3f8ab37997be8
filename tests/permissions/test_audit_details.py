"""The audit trail says, in words, what each change replaced."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.alerts import services as alerts
from apps.ops.retention import set_retention
from apps.permissions import audit
from apps.permissions.audit_details import list_lines, summarise
from apps.permissions.members import act_as, remove_member, set_member
from apps.permissions.models import AuditEvent, WorkflowType
from apps.permissions.provision import change_tenant
from apps.permissions.roles import change_workflow_type, save_role
from apps.permissions.users import change_user
from apps.portal.web.layouts import add_page, change_page
from apps.runs.notes import set_note
from apps.signin.requirements import set_requirement
from apps.workflows.agents import save_agent
from apps.workflows.connections import add_connection, change_connection
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, apply
from tests.support.pages import add_run, client_for


def test_each_kind_of_change_gives_old_and_new_and_no_secret(acme, site_admin, viewer, prices):
    admin, run = act_as(site_admin, acme), add_run(prices, note="Late")

    def check(line):
        assert line in summarise(AuditEvent.objects.first().details).split("; ")

    set_member(member=admin, user=viewer.user, role="editor")
    check("Role: viewer → editor")
    change_user(by=site_admin, user=viewer.user, email="vi@example.com", is_active=False)
    check("Email: none → vi@example.com")
    check("Active: yes → no")
    remove_member(member=admin, user=viewer.user)
    check("Role: editor → none")
    save_role(member=admin, role=viewer.role, name="viewer", grants={"lake": ["view", "view_objects"]})
    check("Permissions (lake): view → view, view objects")
    check("Permissions (export): view → none")
    change_tenant(member=admin, name="Acme", time_zone="Europe/Paris", max_running_nodes=8)
    check("Time zone: UTC → Europe/Paris")
    set_requirement(member=admin, requirement="totp")
    check("Sign-in rule: any → totp")
    set_retention(member=admin, keep_logs_days=None)
    check("Days to keep logs: 400 → for ever")
    change_workflow_type(workflow_type=WorkflowType.objects.get(name="export"), description="Out")
    check("Description: Sends data out. → Out")
    for text in ("Here", "There"):
        save_agent(name="far", description=text)
    check("Description: Here → There")
    set_note(admin, run, "Seen")
    check("Note: Late → Seen")
    change_page(member=admin, slug=add_page(member=admin, title="Day").slug, title="Night")
    check("Title: Day → Night")
    apply(acme, LOAD_PRICES.replace("name: prices", "name: prices\n    type: export"))
    check("Version: 1 → 2")
    check("Type: lake → export")
    apply(acme, LOAD_PRICES.replace("name: prices", "name: rates\n    renamed_from: prices"))
    renamed = AuditEvent.objects.get(action="workflow.rename").details
    assert (renamed["to"], summarise(renamed)) == ("rates", "Name: prices → rates")
    hook = alerts.save_channel(actor=admin, name="ops", medium="slack", url="https://127.0.0.1/hush-a")
    alerts.save_channel(
        actor=admin, channel=hook, name="night", medium="slack", url="https://127.0.0.1/hush-b"
    )
    check("Name: ops → night")
    alerts.save_rule(
        actor=admin, channel=hook, kinds=["failed"], rule=alerts.save_rule(actor=admin, channel=hook)
    )
    check("Kinds: all → failed")
    url = "postgresql://etl@127.0.0.1:1/"
    shop = add_connection(member=admin, name="shop", url=f"{url}a", password="hush-c")
    change_connection(member=admin, connection=shop, url=f"{url}b".replace("etl", "etl:hush-d"))
    check(f"URL: {url}a → {url}b")
    check("Secrets replaced: password")

    assert "hush" not in str(list(AuditEvent.objects.values()))


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({}, ""),
        ({"fields": ["password"], "site_admin": False}, "Changed: password; Site admin: no"),
        ({"roles": None}, "Roles: every role"),
        ({"name": "Acme", "zone": "UTC", "cap": 8}, "Max running nodes: 8; Name: Acme; Time zone: UTC"),
        ({"change": {"operation": "drop"}, "rows": 0}, "Change (operation): drop; Rows: 0"),
    ],
)
def test_an_entry_without_old_values_reads_well(stored, words):
    assert summarise(stored) == words


def test_the_page_the_export_and_the_api_give_the_details_whole_and_as_text(tenant_admin):
    long = "<b>=1+1</b>" + " and so on" * 40
    audit.record(tenant_admin, "run.note", "run 1", note=long, before={"note": "Late"})
    client, api, query = client_for(tenant_admin), make_client(tenant_admin), "action=run.note"

    page = client.get(f"/t/acme/audit/?{query}").text
    file = client.post("/t/acme/audit/export/", {"format": "csv", "query": query}).getvalue().decode()
    [entry] = api.get(f"/api/v1/audit/?{query}").json()["results"]
    [exported] = json.loads(api.get(f"/api/v1/audit/export.json?{query}").getvalue())

    assert f"<del>Late</del> → <ins>&lt;b&gt;=1+1&lt;/b&gt;{' and so on' * 40}</ins>" in page
    [row] = csv.DictReader(file.splitlines())
    assert row["Details"] == entry["summary"] == exported["summary"] == f"Note: Late → {long}"
    assert entry["details"] == exported["details"] == {"note": long, "before": {"note": "Late"}}


def test_search_finds_an_entry_by_the_labels_that_it_shows(tenant_admin):
    audit.record(tenant_admin, "connection.add", "added", via="ssh://me@gate")
    audit.record(tenant_admin, "connection.change", "removed", before={"via": "ssh://me@gate"})
    audit.record(tenant_admin, "connection.add", "direct", url="postgresql://etl@db/shop")

    found = make_client(tenant_admin).get("/api/v1/audit/?q=bastion").json()["results"]

    assert [one["subject"] for one in found] == ["removed", "added"]


SETTINGS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["x", "y", 2, True, ["x", "y"]]))


@settings(max_examples=40)
@given(SETTINGS, SETTINGS)
def test_the_lines_that_show_a_change_are_those_of_the_values_that_differ(old, new):
    lines = list_lines(json.loads(json.dumps(audit.compare(old, new))))

    assert {line.label.lower() for line in lines} == old.keys() | new.keys()
    changed = {line.label.lower() for line in lines if line.old is not None}
    assert changed == {key for key in old | new if old.get(key) != new.get(key)}
    assert all(line.old != line.new for line in lines)
