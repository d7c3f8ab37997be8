"""Requests, recoveries and slot checks through a remote agent, which this process stands in for."""

import json
import tracemalloc
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest
from django.utils import timezone
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.cdc import guard
from apps.cdc.models import Subscription
from apps.cdc.services import release_for_reset, release_unneeded
from apps.connections.models import Connection
from apps.connections.services import add_connection
from apps.core import waiting_threads
from apps.core.errors import Refused
from apps.engine.errors import StepError
from apps.engine.worker import handlers, wire
from apps.engine.worker.requests import Reply, Request, answer_request, read_answer
from apps.execution.agents import remove_agent
from apps.execution.models import RpcRequest, UnsettledClaim
from apps.execution.restores.strays import adopt_strays
from apps.execution.restores.watermarks import refresh_watermarks
from apps.execution.worker import queue, rpc, rpc_remote
from apps.execution.worker.recovery import recover_lost_nodes, sweep_leases
from apps.execution.worker.rpc_previews import try_connection
from apps.execution.worker.rpc_remote import record_reply, take_request
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.ops.tenants.deletion import advance_deletion, delete_tenant
from apps.permissions.members import command_line_member
from apps.workflows.archive import archive_workflow
from apps.workflows.models import Agent
from tests.execution.cdc.conftest import STREAM
from tests.support.cast import apply, connect, reload
from tests.support.orders import LOAD_ORDERS
from tests.support.races import on_postgresql, race
from tests.support.running import lose_worker, run_now

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def depot(acme):
    agent = Agent.objects.create(name="depot", is_remote=True)
    agent.tenants.add(acme)
    return agent


def serve(agent="depot", answer=answer_request):
    """Answer all that waits, through the wire's encoding, and return the requests."""
    taken = []
    while request := take_request(agent):
        taken.append(wire.decode(Request, wire.encode(Request, request)))
        assert record_reply(agent, request.id, wire.decode(Reply, wire.encode(Reply, answer(taken[-1]))))
    assert not any(one.exists() for one in rpc_remote.list_waiting(agent, timezone.now()))
    return taken


def lose_on_depot(workflow, *, after_commit, is_given_up=False):
    run, node = lose_worker(workflow, after_commit=after_commit)
    Node.objects.update(agent="depot")
    if is_given_up:
        Node.objects.update(lost_at=timezone.now() - timedelta(hours=1))
        sweep_leases()
        assert reload(run).error_code == "outcome_unknown"
    return run, node


def test_a_command_asks_the_agent_and_sends_only_that_connections_secrets(acme, depot, monkeypatch, settings):
    settings.TOWPATH_PORTAL_URLS, seen = ["postgresql://portal:portal-secret@db/towpath"], []
    admin = command_line_member(acme)
    add_connection(member=admin, name="other", url="mysql://etl:other-secret@127.0.0.1/x")
    shop = add_connection(member=admin, name="shop", url="mysql://etl:own-secret@db.depot/x", agent="depot")
    says = Reply('{"answer": "MySQL 9", "log": null}')
    monkeypatch.setattr(queue, "wake_for_request", lambda agent: seen.extend(serve(agent, lambda one: says)))

    assert try_connection(member=admin, connection=shop)["answer"] == "MySQL 9"

    sent = wire.encode(Request, seen[0]).decode()
    assert [word for word in ("own-secret", "other-secret", "portal-secret") if word in sent] == [
        "own-secret"
    ]
    assert (seen[0].tenant, str(settings.TOWPATH_HOME) in sent) == ("acme", False)
    # A token that was renewed for it can be stored after the request has gone, and only by its agent.
    assert rpc_remote.find_token_store("depot", seen[0].id).connections == ["shop"]
    assert rpc_remote.find_token_store("yard", seen[0].id) is None

    says = Reply('{"answer": ["MySQL 9"], "log": null}')
    with pytest.raises(rpc.Unanswered, match="not of the expected form"):
        try_connection(member=admin, connection=shop)
    depot.tenants.clear()
    with pytest.raises(rpc.Unanswered, match="There is no agent `depot` for this tenant"):
        try_connection(member=admin, connection=shop)
    assert len(seen) == 2


