from datetime import timedelta

import pytest
from django.apps import apps
from django.db.models import F, Sum
from django.utils import timezone

from apps.alerts import periodic
from apps.alerts.incidents import open_incident
from apps.alerts.models import Channel, Delivery, Incident, Rule
from apps.execution.actions.delete import QUIET_POLLS_AT_ONCE
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.verify import start_verify
from apps.execution.triggers import schedule as scheduling
from apps.execution.worker.foreground import run_in_foreground
from apps.monitoring.models import Rollup, Share
from apps.monitoring.rollups import rebuild, update_rollups
from apps.nodes.models import Node
from apps.ops.retention import work_on_retention
from apps.permissions.members import command_line_member
from apps.runs.latest import find_latest_runs
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Agent, Schedule
from tests.alerts.conftest import tick
from tests.support.after import add, list_starts, on_table
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.pages import client_for
from tests.support.programs import free_port
from tests.support.running import run_now, start, work_off

STREAM = """
    name: mirror
    schedule: {every: 2s, enabled: true}
    steps:
      - id: shop
        replicate: {from: {connection: shop}, to: {connection: warehouse}, changes: log}
      - id: report
        sql: {connection: warehouse, run: SELECT count(*) FROM orders}
"""


@pytest.fixture
def stream(acme, shop, warehouse, monkeypatch):
    monkeypatch.setattr(periodic, "_wake_worker", lambda task, max_waiting: None)
    return apply(acme, STREAM)


@pytest.fixture
def fire(monkeypatch):
    """Return a function that makes the schedule due, and returns the run that this adds, if any."""

    def fire(at=None):
        at, last = at or timezone.now(), Run.objects.first()
        monkeypatch.setattr(scheduling, "database_now", lambda: at)
        Schedule.objects.filter(inputs=None).update(next_slot=at)
        scheduling.fire_schedules()
        return Run.objects.filter(pk__gt=last.pk if last else 0).first()

    return fire


@pytest.fixture
def poll(fire):
    def poll(at=None):
        run = fire(at)
        work_off(), tick(), update_rollups()
        return run and reload(run)

    return poll


def count_all_rows():
    return {model._meta.label: model._base_manager.count() for model in apps.get_models()}


def age_runs(**length):
    Run.objects.update(finished_at=F("finished_at") - timedelta(**length))


def test_actions_queue_behind_a_poll_and_quiet_polls_leave_nothing(acme, stream, warehouse, fire, poll):
    member = command_line_member(acme)
    first = poll()

    active = fire()
    assert find_latest_runs(member, [stream])[stream.pk].run == first
    assert fire() is None
    assert Schedule.objects.get().next_slot - scheduling.database_now() < timedelta(seconds=1)
    assert fire(timezone.now() + timedelta(minutes=1)) is None
    assert find_latest_runs(member, [stream])[stream.pk].run == active
    reset, manual = reset_workflow(member=member, workflow=stream, truncate=True), start(stream)
    assert (reset.follows, manual.follows) == (active, reset)
    work_off()
    assert [reload(run).status for run in (active, reset, manual)] == ["no_work", "success", "success"]
    assert warehouse.query("SELECT count(*) FROM orders") == [(3,)]
    start_verify(member=member, workflow=stream)
    Run.objects.filter(pk=manual.pk).update(status="warning")

    poll(), poll()
    before = count_all_rows()
    assert {poll().status for _ in range(QUIET_POLLS_AT_ONCE)} == {"no_work"}
    assert count_all_rows() == before
    assert not Run.objects.filter(status="skipped").exists()
    assert not Incident.objects.exists()


def test_a_poll_starts_what_waits_for_the_tables_that_it_changed(acme, stream, shop, poll, unhurried):
    poll()
    waiting = [add(acme, f"on-{name}", on_table(name)) for name in ("orders", "customers")]
    waiting.append(add(acme, "on-mirror", "workflows: [mirror]"))
    shop.execute("DELETE FROM orders WHERE id = 1")
    changed, _ = poll(), poll()

    assert [[run.causes for run in list_starts(one)] for one in waiting] == [
        [[changed.pk]],
        [],
        [[changed.pk]],
    ]


