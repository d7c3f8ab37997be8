"""A run or a schedule that cannot be planned, as after an upgrade, blocks no other."""

from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone

from apps.core.db.locks import lock_run
from apps.engine.job import Table
from apps.execution.actions.stop import stop_run
from apps.execution.models import Consumer
from apps.execution.orchestration.advance import error_boundary
from apps.execution.outbox import find_pending
from apps.execution.triggers.schedule import fire_schedules
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import sweep_leases
from apps.execution.worker.table_locks import take_locks
from apps.locks.models import Lock
from apps.monitoring.models import Share
from apps.monitoring.rollups import update_rollups
from apps.nodes.models import Node
from apps.runs.status import ACTIVE
from apps.workflows.models import Schedule, Version
from tests.support.cast import apply, reload
from tests.support.pages import add_run
from tests.support.running import run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def spoil(workflow):
    Version.objects.filter(workflow=workflow).update(source="name: broken")


def test_stop_ends_such_a_run(orders, operator):
    run = start(orders)
    spoil(orders)

    run = stop_run(member=operator, run=run)

    assert (run.status, run.error_code) == ("error", "invalid_definition")


def test_losing_its_worker_blocks_no_other_lost_run(orders, prices):
    spoiled, sound = start(orders), start(prices)
    take_locks(claim_node("default"), [Table("key", "orders")])
    claim_node("default")
    spoil(orders)
    Node.objects.update(lease_until=timezone.now() - timedelta(hours=1))

    sweep_leases()
    work_off()

    assert [reload(run).status for run in (spoiled, sound)] == ["error", "success"]
    assert Lock.objects.get().state == "unsettled"


def test_a_paused_loop_blocks_no_other_run(acme, prices):
    never = "{id: never, if: '1 > 2', sql: {connection: warehouse, run: SELECT 1}}"
    idle = f"{{id: each, for_each: 'range(300)', steps: [{never}]}}"
    looping = apply(acme, f"name: looping\nsteps: [{idle}]")
    spoiled, sound = start(looping), start(prices)
    assert spoiled.nodes.get(kind="loop").is_paused
    spoil(looping)

    work_off()

    assert (reload(spoiled).status, reload(spoiled).error_code) == ("error", "invalid_definition")
    assert reload(sound).status == "success"
    assert not Node.objects.filter(status__in=ACTIVE).exists()


def test_a_step_that_finds_its_definition_invalid_is_stored(orders):
    run = start(orders)
    spoil(orders)

    work_off()

    node = run.nodes.get()
    assert (reload(run).status, node.status, node.error_code) == ("error", "error", "invalid_definition")
    assert "Version 1 of orders is no longer valid" in node.error


def test_a_step_that_committed_keeps_its_success_when_the_next_cannot_be_planned(acme, prices):
    run = start(apply(acme, "name: outer\nsteps: [{id: inner, workflow: prices}]"))
    node = claim_node("default")
    assert node.spec.id == "load"  # The worker has read it, and only the planner finds it invalid.
    spoil(prices)

    work_on(node)

    assert (reload(run).status, reload(run).error_code) == ("error", "invalid_definition")
    assert (reload(node).status, reload(run).loaded, Lock.objects.count()) == ("success", 3, 0)


def test_the_run_ahead_of_such_a_run_succeeds(orders, prices):
    ahead = start(prices)
    behind = start(orders, follows_id=ahead.pk)
    spoil(orders)

    work_off()

    assert [reload(run).status for run in (ahead, behind)] == ["success", "error"]


def test_an_outage_while_planning_ends_no_run(prices):
    run = start(prices)

    with pytest.raises(OperationalError), lock_run(run.tenant_id, run.pk) as now, error_boundary(run.pk, now):
        raise OperationalError("server closed the connection")
    work_off()

    assert reload(run).status == "success"


def test_an_unreadable_schedule_blocks_no_other(acme, warehouse):
    steps = "steps: [{id: one, sql: {connection: warehouse, run: SELECT 1}}]"
    spoiled, sound = (
        apply(acme, f"name: {name}\nschedule: {{every: 1h, enabled: true}}\n{steps}") for name in "ab"
    )
    Schedule.objects.update(next_slot=timezone.now() - timedelta(minutes=1))
    Schedule.objects.filter(workflow=spoiled).update(rule={"every": "never"})

    fire_schedules()

    assert (spoiled.runs.get().status, sound.runs.get().status) == ("skipped", "queued")
    assert not Schedule.objects.filter(next_slot__lte=timezone.now()).exists()

    Schedule.objects.update(time_zone="Asia/Tokyo")
    fire_schedules()
    assert Schedule.objects.get(workflow=sound).time_zone == acme.time_zone


def test_a_run_that_cannot_be_counted_blocks_no_dashboard(orders, prices):
    _, sound = run_now(orders), run_now(prices)
    Version.objects.filter(workflow=orders).update(routes={"load": {"unknown": 1}})

    update_rollups()

    assert list(Share.objects.values_list("run_id", flat=True)) == [sound.pk]
    assert not find_pending(Consumer.ROLLUPS).exists()


def test_a_long_queue_of_such_runs_ends_to_the_last(orders):
    run = start(orders)
    for _ in range(300):
        run = add_run(orders, "queued", follows=run)
    spoil(orders)

    work_off()

    assert set(orders.runs.values_list("error_code", flat=True)) == {"invalid_definition"}


def test_a_step_does_not_keep_its_success_if_the_run_that_it_queued_is_rolled_back(acme, prices):
    outer = apply(acme, "name: outer\nsteps: [{id: next, workflow: {name: prices, wait: false}}]")
    run = start(apply(acme, "name: top\nsteps: [{id: inner, workflow: outer}]"))
    node = claim_node("default")
    assert node.spec.kind == "queue"
    spoil(outer)

    work_on(node)

    assert (reload(run).status, reload(node).status, prices.runs.count()) == ("error", "error", 0)


def test_its_probe_for_work_is_no_internal_error(orders, caplog):
    run_now(orders)
    run = start(orders)
    assert run.nodes.get().kind == "probe"
    spoil(orders)

    work_off()

    assert (reload(run).status, reload(run).error_code) == ("error", "invalid_definition")
    assert [one.message for one in caplog.records if one.levelname == "ERROR"] == []
