"""Each round of new data starts one run, whatever races, crashes or stands in the way."""

import random
from contextlib import suppress
from datetime import date, timedelta
from functools import partial

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.core.db.locks import lock_run
from apps.execution.actions.stop import stop_run
from apps.execution.models import Consumer, RpcRequest
from apps.execution.outbox import find_pending, publish_end
from apps.execution.restores.reconcile import reconcile
from apps.execution.triggers.after import arrivals
from apps.execution.triggers.after import start as starting
from apps.ops.tenants.suspension import resume_tenant, suspend_tenant
from apps.permissions.members import command_line_member
from apps.runs.backfills import Backfill
from apps.runs.models import Run
from apps.workflows.agents import save_agent
from apps.workflows.models import Arrival, Input, Schedule, Workflow
from apps.workflows.schedules import switch_schedule
from tests.support.after import add, deliver, list_starts, on_table, tick
from tests.support.openlineage import make_event, send
from tests.support.races import on_postgresql, race
from tests.support.running import Died

pytestmark = pytest.mark.usefixtures("unhurried")


@pytest.fixture
def abc(acme, warehouse):
    return add(acme, "a"), add(acme, "b"), add(acme, "c", "workflows: [a, b]")


def stop_all(workflow):
    for run in workflow.runs.active():
        stop_run(member=command_line_member(workflow.tenant), run=run)


def switch(workflow, enabled):
    switch_schedule(member=command_line_member(workflow.tenant), workflow=workflow, enabled=enabled)


def make_recheck_due():
    Schedule.objects.exclude(check_at=None).update(check_at=timezone.now() - timedelta(seconds=1))


def die(*arguments):
    raise Died


class Model:
    """What the docs promise, for one workflow that waits for two."""

    def __init__(self):
        self.ready, self.partial = {"a": set(), "b": set()}, {"a": set(), "b": set()}
        self.is_on, self.is_busy, self.starts = True, False, []

    def succeed(self, name, pk, is_new):
        done = {one for one in self.partial[name] if one <= pk}
        self.partial[name] -= done
        self.ready[name] |= done | ({pk} if is_new else set())

    def tick(self):
        if self.is_on and not self.is_busy and all(self.ready.values()) and not any(self.partial.values()):
            self.starts.append(sorted(self.ready["a"] | self.ready["b"]))
            self.ready, self.is_busy = {"a": set(), "b": set()}, True


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_events_gives_the_starts_of_the_model(abc, seed, monkeypatch):
    (*upstreams, c), model, chance = abc, Model(), random.Random(seed)
    for _ in range(120):
        upstream, is_new = chance.choice(upstreams), chance.random() < 0.7
        name = upstream.name
        match chance.choices(
            ["ok", "fail", "restart", "end", "switch", "crash", "tick"], [7, 2, 2, 3, 1, 1, 4]
        ):
            case ["ok"]:
                model.succeed(name, deliver(upstream, is_new=is_new).pk, is_new)
            case ["fail"]:
                run = deliver(upstream, "failed", is_new=is_new)
                model.partial[name] |= {run.pk} if is_new else set()
            case ["restart"] if model.partial[name]:
                pk = max(model.partial[name])
                Run.objects.filter(pk=pk).update(status="success")
                publish_end(pk, "success")
                model.succeed(name, pk, is_new=True)
            case ["end"]:
                stop_all(c)
                model.is_busy = False
            case ["switch"]:
                model.is_on = is_new
                switch(c, is_new)
            case ["crash"]:
                with monkeypatch.context() as patch, suppress(Died):
                    patch.setattr(starting, "drop_oldest", die)  # after the run is created
                    tick()
            case ["tick"]:
                model.tick()
                assert [run.causes for run in list_starts(c)] == model.starts
    assert len(model.starts) >= 3


@on_postgresql
def test_runs_that_end_together_under_several_schedulers_start_one_run(transactional_db, abc):
    a, b, c = abc

    def end(workflow):
        with lock_run(workflow.tenant_id, workflow.pk):
            run = deliver(workflow)
        tick()
        return run.pk

    for number in range(1, 6):
        stop_all(c)
        ended = race(partial(end, a), partial(end, b), tick, tick)[:2]
        race(
            tick, tick, partial(add, c.tenant, "c", f"workflows: {['b', 'a'] if number % 2 else ['a', 'b']}")
        )
        starts = list_starts(c)
        assert (len(starts), starts[-1].causes) == (number, sorted(ended))


