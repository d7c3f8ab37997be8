"""A suspended tenant starts nothing and sends nothing, and Resume says what it missed."""

import random
from datetime import timedelta

import psycopg
import pytest
from django.utils import timezone

from apps.alerts.delivery import find_due
from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.incidents import open_incident
from apps.alerts.models import Channel, Delivery, Incident, Watch
from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant
from apps.core.errors import Refused
from apps.engine.worker import handlers
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.start import start_run
from apps.execution.backfills.service import retry_backfill
from apps.execution.triggers.schedule import find_seconds_to_next_slot, fire_schedules
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.rpc import ask
from apps.locks.models import Lock
from apps.ops.retention import work_on_retention
from apps.ops.tenants.deletion import watch_suspended_tenants
from apps.ops.tenants.suspension import resume_tenant, suspend_tenant
from apps.permissions.invitations import invite
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Schedule
from tests.support.api import make_client, make_site_client
from tests.support.backfills import Daily, finish
from tests.support.cast import apply, connect, reload
from tests.support.openlineage import make_event, send
from tests.support.pages import add_run, add_workflow, client_for
from tests.support.races import held, in_background, on_postgresql, wait_until_blocked
from tests.support.running import start, wait_until_ended, work_off
from tests.support.slots import add_subscription, sweep_alerts
from tests.support.waiting import wait_for

SCHEDULED = """
    name: %s
    schedule: {every: %s, enabled: true}
    steps: [{id: tidy, sql: {connection: warehouse, run: "SELECT 1%s"}}]
"""
LISTENING = """
    name: pushed
    listener: true
    steps:
      - id: load
        copy:
          from: {connection: request, path: body.csv}
          to: {connection: warehouse, table: pushed, mode: replace}
"""


def push(client, body):
    return client.post("/api/v1/workflows/pushed/listener/", body, content_type="text/csv")


def rewind(workflow, slots):
    """Make a schedule's next slot one that passed this many slots ago, and return it."""
    schedule = Schedule.objects.get(workflow=workflow)
    interval = schedule.spec.find_next_slot(schedule.next_slot, workflow.tenant.zone) - schedule.next_slot
    Schedule.objects.filter(pk=schedule.pk).update(next_slot=schedule.next_slot - slots * interval)
    return schedule.next_slot - slots * interval


def test_nothing_starts_by_any_route(acme, prices, tenant_admin, site_admin, command):
    failed = add_run(prices, "failed")
    rewind(apply(acme, SCHEDULED % ("daily", "1d", "")), 3)
    rewind(apply(acme, SCHEDULED % ("stream", "5s", "")), 3)
    apply(acme, LISTENING)
    stale = command_line_member(reload(acme))  # as a request that began before the suspension has it

    assert "Runs told to stop: 0" in command("tenant suspend acme")

    member = command_line_member(reload(acme))
    for attempt in (
        lambda: start_run(member=stale, workflow=prices),
        lambda: start_run(member=stale, workflow=prices, scope="test"),
        lambda: restart_run(member=stale, run=failed),
        lambda: reset_workflow(member=stale, workflow=prices),
        lambda: ask(member, Connection.objects.get(name="warehouse"), handlers.describe),
        lambda: send(member, make_event("job")),
        lambda: invite(member=member, email="ana@example.com", role="viewer"),
    ):
        with pytest.raises(Refused, match="acme is suspended"):
            attempt()
    assert "acme is suspended" in command("run prices --tenant acme", expect=1)
    page = client_for(site_admin).post("/t/acme/workflows/prices/run/", follow=True)
    assert "The tenant acme is suspended" in page.text
    assert (fire_schedules(), find_seconds_to_next_slot()) == (False, None)
    assert list(Run.objects.all()) == [failed]
    assert "already suspended" in command("tenant suspend acme")
    assert acme.audit_events.filter(action="tenant.suspend").count() == 1


