"""The lists of every tenant's rows."""

import json
import re
from datetime import timedelta

import pytest
from click.testing import CliRunner
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.alerts.incidents import open_incident
from apps.alerts.models import Channel
from apps.connections.models import Allowance
from apps.execution.agents import Reporter
from apps.locks.models import Lock
from apps.ops.cli import main
from apps.permissions.provision import create_tenant
from apps.permissions.tokens import create_site_token
from apps.workflows.agents import save_agent
from tests.portal.access_table import SITE_API
from tests.support.cast import apply, connect, join
from tests.support.pages import add_node, add_run, add_workflow
from tests.support.running import run_now
from tests.support.site_api import SITE, pick, read_all
from tests.support.slots import add_subscription

LISTS = [route for method, route, *_ in SITE_API if method == "GET" and re.fullmatch(r"[\w-]+/", route)]
LISTS.remove("search/")  # It needs words to look for.
OF_TENANTS = [
    *("members", "connections", "allowances", "workflows", "status", "schedules", "runs", "nodes"),
    *("tasks", "locks", "lags", "slots", "alerts", "audit"),
]
SCHEDULED = "{name: orders, schedule: {every: 1h}, steps: [{id: a, sql: {connection: warehouse, run: %s}}]}"


@pytest.fixture
def add_tenant(db, tmp_path, site_admin):
    """Add a tenant with a row in every list."""

    def add(slug):
        tenant, now = create_tenant(slug=slug), timezone.now()
        join(tenant, f"{slug}-admin", "admin")
        connect(tenant, "warehouse", f"sqlite:///{tmp_path}/{slug}.db")
        Allowance.objects.create(tenant=tenant, kind="folder", value=f"/srv/{slug}")
        workflow = apply(tenant, SCHEDULED % "SELECT 1")
        open_incident(workflow, "failed", "It failed.", now, add_run(workflow, "failed", is_unresolved=True))
        run = add_run(workflow, "running", agent="default")
        for state in "held", "waiting":
            node = add_node(run, state, "running", lease_until=now + timedelta(hours=1), worker="host-1")
            Lock.objects.create(node=node, key=slug, label="stock", state=state, requested_at=now)
        add_subscription(workflow)
        add_subscription(None, is_stray=True, tenant_slug=slug)
        save_agent(name=slug, tenants=[tenant])
        Reporter("worker", agent=slug, concurrency=2).report()
        create_site_token(user=site_admin)
        channel = Channel.objects.create(name=slug, medium="email")
        channel.rules.create()
        channel.deliveries.create(subject=slug, created_at=now)

    return add


def test_a_list_makes_as_many_queries_for_three_tenants_as_for_one(client, add_tenant):
    def count_queries(route):
        with CaptureQueriesContext(connection) as queries:
            assert client.get(SITE + route).status_code == 200
        return len([one for one in queries if "permissions_token" not in one["sql"].partition(" SET ")[0]])

    counts = []
    for slugs in ["a"], ["b", "c"]:
        for slug in slugs:
            add_tenant(slug)
        counts.append({route: count_queries(route) for route in LISTS})

    assert counts[1] == counts[0]


def test_each_list_names_its_tenants_and_filters_by_them(client, add_tenant):
    add_tenant("a"), add_tenant("b")

    for things in OF_TENANTS:
        rows = read_all(client, f"{things}/")
        assert set(pick(rows, "tenant")) - {None} == {"a", "b"}, things
        assert pick(read_all(client, f"{things}/?limit=3"), "tenant") == pick(rows, "tenant"), things
        assert set(pick(read_all(client, f"{things}/?tenant=b"), "tenant")) == {"b"}, things
        assert client.get(f"{SITE}{things}/?tenat=b").json()["problems"][0]["field"] == "tenat", things

    assert pick(read_all(client, "tasks/?tenant=a"), "worker") == ["host-1"] * 2
    [wait] = filter(None, pick(read_all(client, "locks/?tenant=a"), "wait"))
    assert wait["holder"]["workflow"] == "orders"
    assert "pg_drop_replication_slot" in read_all(client, "slots/")[0]["drop_sql"]


@pytest.mark.parametrize("slug", ["", "acne", "a%00"])
def test_a_tenant_that_does_not_exist_is_not_taken_for_all_or_none(client, acme, slug):
    for route in "status/", "runs/", "runs/export.csv", "agents/default/runs/", "slots/":
        response = client.get(f"{SITE}{route}?tenant=acme&tenant={slug}")
        assert (response.status_code, "no tenant named" in response.json()["detail"]) == (400, True)


