"""What the locks in the portal's database promise, with a connection for each party."""

import json
from datetime import timedelta
from functools import partial

import pytest
from django.db import connection, transaction
from django.utils import timezone

from apps.core.db.locks import lock_run, lock_tenant
from apps.core.errors import Refused
from apps.engine.job import Table
from apps.execution import scheduler
from apps.execution.actions.delete import erase_idle_runs
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.stop import request_stop, stop_run
from apps.execution.actions.test_run import start_test_run
from apps.execution.orchestration import planning_pass
from apps.execution.orchestration.advance import finish_node
from apps.execution.orchestration.finish import Outcome
from apps.execution.restores.detection import check_for_restore
from apps.execution.worker.claims import reload_held
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import sweep_leases
from apps.execution.worker.table_locks import MustWait, take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Schedule, Version, Workflow
from tests.support.cast import apply, connect, reload
from tests.support.races import ask, held, in_background, on_postgresql, race, wait_until_blocked
from tests.support.running import list_statuses, make_heartbeat, start, work_off
from tests.support.waiting import wait_for

pytestmark = [on_postgresql, pytest.mark.django_db(transaction=True)]

ROUNDS = 10


@pytest.fixture(autouse=True)
def databases(acme, globex, tmp_path):
    check_for_restore()  # A new site records where its database is, which locks all of it once.
    for tenant in (acme, globex):
        connect(tenant, "db", f"sqlite:///{tmp_path}/{tenant.slug}.db")


@pytest.fixture(autouse=True)
def no_deadlock(databases):
    count = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    before = ask(count)
    yield
    assert ask(count) == before


def define(tenant, name="flow", needs=None, **keys):
    """A workflow of trivial steps, each with the steps that it needs."""
    sql = {"connection": "db", "run": "SELECT 1"}
    steps = [{"id": step, "sql": sql, "needs": before} for step, before in (needs or {"a": []}).items()]
    return apply(tenant, json.dumps({"name": name, "steps": steps, **keys}))


def claim(run=None):
    return claim_node("default", run=run)


def begin(workflow):
    return claim(start(workflow))


def succeed(node):
    with lock_run(node.tenant_id, node.run_id) as now:
        finish_node(reload_held(node), Outcome("success"), now)


def request(node, *names):
    try:
        take_locks(node, [Table(name, name) for name in names])
    except MustWait:
        return False
    return True


def renew_and_finish(node):
    """As a step does that takes long enough for its heartbeat to save a line."""
    heartbeat = make_heartbeat(node)
    heartbeat.monitor.log("still here")
    heartbeat.start()
    wait_for(lambda: reload(node).lease_until > node.lease_until and node.log.exists())
    heartbeat.end()
    work_on(node)
    return reload(node.run).status


def test_a_locked_tenant_delays_nothing_of_another(acme, globex):
    waiting, flow = start(define(acme)), define(globex)

    def lock_its_row():
        Tenant.objects.filter(pk=acme.pk).update(name="Acme Ltd")

    def work():
        start(flow)
        return renew_and_finish(claim())

    with held(partial(lock_tenant, acme.pk), lock_its_row):
        assert in_background(work).result(30) == "success"
        assert list_statuses(waiting) == {"a": "queued"}
    assert claim().run == waiting


def test_a_claim_does_not_wait_for_whoever_saves_the_tenants_workflows(acme):
    run = start(define(acme))

    with held(transaction.atomic, lambda: Tenant.objects.select_for_update().get(pk=acme.pk)):
        assert in_background(claim).result(30).run == run


def test_a_locked_run_delays_no_other_run_of_its_tenant(acme):
    flow = define(acme)
    locked, other = start(flow), start(flow)

    def lock_its_rows():
        Run.objects.filter(pk=locked.pk).update(note="busy")
        locked.nodes.update(label="busy")

    with held(partial(lock_run, acme.pk, locked.pk), lock_its_rows):
        assert in_background(lambda: renew_and_finish(claim())).result(30) == "success"
    assert (reload(other).status, reload(locked).status) == ("success", "queued")


def test_a_step_keeps_its_lease_and_hears_of_stop_while_its_own_tenant_is_locked(acme):
    node = begin(define(acme))
    heartbeat = make_heartbeat(node)
    heartbeat.monitor.log("not saved yet")

    with held(partial(lock_tenant, acme.pk)):
        heartbeat.start()
        wait_for(lambda: reload(node).lease_until > node.lease_until)
        Node.objects.filter(pk=node.pk).update(status="stopping")
        wait_for(heartbeat.monitor.stopped.is_set)
        assert not node.log.exists()
    wait_for(node.log.exists)
    heartbeat.end()


