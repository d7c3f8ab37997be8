"""A real agent is killed, frozen or cut off, before and after its step commits."""

import os
import signal

import pytest

from apps.execution.actions.stop import stop_run
from apps.nodes.models import Node
from tests.support.remote_agent import list_steps
from tests.support.running import read_log, start, wait_until_ended
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)


def cut_off(relay):
    relay.stall()
    relay.cut()


def mend(relay):
    relay.restore()
    relay.cut()


@pytest.mark.parametrize(("fault", "has_committed"), [("killed", True), ("frozen", False), ("cut off", True)])
def test_no_row_is_lost_or_doubled(
    start_agent, add_writer, depot, relay, expire_leases, fault, has_committed
):
    run = start(add_writer("once"))
    agent = start_agent(url=relay.url)
    session = depot.wait_for_session()
    cut_off(relay)
    if has_committed:
        depot.open_gate()
        wait_for(depot.list_writers)

    if fault == "killed":
        agent.popen.kill()
        wait_for(lambda: not agent.members(), what="the step's process to die with the agent")
    elif fault == "frozen":
        agent.signal(signal.SIGSTOP)
    wait_for(lambda: expire_leases() or Node.objects.exclude(lost_at=None).exists())
    if fault == "cut off":
        mend(relay)
    else:
        start_agent()
    if not has_committed:
        depot.wait_for_session(other_than=[session])
        depot.open_gate()
    run = wait_until_ended(run)
    if fault == "frozen":
        mend(relay)
        agent.signal(signal.SIGCONT)
    if fault != "killed":
        assert agent.stop() == 0  # which waits for the old attempt

    assert (run.status, depot.list_writers()) == ("success", ["once"]), run.error
    assert ("The step had committed." in read_log(run)) == has_committed
    assert "Traceback" not in agent.output


def test_lost_replies_and_a_short_outage_cost_no_attempt(start_agent, add_writer, depot, relay):
    workflow = add_writer("once")
    agent = start_agent("--allow-address", "127.0.0.1", url=relay.url)

    relay.stall_at(b'"claims":[{')
    run = start(workflow)
    assert relay.is_stalled.wait(30)
    mend(relay)
    depot.wait_for_session()
    cut_off(relay)
    depot.open_gate()
    wait_for(depot.list_writers)
    wait_for(lambda: relay.cut() or "out of reach" in agent.output)
    mend(relay)

    assert (wait_until_ended(run).status, depot.list_writers()) == ("success", ["once"])
    assert run.nodes.count() == 1
    wait_for(lambda: "The portal accepts the agent" in agent.output)
    assert agent.output.count("WARNING") == 2


def test_a_step_whose_process_dies_is_recovered_at_once_and_harms_no_other(
    start_agent, add_writer, depot, pin, settings, tmp_path
):
    settings.TOWPATH_LEASE_SECONDS = 600
    writer, reader = (
        add_writer("once"),
        pin("other", "sql: {connection: depot, run: SELECT pg_advisory_xact_lock_shared(7)}"),
    )
    agent, run = start_agent(), start(writer)
    session = depot.wait_for_session()
    [victim], [scratch] = list_steps(agent), (tmp_path / "agent" / "tmp").iterdir()
    other = start(reader)
    others_session = depot.wait_for_session(other_than=[session])

    os.kill(victim, signal.SIGKILL)

    depot.wait_for_session(other_than=[session, others_session])
    depot.open_gate()
    assert [wait_until_ended(one).status for one in (run, other)] == ["success", "success"]
    assert (depot.list_writers(), other.nodes.count()) == (["once"], 1)
    assert "killed by signal 9" in read_log(run)
    assert not scratch.exists()


# No step heeds Stop, and a task hangs before its heartbeat starts, with its alarm brought forward.
FAULTY = """
import signal, time
from apps.engine.monitor import Monitor
from apps.ops.agent import tasks

def run_order(order, *rest, run=tasks.run_order):
    if order.work.kind == "task":
        signal.alarm(0) and signal.alarm(1)
        time.sleep(600)
    return run(order, *rest)

Monitor.stop, tasks.run_order = lambda self: None, run_order
"""


def test_a_step_that_ignores_stop_or_hangs_loses_its_process_and_commits_nothing(
    start_agent, add_writer, depot, editor, settings, pin
):
    run = start(add_writer("never"))
    settings.TOWPATH_LEASE_SECONDS = 2  # No scheduler runs, so it only sets the agent's patience.
    agent = start_agent(patch=FAULTY)
    depot.wait_for_session()
    [stuck] = list_steps(agent)

    assert wait_until_ended(stop_run(member=editor, run=run)).status == "cancelled"

    assert (depot.list_writers(), depot.list_sessions("advisory")) == ([], [])
    wait_for(lambda: stuck not in agent.members())

    hung = start(pin("hung", "task: {name: wait, arguments: {seconds: 0}}"))
    wait_for(lambda: "process hung, so the agent ended it" in read_log(hung))
    assert agent.stop() == 0