def test_a_deleted_tenants_slots_can_be_found(client, acme, unhurried):
    add_subscription(None, is_stray=True)
    assert client.post(f"{SITE}tenants/acme/delete/", {"slug": "acme"}).status_code == 204

    assert pick(read_all(client, "slots/?tenant=gone"), "tenant") == ["gone"]
    assert read_all(client, "slots/?tenant=acme") == []


def test_a_call_that_cannot_be_narrowed_to_a_tenant_is_refused(client, both):
    run = add_run(both[1], "failed")
    narrowed = {f"{things}/" for things in OF_TENANTS}

    for route in {*LISTS, f"runs/{run.pk}/"} - narrowed:
        response = client.get(f"{SITE}{route}?tenant=acme")
        assert (response.status_code, "tenant" in response.json()["detail"]) == (400, True), route
    assert client.post(f"{SITE}runs/delete/?tenant=acme", {"ids": [run.pk]}).status_code == 400
    assert both[1].runs.exists()


def test_what_was_meant_for_one_tenant_is_not_done_to_the_site(client, acme):
    channel = {"name": "theirs", "medium": "email", "recipients": ["ops@example.com"]}

    response = client.post(f"{SITE}alert-channels/", channel, headers={"Towpath-Tenant": "acme"})

    assert (response.status_code, "Leave out site/" in response.json()["detail"]) == (400, True)
    assert not Channel.objects.exists()


def test_false_narrows_a_list_as_true_does(client, both):
    join(both[0].tenant, "ada", "admin")
    workflows = [apply(one.tenant, SCHEDULED % "SELECT 1") for one in both]
    client.post(f"{SITE}schedules/switch/", {"ids": [workflows[0].pk], "enabled": True})

    for word, tenants, users in (
        ("true", ["acme"], ["site-admin"]),
        ("false", ["globex"], ["ada"]),
        ("", ["acme", "globex"], ["ada", "site-admin"]),
    ):
        assert pick(read_all(client, f"schedules/?enabled={word}"), "tenant") == tenants
        assert pick(read_all(client, f"users/?site_admin={word}"), "username") == users


def test_no_list_gives_a_secret(client, acme):
    connect(acme, "shop", "postgresql://etl:hunter2@127.0.0.1:1/shop")
    channel = {"name": "pager", "medium": "webhook", "url": "https://example.com/hunter2"}
    assert client.post(f"{SITE}alert-channels/", channel).status_code == 201

    assert [route for route in LISTS if b"hunter2" in client.get(SITE + route).content] == []


@pytest.fixture
def judged(transactional_db, both):
    """acme's orders are fine, globex's have failed, and each tenant has a workflow that never ran."""
    run_now(both[0])
    run_now(apply(both[1].tenant, SCHEDULED % "SELECT nothing"))
    for workflow in both:
        add_workflow(workflow.tenant, "idle")


def test_status_gives_the_commands_facts_under_any_filters(judged, client):
    printed = json.loads(CliRunner().invoke(main, "status --all-tenants --json").stdout)
    names = ("tenant", "workflow", "health", "reason")
    everything = sorted(pick(printed, *names))
    assert [row[2] for row in everything] == ["never_run", "ok", "never_run", "failing"]
    assert set(read_all(client, "status/")[0]) >= set(printed[0])

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(
        st.sets(st.sampled_from(["acme", "globex"])),
        st.sets(st.sampled_from(["ok", "failing", "stale", "never_run"])),
        st.booleans(),
        st.integers(1, 5),
    )
    def check(tenants, healths, unhealthy, limit):
        query = [*(f"tenant={one}" for one in tenants), *(f"health={one}" for one in healths)]
        rows = read_all(client, f"status/?unhealthy={unhealthy}&limit={limit}&{'&'.join(query)}")

        assert pick(rows, *names) == [
            row
            for row in everything
            if row[0] in (tenants or row)
            and row[2] in (healths or row)
            and (row[2] == "failing" or not unhealthy)
        ]

    check()


def test_monitoring_pages_every_tenants_lines(judged, client):
    rows = read_all(client, "monitoring/?by=workflow&failures=false&limit=1")

    assert ("globex", "orders", 1) in pick(rows, "tenant", "workflow", "failed_runs")
    assert ("acme", "orders", 0) in pick(rows, "tenant", "workflow", "failed_runs")
    assert rows == read_all(client, "monitoring/?by=workflow")
    assert client.get(f"{SITE}monitoring/").json()["total"]["failed_workflows"] == 1
    assert client.get(f"{SITE}monitoring/?perod=7d").status_code == 400