def test_a_locked_tenant_delays_no_other_tenants_schedule_or_recovery(acme, globex):
    lost = [begin(define(tenant, "lost")) for tenant in (acme, globex)]
    flows = [define(tenant, schedule={"every": "1h"}) for tenant in (acme, globex)]
    past = timezone.now() - timedelta(seconds=1)
    Schedule.objects.update(next_slot=past)
    Node.objects.update(lease_until=past)

    with held(partial(lock_tenant, acme.pk)):
        in_background(scheduler.tick).result(30)
        assert [flow.runs.count() for flow in flows] == [0, 1]
        assert [reload(node).status for node in lost] == ["running", "error"]
    scheduler.tick()

    assert [flow.runs.count() for flow in flows] == [1, 1]
    assert reload(lost[0]).status == "error"


def test_racing_claimers_never_pass_the_cap(acme):
    Tenant.objects.update(max_running_nodes=3)
    start(define(acme, needs={f"s{at}": [] for at in range(3 * ROUNDS)}))

    for _ in range(ROUNDS):
        claimed = [node for node in race(*[claim] * 6) if node]
        assert len({node.pk for node in claimed}) == len(claimed) == 3
        for node in claimed:
            succeed(node)


def test_two_siblings_that_end_together_create_one_successor(acme):
    flow = define(acme, needs={"a": [], "b": [], "c": ["a", "b"]})

    for _ in range(ROUNDS):
        run = start(flow)
        race(partial(succeed, claim(run)), partial(succeed, claim(run)))
        assert list(run.nodes.filter(step="c").values_list("status", flat=True)) == ["queued"]
        succeed(claim(run))


def test_table_requests_in_opposite_order_neither_deadlock_nor_both_win(acme, globex):
    flows = define(acme), define(globex)
    names = [f"t{at}" for at in range(8)]

    for _ in range(ROUNDS):
        nodes = [begin(flow) for flow in flows]
        granted = race(partial(request, nodes[0], *names), partial(request, nodes[1], *names[::-1]))
        assert sorted(granted) == [False, True]
        succeed(nodes[granted.index(True)])
        second = claim()
        assert request(second, *names)
        succeed(second)
    assert not Lock.objects.exists()


@pytest.mark.parametrize("last_to_commit", ["release", "request"])
def test_a_release_that_races_a_request_wakes_the_waiter(acme, globex, last_to_commit):
    holder, waiter = begin(define(acme)), begin(define(globex))
    request(holder, "t")
    first, last = partial(succeed, holder), partial(request, waiter, "t")
    if last_to_commit == "release":
        first, last = last, first

    with held(transaction.atomic, last):
        first()
        assert reload(waiter).status != "queued"

    assert reload(waiter).status == "queued"
    assert request(claim(), "t")


def test_the_scheduler_does_what_a_process_that_died_after_its_commit_left_undone(acme, globex):
    holder, waiter = begin(flow := define(acme)), begin(define(globex))
    follower = start(flow, follows_id=holder.run_id)
    assert request(holder, "t") and not request(waiter, "t")
    with transaction.atomic():
        succeed(holder)
        connection.run_on_commit.clear()
    assert (reload(waiter).status, list_statuses(follower)) == ("waiting", {})

    scheduler.tick()

    assert (reload(waiter).status, list_statuses(follower)) == ("queued", {"a": "queued"})


@pytest.mark.parametrize("tables", ["ab", "ba"])
def test_the_scheduler_wakes_a_node_only_when_it_is_first_at_all_its_tables(acme, tables):
    flow = define(acme)
    *holders, waiter = (begin(flow) for _ in range(3))
    assert all(map(request, holders, tables)) and not request(waiter, *tables)

    for holder, status in zip(holders, ["waiting", "queued"], strict=True):
        holder.locks.all().delete()
        scheduler.tick()
        assert reload(waiter).status == status


def test_stop_does_not_miss_a_claim_that_is_under_way(acme, operator):
    run = start(define(acme))

    # A claim that has written the node, and nothing else yet.
    taken = {"status": "running", "ready_at": None, "lease_until": timezone.now() + timedelta(minutes=1)}
    with held(transaction.atomic, lambda: run.nodes.update(**taken)):
        stopping = in_background(lambda: stop_run(member=operator, run=run))
        wait_until_blocked()
    stopping.result(30)

    assert (reload(run).status, list_statuses(run)) == ("stopping", {"a": "stopping"})


def test_a_step_that_begins_as_its_lease_is_swept_is_not_taken_for_harmless(acme):
    node = begin(define(acme))
    Node.objects.update(lease_until=timezone.now() - timedelta(seconds=1))

    with held(transaction.atomic, partial(take_locks, node, [])):
        sweep = in_background(sweep_leases)
        wait_until_blocked()
    sweep.result(30)

    assert reload(node).lost_at and node.run.nodes.count() == 1