def test_members_are_told_outsiders_are_not_and_site_admins_can_look(
    acme, prices, viewer, outsider, site_admin, command
):
    token, console = make_client(viewer), client_for(site_admin)
    assert "Nothing starts" in console.get(f"/admin/tenants/{acme.pk}/suspend/").text
    assert "Suspended" in console.post(f"/admin/tenants/{acme.pk}/suspend/", follow=True).text

    page, answer = client_for(viewer).get("/t/acme/"), token.get("/api/v1/workflows/")
    assert (page.status_code, "Acme is suspended" in page.text, "prices" in page.text) == (403, True, False)
    assert (answer.status_code, answer.json()["code"]) == (403, "tenant_suspended")
    assert client_for(outsider).get("/t/acme/").status_code == 404
    assert client_for(outsider).get("/t/globex/").status_code == 200
    seen = console.get("/t/acme/").text
    assert ("prices" in seen, "only site admins can open" in seen) == (True, True)
    assert "suspended" in command("tenant list")

    assert "No slot was missed" in console.post(f"/admin/tenants/{acme.pk}/resume/", follow=True).text
    assert token.get("/api/v1/workflows/").status_code == 200
    assert list(acme.audit_events.values_list("action", "actor")[:2]) == [
        ("tenant.resume", "site-admin"),
        ("tenant.suspend", "site-admin"),
    ]


def test_accepted_bodies_are_kept_and_named_on_resume(transactional_db, acme, warehouse, operator, command):
    apply(acme, LISTENING)
    client = make_client(operator)
    first, second = (Run.objects.get(pk=push(client, body).json()["id"]) for body in ("n\n1\n", "n\n2\n"))
    assert second.follows == first

    assert suspend_tenant(tenant=acme) == 2
    assert push(client, "n\n3\n").status_code == 403
    assert ({run.status for run in Run.objects.all()}, claim_node("default")) == ({"cancelled"}, None)

    assert f"a listener accepted: {first.pk}, {second.pk}." in command("tenant resume acme")
    for run, rows in (first, [(1,)]), (second, [(2,)]):
        restart_run(member=operator, run=run)
        work_off()
        assert warehouse.query("SELECT n FROM pushed") == rows


def test_a_back_fill_stops_and_can_be_resumed(transactional_db, acme, inbox, warehouse, site_admin):
    daily = Daily(acme, inbox, warehouse)
    backfill = daily.start(1, 3)
    work_on(claim_node("default"))  # The first day's rows land, and its second step is queued.

    suspend_tenant(tenant=acme)
    finish()
    with pytest.raises(Refused, match="suspended"):
        daily.start(4, 5)
    answer = make_site_client(site_admin).post("/api/v1/site/tenants/acme/resume/").json()
    assert answer["stopped_backfills"] == [backfill.pk]
    finish()
    assert daily.loaded == [1]

    retry_backfill(member=daily.member, backfill=backfill, resume=True)
    finish()
    assert (daily.loaded, len(warehouse.query("SELECT * FROM noted"))) == ([1, 2, 3], 3)