def test_only_a_well_formed_reply_of_its_own_agent_concludes_a_lost_node(orders, depot):
    run, node = lose_on_depot(orders, after_commit=True)
    recover_lost_nodes("default")
    assert take_request("yard") is None
    request = take_request("depot")
    reply = answer_request(request)
    assert (take_request("depot"), record_reply("yard", request.id, reply)) == (None, False)

    record_reply("depot", request.id, Reply(reply.answer.replace('"loaded": 3', '"loaded": -3')))
    assert reload(run).is_active

    Node.objects.update(lease_until=timezone.now())
    [again] = serve()
    record_reply("depot", again.id, Reply('{"outcome": "fenced"}'))
    assert (reload(run).status, reload(node).loaded, str(orders.watermarks.get())) == (
        "success",
        3,
        "load: 3",
    )
    assert not (Lock.objects.exists() or RpcRequest.objects.exists())


@pytest.mark.parametrize(("after_commit", "verdict"), [(True, "success"), (False, "error")])
def test_an_unknown_outcome_is_settled_when_the_agent_returns(orders, depot, after_commit, verdict):
    run, node = lose_on_depot(orders, after_commit=after_commit, is_given_up=True)

    # Its database is not up yet.
    assert len(serve(answer=lambda request: Reply.refuse("connection_failed", "Refused."))) == 1
    assert (reload(run).error_code, serve()) == ("outcome_unknown", [])
    UnsettledClaim.objects.update(retry_at=timezone.now())
    serve()

    assert (reload(node).status, reload(run).error_code) == (verdict, "worker_lost")
    assert not (Lock.objects.exists() or UnsettledClaim.objects.exists())


def test_a_worker_settles_an_unknown_outcome_that_holds_no_table(acme, warehouse):
    workflow = apply(
        acme, "name: ask\nsteps: [{id: a, sql: {connection: warehouse, run: CREATE TABLE t (a)}}]"
    )
    _, node = lose_worker(workflow, after_commit=True, unanswered=True)

    recover_lost_nodes("default")

    assert reload(node).status == "success"


def test_a_recovery_follows_its_connection_to_another_agent(acme, orders, depot):
    _, node = lose_on_depot(orders, after_commit=True, is_given_up=True)
    Agent.objects.create(name="yard", is_remote=True).tenants.add(acme)
    Connection.objects.update(agent="yard")

    assert (len(serve("depot")), len(serve("yard")), reload(node).status) == (0, 1, "success")


def test_a_deletion_waits_for_the_agent_to_fence(acme, orders, warehouse, depot):
    lose_on_depot(orders, after_commit=False, is_given_up=True)
    delete_tenant(tenant=acme, slug="acme")
    assert not advance_deletion(acme.pk, seconds=60)

    serve()

    assert advance_deletion(acme.pk, seconds=60)
    assert "fenced" in repr(warehouse.query("SELECT * FROM towpath_ledger"))


def test_watermarks_are_refreshed_when_the_agent_calls_long_after_a_restore(acme, orders, depot):
    run_now(orders)
    apply(acme, f"{LOAD_ORDERS}    agent: depot\n")
    orders.watermarks.update(value="1")
    assert "The agent depot will look for watermarks in acme/warehouse" in "".join(refresh_watermarks())
    take_request("depot")  # and then it is killed
    RpcRequest.objects.update(asked_at=timezone.now() - timedelta(days=1))
    rpc.delete_stale_requests()

    def add_strangers(request):
        [[mark]] = json.loads(answer_request(request).answer)
        return Reply(json.dumps([[mark, mark | {"stream": ""}, mark | {"stream": mark["stream"] + "2"}]]))

    serve(answer=add_strangers)

    assert str(orders.watermarks.get()) == "load: 3"


