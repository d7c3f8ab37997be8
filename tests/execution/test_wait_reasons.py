"""Why a run waits. The runs are real, and the workers are only heartbeats."""

import random
import time
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.alerts.models import Incident
from apps.alerts.overdue import check_overdue
from apps.engine.job import Table
from apps.execution.actions.reset import reset_workflow
from apps.execution.backfills.progress import explain_wait
from apps.execution.models import ProcessHeartbeat, SiteState
from apps.execution.wait_reasons import Audience, explain_run_waits
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.table_locks import MustWait, take_locks
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.agents import save_agent
from apps.workflows.models import Agent
from tests.permissions.test_hidden import join_as
from tests.support.api import make_client
from tests.support.backfills import Daily
from tests.support.cast import LOAD_PRICES, apply, connect
from tests.support.open_page import OpenPage
from tests.support.pages import add_workflow, client_for
from tests.support.running import run_now, start

ORDERS = [Table("orders", "main.orders")]


def add_process(kind="worker", agent="default", concurrency=4):
    seen = {"started_at": timezone.now(), "seen_at": timezone.now() + timedelta(hours=1)}
    ProcessHeartbeat.objects.create(
        id=uuid4(), kind=kind, agent=agent, pid=1, concurrency=concurrency, **seen
    )


def ask(run, reader=Audience.SITE):
    return explain_run_waits(reader, [run.pk])[run.pk]


def list_codes(run, reader=Audience.SITE):
    return [one.code for one in ask(run, reader)]


def ago(minutes):
    return timezone.now() - timedelta(minutes=minutes)


@pytest.fixture
def theirs(globex):
    connect(globex, "warehouse", "sqlite:////nowhere/theirs.db")
    return add_workflow(globex, "secret-payroll")


def test_pages_the_api_and_the_late_alert_say_that_there_is_no_worker(prices, viewer, site_admin):
    run = start(prices)
    Run.objects.update(queued_at=ago(20))
    check_overdue(timezone.now())

    reason = "The agent default has no worker."
    for path in f"runs/{run.pk}/", "runs/", "workflows/":
        assert reason in client_for(viewer).get(f"/t/acme/{path}").text
    assert reason in client_for(site_admin).get("/admin/runs/").text
    assert reason in Incident.objects.get().reason
    [listed] = make_client(viewer).get("/api/v1/runs/").json()["results"]
    assert listed["wait_reasons"] == make_client(viewer).get(f"/api/v1/runs/{run.pk}/").json()["wait_reasons"]
    [wait] = listed["wait_reasons"]
    assert (wait["code"], wait["reason"]) == ("no_worker", reason) and "`towpath worker`" in wait["advice"]


def test_an_open_list_notices_that_the_workers_have_gone(prices, viewer, monkeypatch):
    add_process()
    start(prices)
    page = OpenPage(client_for(viewer).get, "/t/acme/runs/")
    page.poll()

    ProcessHeartbeat.objects.all().delete()
    monkeypatch.setattr("apps.ui.live.polls.time", SimpleNamespace(time=lambda: time.time() + 20))

    assert "has no worker" in str([page.poll(), page.poll()])


def test_the_reason_follows_what_holds_the_run_back(acme, prices, theirs):
    add_process(concurrency=1)
    other, run = start(theirs), start(prices)
    run.nodes.update(ready_at=timezone.now())
    assert list_codes(run) == ["starting"]

    claim_node("default", run=other)
    assert (list_codes(run), list_codes(other)) == (["no_free_slot"], [])

    add_process()
    run.nodes.update(ready_at=ago(1))
    other.nodes.update(started_at=ago(-1))
    assert list_codes(run) == ["no_free_slot"]  # The workers are getting through a backlog.
    other.nodes.update(started_at=ago(1))
    assert "`towpath beat`" in ask(run)[0].advice
    add_process("clock", "")
    assert "broker" in ask(run)[0].advice

    position = SiteState.objects.get().position
    SiteState.objects.update(position=position - 1)
    assert list_codes(run) == ["restored"]
    SiteState.objects.update(position=position)

    other.nodes.update(lease_until=ago(1))
    assert list_codes(other) == ["worker_lost"]
    ProcessHeartbeat.objects.filter(kind="worker").delete()
    assert list_codes(other) == ["no_worker", "worker_lost"]  # It takes a worker to find out the outcome.


def test_a_foreground_run_needs_no_worker_but_its_command(prices):
    run = start(prices, foreground=True)
    Run.objects.update(attended_until=ago(-9))
    assert list_codes(run) == ["starting"]

    Run.objects.update(attended_until=ago(1))
    assert "command that was carrying it out has stopped" in ask(run)[0].reason


def test_a_remote_agent_is_absent_since_its_last_call(acme, warehouse):
    save_agent(name="depot", tenants=[acme])
    Agent.objects.filter(name="depot").update(is_remote=True)
    run = start(
        apply(acme, "{name: a, agent: depot, steps: [{id: a, sql: {connection: warehouse, run: SELECT 1}}]}")
    )
    assert ask(run)[0].reason == "The agent depot has never contacted the portal."

    Agent.objects.update(seen_at="2024-03-01T02:30:00Z")
    assert ask(run)[0].reason.endswith("since 2024-03-01 02:30:00 UTC.")


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("        copy:", "        retries: 1\n        retry_delay: 1h\n        copy:", "retry"),
        ("    steps:", "    restart_count: 1\n    restart_delay: 1h\n    steps:", "retry"),
        ("path: prices.csv", "path: prices.csv, wait_for: 1h", "file"),
    ],
)
def test_a_delay_and_a_file_are_waits_too(acme, inbox, warehouse, old, new, code):
    add_process()
    run = run_now(apply(acme, LOAD_PRICES.replace(old, new)))
    assert list_codes(run)[-1:] == [code]