def test_a_backlog_is_read_to_its_end_before_anything_starts(abc, monkeypatch):
    a, b, c = abc
    monkeypatch.setattr(arrivals, "BATCH_SIZE", 2)
    monkeypatch.setattr(arrivals, "MAX_KEPT", 3)
    tick()
    runs = [deliver(b), *(deliver(a) for _ in range(5))]

    assert list_starts(c) == list_starts(c) == []
    assert [run.causes for run in list_starts(c)] == [[runs[at].pk for at in (0, 3, 4, 5)]]
    assert Arrival.objects.count() == 4


def test_a_suspended_tenant_keeps_its_new_data_until_it_is_resumed(abc):
    a, b, c = abc
    deliver(a), deliver(b)
    suspend_tenant(tenant=c.tenant)
    assert list_starts(c) == []

    resume_tenant(tenant=c.tenant)
    assert len(list_starts(c)) == 1


def test_a_refused_start_is_reported_once_and_made_when_it_can_be(acme, warehouse):
    save_agent(name="depot", description="", tenants=[acme])
    a, c = add(acme, "a"), add(acme, "c", "workflows: [a]", more="agent: depot")
    save_agent(name="depot", description="", tenants=[])
    cause = deliver(a)
    tick(), tick(), make_recheck_due()
    [refused] = list_starts(c)
    assert (refused.status, refused.error_code) == ("error", "start_refused") and "depot" in refused.error

    save_agent(name="depot", description="", tenants=[acme])
    make_recheck_due()
    assert [(run.status, run.causes) for run in list_starts(c)[1:]] == [("queued", [cause.pk])]


def test_a_back_fill_starts_one_run_at_its_end_unless_the_workflow_reads_its_date(acme, warehouse):
    a, whole = add(acme, "a"), add(acme, "whole", "workflows: [a]")
    step = "{id: day, sql: {connection: warehouse, run: 'SELECT :day'}, with: {day: '{{ run.date }}'}}"
    daily, days = add(acme, "daily", "workflows: [a]", step), [date(2024, 1, 1), date(2024, 1, 2)]
    backfill = Backfill.objects.create(
        tenant=acme, workflow=a, type_id="lake", first_day=days[0], last_day=days[1], queued_at=timezone.now()
    )
    runs = [deliver(a, backfill=backfill, for_date=day).pk for day in days]
    assert list_starts(whole) == []

    Backfill.objects.update(finished_at=timezone.now())
    make_recheck_due()
    [run] = list_starts(whole)
    assert run.causes == runs and run.for_date > days[1]
    assert list_starts(daily) == []


def test_another_tool_s_job_counts_once_for_each_success(acme, warehouse, tenant_admin):
    send(tenant_admin, make_event("run-1", "START", name="spark"))
    c = add(acme, "c", f"workflows: [{Workflow.objects.get().name}]")
    send(tenant_admin, make_event("run-2", "FAIL", 1, name="spark"))
    assert list_starts(c) == []

    send(tenant_admin, make_event("run-1", "COMPLETE", 2, name="spark"))
    assert len(list_starts(c)) == 1

    stop_all(c)
    send(tenant_admin, make_event("run-1", "COMPLETE", 3, name="spark", rows=5))
    assert len(list_starts(c)) == 1


def test_a_start_that_was_due_in_a_backup_is_skipped(transactional_db, abc):
    a, b, c = abc
    deliver(a), deliver(b)

    assert any("acme/c" in note for note in reconcile())

    assert [run.status for run in list_starts(c)] == ["skipped"]


def test_a_database_that_does_not_answer_is_asked_less_and_less_often(acme, warehouse):
    add(acme, "c", on_table("orders"))
    tick(), make_recheck_due(), tick()
    assert RpcRequest.objects.count() == 1

    earlier = timezone.now() - timedelta(hours=1)
    Input.objects.update(created_at=earlier, asked_at=earlier)
    make_recheck_due(), tick()

    assert RpcRequest.objects.count() == 2
    assert Schedule.objects.get().check_at > timezone.now() + timedelta(minutes=50)


def test_with_nothing_to_do_each_task_makes_one_query(abc, globex):
    ours = deliver(abc[0])
    deliver(add(globex, "a", steps="{id: call, workflow: {name: a, wait: false}}"))
    assert [entry.run_id for entry in find_pending(Consumer.AFTER)] == [ours.pk]
    tick()
    with CaptureQueriesContext(connection) as queries:
        tick()
    assert len(queries) == 2
