from collections import Counter
from datetime import timedelta
from unittest.mock import Mock
from uuid import uuid4

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.agents.processes import MAX_PROCESSES
from apps.connections.calls import Call
from apps.core.db.locks import Busy
from apps.engine.secret_store import SecretStore
from apps.engine.worker import handlers, wire
from apps.engine.worker.requests import Reply, Request, answer_request
from apps.execution.agents import Reporter
from apps.execution.models import ProcessHeartbeat, RpcRequest
from apps.execution.scheduler import resend_wakeups
from apps.execution.worker import queue
from apps.execution.worker.rpc import tell
from apps.nodes.models import Node
from apps.tenants.models import Tenant
from apps.workflows.agents import save_agent
from tests.agents.caller import Caller, pin, refusal
from tests.support.cast import apply, connect, reload
from tests.support.races import on_postgresql, race
from tests.support.running import start


@pytest.fixture
def shared(depot, acme, globex, tmp_path):
    """The agent is open to globex too."""
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/globex.db")
    save_agent(name="depot", tenants=[acme, globex])


def count_by_tenant(claims):
    return Counter(Node.objects.get(pk=one.node).tenant.slug for one in claims)


def test_an_idle_poll_makes_two_queries_and_writes_only_when_its_heartbeat_is_due(depot):
    depot.poll()
    ProcessHeartbeat.objects.update(seen_at=timezone.now() + timedelta(hours=1))

    with CaptureQueriesContext(connection) as queries:
        assert depot.poll() == wire.Work("depot", 0.5)

    assert len(queries) == 2
    ProcessHeartbeat.objects.update(seen_at=(earlier := timezone.now() - timedelta(seconds=6)))
    depot.poll()
    assert ProcessHeartbeat.objects.get().seen_at == reload(depot.agent).seen_at > earlier


def test_a_poll_gets_only_its_agent_s_nodes_and_no_more_than_it_has_room_for(depot, acme):
    Caller("other", acme)
    start(pin(acme, "other", "theirs")), start(pin(acme, "default", "local"))
    run = start(pin(acme, steps=3))

    assert [len(depot.poll(free_slots=slots).claims) for slots in (0, 2, 9, 9)] == [0, 2, 1, 0]
    assert set(Node.objects.filter(status="running")) == set(run.nodes.all())


def test_tenants_take_turns_within_their_caps(depot, shared, acme, globex):
    Tenant.objects.filter(pk=acme.pk).update(max_running_nodes=3)
    start(pin(acme, steps=6)), start(pin(globex, steps=6))

    assert count_by_tenant(depot.poll(free_slots=4).claims) == {"acme": 2, "globex": 2}
    assert count_by_tenant(depot.poll(free_slots=4).claims) == {"acme": 1, "globex": 3}


def test_a_spare_slot_is_for_a_tenant_that_has_nothing_running(depot, shared, acme, globex):
    start(pin(acme, steps=3))
    depot.claim()
    start(pin(globex, steps=3))

    assert count_by_tenant(depot.poll(free_slots=0, free_spare_slots=4).claims) == {"globex": 1}


@on_postgresql
def test_processes_that_poll_at_once_share_no_node_and_keep_to_the_cap(transactional_db, depot, acme):
    Tenant.objects.filter(pk=acme.pk).update(max_running_nodes=5)
    start(pin(acme, steps=8))

    works = [*race(*(Caller("depot").poll for _ in range(3))), depot.poll(free_slots=8)]

    nodes = [claim.node for work in works for claim in work.claims]
    assert len(nodes) == len(set(nodes)) == 5


def test_a_claim_whose_reply_was_lost_is_replaced_at_the_next_poll(depot, acme):
    start(pin(acme, steps=3))
    kept, lost, twin = depot.claim(), depot.claim(), Caller("depot")  # with the same host name and pid
    twins = twin.claim()

    (again,) = depot.poll(holding=[kept.id]).claims

    assert again.node == lost.node and again.id != lost.id
    assert set(Node.objects.values_list("claim", flat=True)) == {kept.id, again.id, twins.id}


def test_a_process_that_signs_off_gives_back_only_what_it_has_not_begun(depot, acme):
    run = start(pin(acme, steps=2))
    begun, _ = depot.poll().claims
    run.nodes.filter(pk=begun.node).update(has_begun=True)

    depot.post(wire.SIGN_OFF, depot.describe())

    assert list(run.nodes.values_list("status", flat=True)) == ["running", "queued"]
    assert not ProcessHeartbeat.objects.exists()


def test_an_agent_cannot_replace_other_heartbeats_or_pile_up_its_own(depot):
    Reporter("clock").report()
    scheduler = ProcessHeartbeat.objects.values().get()

    depot.poll(process=scheduler["id"])
    depot.post(wire.SIGN_OFF, depot.describe(process=scheduler["id"]))
    for _ in range(MAX_PROCESSES + 2):
        depot.poll(process=uuid4())

    assert ProcessHeartbeat.objects.values().get(agent="") == scheduler
    assert ProcessHeartbeat.objects.filter(agent="depot").count() == MAX_PROCESSES