def test_a_running_step_is_rolled_back_and_its_table_goes_to_another_tenant(
    transactional_db, acme, globex, postgres_url
):
    source = "name: load\nsteps: [{id: add, sql: {connection: dw, writes: [sales], run: '%s'}}]"
    for tenant in acme, globex:
        connect(tenant, "dw", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as target:
        target.execute("CREATE TABLE sales (n integer)")
        slow = start(apply(acme, source % "INSERT INTO sales VALUES (1); SELECT pg_sleep(300)"))
        working = in_background(work_off)
        sleeping = (
            "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
        )
        wait_for(lambda: target.execute(sleeping).fetchone())
        queued, other = start(slow.workflow), start(apply(globex, source % "INSERT INTO sales VALUES (2)"))
        work_off()
        assert Lock.objects.filter(state="waiting").count() == 2

        suspend_tenant(tenant=acme)
        working.result(60)

        assert [wait_until_ended(run).status for run in (slow, queued, other)] == ["cancelled"] * 2 + [
            "success"
        ]
        assert (target.execute("SELECT n FROM sales").fetchall(), Lock.objects.count()) == ([(2,)], 0)


def test_the_scheduler_stops_what_an_interrupted_suspension_left(acme, prices, django_assert_num_queries):
    run = start(prices)
    with django_assert_num_queries(1):
        watch_suspended_tenants()
    Tenant.objects.update(suspended_at=timezone.now())

    assert claim_node("default") is None
    watch_suspended_tenants()
    assert reload(run).status == "cancelled"


@on_postgresql
def test_a_start_that_waited_for_the_suspension_is_refused(transactional_db, acme, prices):
    with held(lambda: lock_tenant(acme.pk), lambda: suspend_tenant(tenant=reload(acme))):
        starting = in_background(start, prices)
        wait_until_blocked()
    with pytest.raises(Refused, match="suspended"):
        starting.result(60)


def test_resume_starts_nothing_and_records_the_days_that_a_dated_workflow_missed(acme, warehouse):
    plain = apply(acme, SCHEDULED % ("plain", "1d", ""))
    dated = apply(acme, SCHEDULED % ("dated", "1d", ", :run_date"))
    suspend_tenant(tenant=acme)
    _, first = rewind(plain, 5), rewind(dated, 5)
    rewind(apply(acme, SCHEDULED % ("stream", "1s", "")), 10**6)

    result = resume_tenant(tenant=acme)

    by_name = {one.workflow: one for one in result.missed}
    assert (by_name["plain"].count >= 5, by_name["stream"].count) == (True, None)
    assert "back-fill those days" in result.notes[0]
    assert "stream missed over 1,000 slots" in acme.audit_events.get(action="tenant.resume").details["missed"]
    days = [(first + timedelta(days=day)).date() for day in range(by_name["dated"].count)]
    found = Run.objects.order_by("pk").values_list("workflow", "status", "for_date")
    assert list(found) == [(dated.pk, "skipped", day) for day in days]
    assert not Schedule.objects.filter(next_slot__lte=acme.resumed_at).exists()


def test_resume_counts_exactly_the_slots_that_passed(acme, warehouse):
    chance = random.Random(7)
    for every, seconds in ("90m", 5400), ("7h", 25_200), ("2d", 172_800), ("45s", 45):
        workflow = apply(acme, SCHEDULED % ("timed", every, ""))
        suspend_tenant(tenant=acme)
        first = rewind(workflow, chance.randint(1, 900))

        [missed] = resume_tenant(tenant=acme).missed

        count = (acme.resumed_at - first) // timedelta(seconds=seconds) + 1
        assert (missed.first, missed.count) == (first, count)
        assert Schedule.objects.get().next_slot == first + timedelta(seconds=count * seconds)


def test_no_alert_is_sent_except_to_the_site_about_a_slot(acme, warehouse):
    own, site = (Channel.objects.create(tenant=one, name="all", medium="email") for one in (acme, None))
    for channel in own, site:
        channel.rules.create()
    late, hourly, now = (
        apply(acme, SCHEDULED % ("late", "1h", "")),
        add_workflow(acme, "hourly"),
        timezone.now(),
    )
    for hours in range(24 * 9, 0, -1):
        ended = add_run(
            hourly, finished_at=now - timedelta(hours=hours), started_at=now - timedelta(hours=hours)
        )
    Run.objects.update(trigger="api")
    Watch.objects.create(workflow=hourly, judged_until=ended.finished_at, look_at=now)
    unsent = own.deliveries.create(created_at=now, due_at=now, attempts=1)
    suspend_tenant(tenant=acme)
    rewind(late, 5)
    open_incident(hourly, "failed", "It failed just before.", now)
    add_subscription(late, retained=9 * 10**9, measured_at=now + timedelta(days=1))

    evaluate_ended_runs()
    sweep_alerts(later=timedelta(hours=5))

    assert sorted(Incident.objects.values_list("kind", flat=True)) == ["failed", "retained_wal"]
    due = find_due(now + timedelta(days=1))
    assert [(one.channel, [event["kind"] for event in one.events]) for one in due] == [
        (site, ["retained_wal"])
    ]

    # The silence counts from Resume, and what was held back goes out.
    resume_tenant(tenant=acme)
    Tenant.objects.update(resumed_at=now + timedelta(hours=5))
    Schedule.objects.update(next_slot=None)
    sweep_alerts(later=timedelta(hours=6))
    assert unsent in find_due(now + timedelta(days=1))
    assert [event["kind"] for event in Delivery.objects.filter(channel=own)[0].events] == ["failed"]
    sweep_alerts(later=timedelta(hours=8))
    assert Incident.objects.filter(kind="missing").exists()


def test_retention_pauses_and_catches_up_a_day_after_resume(acme, prices):
    long_ago = timezone.now() - timedelta(days=500)
    old, latest = (add_run(prices, finished_at=long_ago) for _ in range(2))

    suspend_tenant(tenant=acme)
    work_on_retention()
    resume_tenant(tenant=acme)
    work_on_retention()
    assert list(Run.objects.all()) == [latest, old]
    assert reload(acme).retention_due_at == acme.resumed_at + timedelta(hours=24)

    Tenant.objects.update(retention_due_at=timezone.now())
    work_on_retention()
    assert list(Run.objects.all()) == [latest]