def test_routine_runs_are_hidden_and_then_removed(acme, stream, shop, tenant_admin, poll):
    def change(sql):
        shop.execute(sql)
        return poll()

    def list_ids(query=""):
        return [
            run["id"] for run in make_client(tenant_admin).get(f"/api/v1/runs/?{query}").json()["results"]
        ]

    first, customer = poll(), change("UPDATE customers SET email = NULL")
    altered = change("ALTER TABLE orders ADD note text; UPDATE orders SET note = 'new'")
    *plain, warned, redone, last = (change("UPDATE orders SET total = total + 1") for _ in range(5))
    everything = [run.pk for run in (last, redone, warned, *reversed(plain), altered, customer, first)]
    restart_run(member=tenant_admin, run=redone, node=redone.nodes.get(path="report"))
    work_off(), tick(), update_rollups()
    for key, run in enumerate((warned, last), 1):  # An alert names only the later one.
        Run.objects.filter(pk=run.pk).update(work_key=key)
        open_incident(stream, "check_warning", "A check warned.", timezone.now(), reload(run))

    assert list_ids() == [redone.pk, altered.pk, first.pk]
    assert list_ids("routine=true") == list_ids("workflow=mirror") == everything
    page, link = client_for(tenant_admin), f"/runs/{plain[0].pk}/"
    assert link not in page.get("/t/acme/runs/").text
    assert link in page.get("/t/acme/runs/?routine=1").text

    def apply_retention():
        Tenant.objects.update(retention_due_at=timezone.now() - timedelta(days=1))
        work_on_retention()

    Share.objects.update(quarter=1)
    apply_retention()
    assert list_ids("routine=true") == everything
    age_runs(minutes=61)
    apply_retention()
    assert list_ids("routine=true") == [pk for pk in everything if pk not in {run.pk for run in plain}]
    assert Share.objects.count() == 7
    rebuild()
    assert Rollup.objects.aggregate(rows=Sum("loaded")) == {"rows": 5 + 2 + 3 + 5 * 3}


def test_a_failing_stream_backs_off_and_flapping_is_one_incident(acme, stream, shop, poll):
    channel = Channel.objects.create(tenant=acme, name="ops", medium="email", recipients=["ops@example.com"])
    Rule.objects.create(channel=channel)

    def list_events():
        return [event["event"] for one in Delivery.objects.order_by("pk") for event in one.events]

    def switch_source(port):
        acme.connections.filter(name="shop").update(port=port)

    poll()
    switch_source(free_port())
    run, waits = poll(), []
    for _ in range(6):
        assert poll(run.finished_at) is None
        waits.append((Schedule.objects.get().next_slot - run.finished_at).total_seconds())
        age_runs(seconds=waits[-1])
        run = poll()
    assert waits == [2, 4, 8, 16, 30, 30]
    assert Run.objects.filter(status="failed", is_routine=False).count() == 1

    for port, status in ((shop.info.port, "success"), (free_port(), "failed"), (shop.info.port, "success")):
        switch_source(port), age_runs(seconds=30)
        assert poll().status == status
    assert poll().status == "no_work"
    assert list_events() == ["opened"]

    age_runs(minutes=5)
    assert poll().status == "no_work"
    assert list_events() == ["opened", "recovered"]


def test_a_refused_stream_records_one_skipped_run(acme, stream, fire):
    agent = Agent.objects.create(name="depot")
    agent.tenants.add(acme)
    apply(acme, f"{STREAM}    agent: depot")
    agent.tenants.clear()

    assert fire().status == "skipped"
    assert fire() is None


def test_polls_put_off_a_table_that_failed_slowly(acme, stream, shop, poll):
    shop.execute("CREATE TABLE notes (id int PRIMARY KEY, text text); INSERT INTO notes VALUES (1, 'x')")
    apply(acme, STREAM.replace("log}", "log, tables: {notes: {cast: {text: integer}}}}"))

    def poll_after(took):
        Node.objects.filter(label="public.notes").update(duration=took)
        shop.execute("UPDATE orders SET total = total + 1")
        run = poll()
        return run.error_code, run.failed, run.updated, run.is_routine, "Run Now" in run.error

    code = poll().error_code
    assert poll_after(timedelta()) == (code, 1, 3, True, False)
    assert poll_after(timedelta(minutes=1)) == poll_after(timedelta()) == (code, 0, 3, True, True)
    assert run_now(stream).failed == 1


def test_a_command_stops_a_poll_that_no_worker_is_left_to_finish(stream, fire):
    left = fire()

    run = run_in_foreground(start(stream, foreground=True))

    assert (reload(left).status, run.status, run.loaded) == ("cancelled", "success", 5)