def test_an_agent_of_another_release_is_told_so_and_gets_no_work(depot, acme):
    run, ours = start(pin(acme)), wire.get_version()

    failure = refusal(depot.poll, version="99.0.1")

    assert failure.code == "wrong_version"
    assert f"It runs Towpath 99.0.1, and the portal runs {ours}. Install {ours}" in failure.detail
    assert reload(run).status == "queued"
    assert depot.poll(version=".".join([*ours.split(".")[:2], "99"])).claims


def test_no_broker_message_is_sent_for_a_remote_agent(
    depot, acme, monkeypatch, django_capture_on_commit_callbacks
):
    sent = []
    monkeypatch.setattr(queue, "send", lambda task, queue, *rest: sent.append(queue))
    save_agent(name="trusted", tenants=[acme])

    with django_capture_on_commit_callbacks(execute=True):
        for agent in "depot", "trusted":
            start(pin(acme, agent, agent))
            queue.wake_for_recovery(agent), queue.wake_for_request(agent)
        resend_wakeups()

    assert set(sent) == {"work.trusted", "settle.trusted"}


def test_the_portal_does_a_queue_step_itself(depot, acme):
    callee = pin(acme)
    run = start(
        apply(acme, "name: caller\nagent: depot\nsteps: [{id: a, workflow: {name: tidy, wait: false}}]")
    )

    (claim,) = depot.poll().claims

    assert reload(run).status == "success"
    assert Node.objects.get(pk=claim.node).run.workflow == callee


def test_the_portal_takes_a_paused_loop_further_itself(depot, acme, monkeypatch):
    monkeypatch.setattr("apps.execution.orchestration.planning_pass.NODES_PER_PASS", 2)
    step = "{id: a, if: 1 > 2, sql: {connection: warehouse, run: SELECT 1}}"
    loop = f"{{id: all, for_each: {{items: [1, 2, 3]}}, steps: [{step}]}}"
    run = start(apply(acme, f"name: flow\nagent: depot\nsteps: [{loop}]"))
    assert run.nodes.get(kind="loop").is_paused

    assert not depot.poll().claims

    assert reload(run).status == "success"


def test_a_withdrawn_tenant_s_run_is_failed_and_not_handed_out(depot, shared, acme, globex):
    withdrawn, other = start(pin(acme)), start(pin(globex))
    save_agent(name="depot", tenants=[globex])

    assert count_by_tenant(depot.poll().claims) == {"globex": 1}
    resend_wakeups()

    assert (reload(withdrawn).status, reload(withdrawn).error_code) == ("error", "agent_withdrawn")
    assert reload(other).status == "running"


@pytest.fixture
def question(depot, acme):
    """A connection's test, which the agent has been handed."""
    asked = {"connection": acme.connections.get(), "question": handlers.describe.__name__, "arguments": {}}
    RpcRequest.objects.create(tenant_id=acme.pk, agent="depot", **asked)
    assert not Caller("other", acme).poll().questions and not depot.poll(free_request_slots=0).questions
    (question,) = depot.poll().questions
    return question


def test_a_request_is_answered_only_by_the_agent_that_was_given_it(depot, question):
    answer = wire.encode(Reply, answer_request(wire.convert(Request, question.request)))
    other = Caller("other")

    for path in question.path, f"requests/{question.id}/calls/take_turn":
        assert refusal(other.post, path, answer).code == "not_found"
    assert refusal(depot.post, f"requests/{question.id}/calls/_find").code == "not_found"
    assert not RpcRequest.objects.get().reply
    depot.post(question.path, answer)

    assert "No file is there yet" in RpcRequest.objects.get().reply


def test_a_request_opens_nothing_once_its_tenant_is_withdrawn(depot, question):
    turn = wire.list_methods(SecretStore)["take_turn"].encode_arguments("warehouse", "0" * 64, "0" * 32)
    depot.post(f"requests/{question.id}/calls/take_turn", turn)

    depot.agent.tenants.clear()

    assert refusal(depot.post, f"requests/{question.id}/calls/take_turn", turn).code == "not_found"
    assert refusal(depot.post, question.path, b'{"error": "No."}').code == "not_found"


def test_a_request_whose_poll_got_no_reply_is_offered_again(depot, question):
    RpcRequest.objects.update(asked_at=timezone.now() + timedelta(minutes=1))  # however slow the test is
    assert not depot.poll().questions

    (again,) = depot.poll(holding=[]).questions
    depot.post(again.path, b'{"error": "No."}')

    assert "No." in RpcRequest.objects.get().reply
    assert not depot.poll(holding=[]).questions


def test_a_poll_that_fails_loses_no_request(depot, acme, monkeypatch):
    start(pin(acme))
    tell(Call(acme.connections.get(), handlers.describe), agent="depot")
    monkeypatch.setattr("apps.agents.poll.work_in_portal", Mock(side_effect=Busy))

    assert refusal(depot.poll).code == "unavailable"

    assert len(depot.poll().questions) == 1


def test_a_refused_answer_ends_the_wait_for_it(depot, question):
    assert refusal(depot.post, question.path, b'{"answer": 1}').code == "invalid"

    assert "The portal refused the answer of the agent depot" in RpcRequest.objects.get().reply