def test_a_run_names_the_one_ahead_only_to_those_who_may_see_it(acme, prices, inbox, warehouse, tenant_admin):
    daily = Daily(acme, inbox, warehouse)
    daily.start(1, 2)
    day = Run.objects.get()
    behind_day = start(daily.workflow)
    reset = reset_workflow(member=command_line_member(acme), workflow=prices)
    behind_reset = start(prices)

    assert (ask(behind_day)[0].code, ask(behind_day)[0].ahead) == ("backfill", day)
    assert ask(behind_reset)[0].reason == f"It is waiting for run {reset.pk}, which resets the workflow."
    limited = join_as(tenant_admin, {"lake": ["view", "run"]}, own_runs_only=True)
    for reader in limited, Audience.ANYONE:
        [wait] = ask(behind_reset, reader)
        assert (wait.reason, wait.ahead) == ("It is waiting for an earlier run to end.", None)


def test_a_backfills_open_page_says_why_its_day_waits(acme, inbox, warehouse, viewer, monkeypatch):
    add_process()
    backfill = Daily(acme, inbox, warehouse).start(1, 2)
    page = OpenPage(client_for(viewer).get, f"/t/acme/runs/backfills/{backfill.pk}/")
    page.poll()

    Tenant.objects.update(max_running_nodes=0)  # No watch sees this, as none sees another tenant's work.
    monkeypatch.setattr("apps.ui.live.polls.time", SimpleNamespace(time=lambda: time.time() + 20))

    assert f"Run {Run.objects.get().pk}: The tenant has reached its limit" in str([page.poll(), page.poll()])


def test_a_lock_tells_nothing_of_another_tenant_or_a_hidden_workflow(prices, theirs, viewer, tenant_admin):
    add_process()
    start(
        apply(
            theirs.tenant,
            "{name: secret, steps: [{id: a, sql: {connection: warehouse, run: DELETE FROM a}}]}",
        )
    )
    take_locks(claim_node("default"), ORDERS)
    run = start(prices)
    with pytest.raises(MustWait):
        take_locks(claim_node("default"), ORDERS)

    assert "main.orders. secret #" in ask(run)[0].reason
    for reader in viewer, Audience.ANYONE:
        [wait] = ask(run, reader)
        assert "has held it since" in wait.reason and "secret" not in wait.reason and wait.ahead is None

    run.nodes.update(nested_types="warehouse ")
    lake_only = join_as(tenant_admin, {"lake": ["view"]})
    assert (list_codes(run, lake_only), list_codes(run, viewer)) == (["nested"], ["lock"])


def test_days_that_take_turns_at_a_table_do_not_hold_up_their_back_fill(acme, inbox, warehouse):
    add_process()
    daily = Daily(acme, inbox, warehouse)
    backfill = daily.start(1, 2, parallel=2)
    take_locks(claim_node("default"), ORDERS)
    with pytest.raises(MustWait):
        take_locks(second := claim_node("default"), ORDERS)

    assert list(map(str, ask(second.run))) == ["The days of its back-fill take turns at main.orders."]
    assert explain_wait(daily.member, backfill) == ""


def test_many_runs_take_as_many_queries_as_one(prices, viewer):
    add_process()
    ids, counts = [start(prices).pk for _ in range(12)], []
    for some in ids[:1], ids[:1], ids:
        with CaptureQueriesContext(connection) as queries:
            assert len(explain_run_waits(viewer, some)) == len(some)
        counts.append(len(queries))
    assert counts[1] == counts[2]


def test_a_run_is_said_to_be_held_back_exactly_when_no_worker_could_claim_it(acme, prices, theirs):
    add_process(concurrency=100)
    chance, seen = random.Random(20), set()
    runs = [start(chance.choice([prices, theirs])) for _ in range(8)]
    claim_node("default")
    for _ in range(25):
        for tenant in acme, theirs.tenant:
            suspended_at = chance.choice([None, None, None, ago(1)])
            Tenant.objects.filter(pk=tenant.pk).update(
                max_running_nodes=chance.randint(1, 3), suspended_at=suspended_at
            )
        for node in Node.objects.all():
            state = chance.choice([(ago(0), None)] * 3 + [(ago(-9), None), (None, ago(-9))])
            status = "queued" if state[0] else "running"
            Node.objects.filter(pk=node.pk).update(status=status, ready_at=state[0], lease_until=state[1])
        found = explain_run_waits(Audience.SITE, [run.pk for run in runs])
        for run in Run.objects.filter(nodes__status="queued"):
            codes = {one.code for one in found[run.pk]} - {"starting", "stalled"}
            assert bool(claim_node("default", run=run)) != bool(codes)
            run.nodes.update(lease_until=None)
            seen |= codes
    assert seen == {"suspended", "tenant_limit", "retry"}
