"""The console's actions, through the site API."""

import csv
import io
from datetime import timedelta

from django.utils import timezone

from apps.alerts.models import Channel
from apps.cdc.models import Subscription
from apps.execution.agents import Reporter
from apps.execution.models import ProcessHeartbeat
from apps.exports.worker import work_on_exports
from apps.permissions.members import find_member
from apps.permissions.provision import create_user
from apps.runs.models import Run
from tests.exports.test_exports import read_sheet
from tests.support.api import make_client, make_site_client
from tests.support.cast import apply, reload
from tests.support.pages import add_node, add_run, client_for
from tests.support.running import start
from tests.support.site_api import SITE, list_api_entries, pick, read_all
from tests.support.slots import add_subscription


def test_runs_of_several_tenants_are_stopped_restarted_and_deleted(client, both):
    ids, ended = [start(workflow).pk for workflow in both], add_run(both[0])

    def act(verb, *more):
        return pick(client.post(f"{SITE}runs/{verb}/", {"ids": [*ids, *more]}).json()["results"], "done")

    assert act("stop", ended.pk, 999_999) == [True, True, False, False]
    assert pick(read_all(client, "runs/?status=cancelled&sort=tenant"), "tenant") == ["acme", "globex"]
    assert act("restart") == [True, True]
    assert act("delete") == [False, False]
    assert act("stop") == act("delete") == [True, True]
    assert list(Run.objects.all()) == [ended]
    assert list_api_entries() == [
        (tenant, f"run.{verb}")
        for verb in ("stop", "restart", "stop", "delete")
        for tenant in ("acme", "globex")
    ]


def test_a_run_is_as_in_its_tenants_api(client, both, site_admin):
    run = add_run(both[1], "failed", trace="Traceback")
    own = make_site_client(site_admin, "globex").get(f"/api/v1/runs/{run.pk}/").json()

    assert client.get(f"{SITE}runs/{run.pk}/").json() == {"tenant": "globex", **own}
    assert client.get(f"{SITE}runs/999999/").json()["detail"] == "There is no such thing on this site."


def test_an_export_covers_the_tenants_and_is_its_owners_alone(client, both, site_admin, acme):
    for workflow in both:
        add_run(workflow)

    text = client.get(f"{SITE}runs/export.csv?columns=tenant_slug,workflow&tenant=globex").getvalue().decode()
    assert list(csv.reader(io.StringIO(text.lstrip("\ufeff")))) == [
        ["tenant_slug", "workflow"],
        ["globex", "orders"],
    ]
    assert list_api_entries() == [("globex", "export")]

    url = client.get(f"{SITE}runs/export.xlsx?columns=tenant&sort=tenant")["Location"]
    work_on_exports()
    file = client.get(url).json()["file"]

    assert [list(row) for row in read_sheet(client.get(file).getvalue())] == [
        ["tenant"],
        ["Acme"],
        ["Globex"],
    ]
    other = create_user(username="other", password="-", site_admin=True)
    assert make_site_client(other).get(file).status_code == 404
    assert make_client(find_member(site_admin, acme)).get(file.replace("site/", "")).status_code == 404


def test_schedules_of_several_tenants_are_switched(client, both, acme, globex):
    source = (
        "{name: hourly, schedule: {every: 1h}, steps: [{id: a, sql: {connection: warehouse, run: SELECT 1}}]}"
    )
    for tenant in acme, globex:
        apply(tenant, source)
    ids = [*pick(read_all(client, "schedules/"), "id"), both[0].pk]

    response = client.post(f"{SITE}schedules/switch/", {"ids": ids, "enabled": True})

    assert pick(response.json()["results"], "done") == [True, True, False]
    assert pick(read_all(client, "schedules/?enabled=True"), "tenant") == ["acme", "globex"]