@pytest.mark.parametrize("first", ["reset", "call"])
def test_of_a_reset_and_a_nested_call_that_race_one_is_admitted(acme, orders, first):
    steps = [
        {"id": "a", "sql": {"connection": "db", "run": "SELECT 1"}},
        {"id": "call", "workflow": {"name": orders.name}},
    ]
    node = begin(apply(acme, json.dumps({"name": "caller", "steps": steps})))

    def reset():
        try:
            return reset_workflow(member=command_line_member(acme), workflow=orders)
        except Refused:
            return None

    moves = {"reset": reset, "call": partial(succeed, node)}
    with held(transaction.atomic, moves.pop(first)):
        second = in_background(*moves.values())
        wait_until_blocked()
    second.result(30)

    admitted = {"reset": orders.runs.exists(), "call": node.run.nodes.get(step="call").is_active}
    assert [name for name, is_admitted in admitted.items() if is_admitted] == [first]


def test_a_run_that_cannot_be_planned_ends_alone(acme, globex):
    chain = {"a": [], "b": ["a"]}
    broken, *sound = (start(define(*one, needs=chain)) for one in [(acme, "broken"), (acme,), (globex,)])
    Version.objects.filter(pk=broken.version_id).update(source="name: broken\nsteps: nonsense")

    race(work_off, work_off, work_off)

    assert (reload(broken).status, reload(broken).error_code) == ("error", "invalid_definition")
    assert [reload(run).status for run in sound] == ["success", "success"]


def test_a_locked_run_row_delays_no_claim_and_the_run_still_shows_its_start(acme):
    """Renaming a workflow holds the rows of its runs, without their locks, until `apply` has ended."""
    run = start(define(acme))

    with held(transaction.atomic, lambda: Run.objects.update(workflow_name="renamed")):
        node = in_background(claim).result(30)
    work_on(node)

    assert (reload(run).status, reload(run).started_at) == ("success", node.started_at)


def test_a_locked_run_row_delays_no_other_tenants_recovery(acme, globex):
    lost = [begin(define(tenant)) for tenant in (acme, globex)]
    Node.objects.update(lease_until=timezone.now() - timedelta(seconds=1))

    with held(transaction.atomic, lambda: Run.objects.filter(tenant=acme).update(workflow_name="renamed")):
        sweep_leases()

    assert [reload(node).status for node in lost] == ["running", "error"]


def test_only_one_worker_takes_a_paused_loop_at_a_time(acme, monkeypatch):
    """Otherwise every free worker would queue for the run's lock, whatever the tenant's cap."""
    monkeypatch.setattr(planning_pass, "NODES_PER_PASS", 2)
    step = {"id": "a", "if": "1 > 2", "sql": {"connection": "db", "run": "SELECT 1"}}
    group = {"id": "all", "for_each": {"items": [1, 2, 3]}, "steps": [step]}
    run = start(apply(acme, json.dumps({"name": "flow", "steps": [group]})))

    loop = claim()
    assert loop.is_paused and claim() is None
    assert reload(loop).is_paused

    work_on(loop)
    work_off()
    assert reload(run).status == "success"


def test_a_follower_outlives_the_old_no_work_run_that_it_waited_for(acme):
    ahead = start(flow := define(acme))
    follower = start(flow, follows_id=ahead.pk)
    ahead.nodes.all().delete()
    Run.objects.filter(pk=ahead.pk).update(status="no_work", finished_at=timezone.now() - timedelta(days=1))

    with lock_tenant(acme.pk) as now:
        erase_idle_runs(flow, now)
    scheduler.tick()

    assert list_statuses(follower) == {"a": "queued"}


def test_a_stopped_restart_stays_resolved_by_a_later_success(acme):
    run = start(define(acme))
    Run.objects.update(is_unresolved=True)

    with lock_run(acme.pk, run.pk) as now:
        run = reload(run)
        in_background(lambda: Run.objects.update(is_unresolved=False)).result(30)
        request_stop(run, now, "Stopped.")

    assert (reload(run).status, reload(run).is_unresolved) == ("cancelled", False)


def test_a_rename_does_not_deadlock_with_a_start_that_deletes_old_runs(acme):
    old = start(flow := define(acme))
    old.nodes.all().delete()
    Run.objects.update(status="no_work", finished_at=timezone.now() - timedelta(days=1))

    with lock_tenant(acme.pk) as now:
        Workflow.objects.update(checked_at=now)
        rename = in_background(lambda: define(acme, "renamed", renamed_from="flow"))
        wait_until_blocked()
        erase_idle_runs(flow, now)

    assert rename.result(30).pk == flow.pk


def test_a_test_run_is_started_again_after_a_deadlock(acme, editor):
    flow, failed = define(acme), []

    def deadlock_once(execute, sql, parameters, *rest):
        if connection.in_atomic_block and not failed:
            failed.append(sql)
            sql, parameters = "DO $$ BEGIN RAISE deadlock_detected; END $$", None
        return execute(sql, parameters, *rest)

    with connection.execute_wrapper(deadlock_once):
        run = start_test_run(member=editor, workflow=flow, source=flow.version.source)

    assert failed and list(flow.runs.all()) == [run]


def test_a_step_can_lock_a_thousand_tables(acme):
    node = begin(define(acme))

    assert request(node, *(f"t{at}" for at in range(1000)))