def test_slots_are_found_limited_and_dropped_through_the_agent(
    acme, depot, warehouse, make_postgres_database
):
    with psycopg.connect(url := make_postgres_database(), autocommit=True) as shop:
        shop.execute("CREATE TABLE orders (id integer PRIMARY KEY)")
        connect(acme, "shop", url)

        def count_slots():
            return shop.execute(
                "SELECT FROM pg_replication_slots WHERE database = current_database()"
            ).rowcount

        def start_slot():
            run_now(apply(acme, STREAM))
            mirror = apply(acme, f"{STREAM}    agent: depot\n")
            guard.check_now(Subscription.objects.all())
            return mirror

        start_slot()
        assert Subscription.objects.get().measured_at is None
        serve(answer=lambda one: Reply(str(10**11)) if one.handler == "measure_slot" else answer_request(one))
        assert (count_slots(), "Towpath dropped" in Subscription.objects.get().released_because) == (0, True)

        mirror, own = start_slot(), Subscription.objects.get()
        Subscription.objects.all().delete()
        assert "The agent depot will look for replication slots" in "".join(adopt_strays())
        serve()
        assert Subscription.objects.values_list("slot", "is_stray", "agent").get() == (
            own.slot,
            True,
            "depot",
        )

        assert Subscription.objects.get().retained is not None

        Subscription.objects.all().delete()
        own.save()
        archive_workflow(member=command_line_member(acme), workflow=mirror)
        assert ("waits for the agent depot" in release_unneeded([acme.pk])[0], count_slots()) == (True, 1)
        serve()
        assert (count_slots(), Subscription.objects.count()) == (0, 0)


@pytest.fixture
def slot(acme, orders, depot, monkeypatch):
    """A slot of the workflow `orders`, whose agent never drops it. Nothing may connect or wait."""
    monkeypatch.setattr(guard, "start_checks", None)
    monkeypatch.setattr(guard, "time", SimpleNamespace(monotonic=lambda: 0))
    Agent.objects.update(seen_at=timezone.now())
    own = {"tenant": acme, "workflow": orders, "source": {"name": "shop"}, "options": {"slot": ""}}
    return Subscription.objects.create(
        **own, slot="towpath_1", has_slot=True, agent="depot", max_retained=1, check_at=timezone.now()
    )


@pytest.mark.parametrize("agent", ["depot", "default"])
def test_an_agents_call_never_connects_and_waits_only_in_a_spare_thread(slot, monkeypatch, agent):
    Subscription.objects.update(agent=agent)
    monkeypatch.setattr(waiting_threads, "MAX_WAITING_THREADS", 0)

    [warning] = release_for_reset(slot.workflow, may_connect=False)

    assert f"waits for the agent {agent}" in warning


def test_an_agent_that_guards_a_slot_cannot_be_removed(slot, depot):
    with pytest.raises(Refused, match="guards the replication slot towpath_1"):
        remove_agent(agent=depot)


def test_a_long_wrong_answer_is_refused_at_its_first_item():
    tracemalloc.start()
    try:
        with pytest.raises(StepError, match="not of the expected form"):
            read_answer(handlers.find_existing, Reply(str([0] * 50_000)))
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_only_a_registered_handler_is_called(acme, inbox):
    request = Request("", "choose_free", "acme", acme.connections.get().address, "{}", 1)

    assert answer_request(request).code == "unknown_request"
    assert answer_request(replace(request, handler="list_sources", arguments='{"search": []}')).error


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "done", "\0", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["outcome", "counts", "loaded", "result", "answer", "log"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=30)
@given(VALUES.map(json.dumps) | st.sampled_from(["", "[" * 100_000, "1" * 5_000]))
def check_any_text(text):
    for handler in handlers.HANDLERS.values():
        try:
            answer = read_answer(handler.function, Reply(text))
        except StepError as error:
            assert error.code == "malformed_answer"
        else:
            assert "NaN" not in text
            assert answer is None or not isinstance(answer, int) or 0 <= answer < 2**63


def test_any_text_is_an_answer_of_the_right_type_or_is_refused():
    check_any_text()


def test_a_settlement_with_foreign_watermarks_counts_only_its_rows(orders, depot):
    _, node = lose_on_depot(orders, after_commit=True)

    request = take_request("depot")
    Connection.objects.update(agent="yard")  # The reply is still a remote agent's.

    answer = answer_request(request).answer.replace(orders.stream_prefix, "other/")
    record_reply("depot", request.id, Reply(answer))

    assert (reload(node).status, reload(node).loaded, orders.watermarks.count()) == ("warning", 3, 0)


@on_postgresql
def test_two_processes_of_an_agent_take_a_recovery_once_and_conclude_it_once(orders, depot):
    run, _ = lose_on_depot(orders, after_commit=False)

    [request] = filter(None, race(*[lambda: take_request("depot")] * 2))
    reply = answer_request(request)
    race(*[lambda: record_reply("depot", request.id, reply)] * 2)

    assert list(run.nodes.values_list("status", flat=True)) == ["error", "queued"]