def test_an_agent_is_added_granted_and_removed(client, acme, globex):
    url = f"{SITE}agents/far/"

    assert client.post(f"{SITE}agents/", {"name": "far", "tenants": ["acme", "acne"]}).status_code == 400
    assert client.post(f"{SITE}agents/", {"name": "far", "tenants": ["acme"]}).status_code == 201
    assert client.post(f"{SITE}agents/", {"name": "far", "tenants": []}).status_code == 400
    assert client.patch(url, {"description": "Remote"}).json()["tenants"] == ["acme"]
    assert client.patch(url, {"tenants": ["globex", "acme"]}).json()["description"] == "Remote"
    assert client.patch(f"{SITE}agents/default/", {"tenants": ["acme"]}).status_code == 400
    (worker := Reporter("worker", agent="far", concurrency=3)).report()
    assert pick(read_all(client, "agents/"), "name", "tenants", "concurrency") == [
        ("default", None, 0),
        ("far", ["acme", "globex"], 3),
    ]
    assert client.delete(url).status_code == 409
    worker.sign_off()
    assert client.delete(url).status_code == 204

    assert [action for tenant, action in list_api_entries() if not tenant] == [
        *("agent.add", "agent.change", "agent.delete")
    ]
    assert [action for tenant, action in list_api_entries() if tenant == "acme"] == [
        *("agent.grant", "agent.withdraw")
    ]


def test_health_and_processes_show_a_lost_worker(client, both):
    client.post(f"{SITE}agents/", {"name": "far"})
    for kind, agent in ("clock", ""), ("worker", "default"), ("worker", "far"):
        Reporter(kind, agent=agent, concurrency=2).report()
    ProcessHeartbeat.objects.filter(agent="far").update(seen_at=timezone.now() - timedelta(hours=1))
    add_node(add_run(both[0], "queued"), "a", "queued", agent="far", ready_at=timezone.now() - timedelta(1))

    health = client.get(f"{SITE}health/").json()

    assert pick([health], "is_scheduler_running", "workers", "queued", "unserved_agents") == [
        (True, 1, 1, ["far"])
    ]
    assert pick(read_all(client, "processes/"), "kind", "is_answering") == [
        *(("scheduler", True), ("worker", True), ("worker", False))
    ]


def test_the_sites_channels_are_apart_from_a_tenants(client, acme, site_admin):
    theirs = Channel.objects.create(tenant=acme, name="theirs", medium="email")
    body = {"name": "on-call", "medium": "email", "recipients": ["ana@example.com"]}

    ours = client.post(f"{SITE}alert-channels/", body).json()["id"]

    assert client.post(f"{SITE}alert-rules/", {"channel": ours}).status_code == 201
    assert client.post(f"{SITE}alert-rules/", {"channel": theirs.pk}).status_code == 400
    assert client.delete(f"{SITE}alert-channels/{theirs.pk}/").status_code == 404
    assert pick(read_all(client, "alert-channels/"), "name") == ["on-call"]
    assert b"on-call" in client_for(site_admin).get("/admin/channels/").content
    assert list_api_entries() == [(None, "channel.save"), (None, "rule.save")]


def test_allowances_types_and_slots_are_changed_and_recorded(client, both):
    body = {"tenant": "globex", "kind": "folder", "value": "/srv/drop"}
    live, stray = add_subscription(both[0]), add_subscription(None, is_stray=True)

    allowance = client.post(f"{SITE}allowances/", body).json()
    client.delete(f"{SITE}allowances/{allowance['id']}/")
    client.post(f"{SITE}workflow-types/", {"name": "finance"})
    client.patch(f"{SITE}workflow-types/finance/", {"description": "Ledgers"})
    for slot in live, stray:
        client.post(f"{SITE}slots/{slot.pk}/forget/")

    assert (allowance["tenant"], read_all(client, "allowances/")) == ("globex", [])
    assert {"name": "finance", "description": "Ledgers"} in read_all(client, "workflow-types/")
    assert client.post(f"{SITE}workflow-types/", {"name": "finance"}).status_code == 400
    assert list(Subscription.objects.all()) == [reload(live)]
    assert [tenant for tenant, _ in list_api_entries()] == ["globex", "globex", None, None, None]
    assert pick(read_all(client, "audit/?channel=api&action=slot.forget"), "tenant", "actor") == [
        (None, "site-admin")
    ]
