"""Hands a remote agent its requests, recoveries and slot checks, and takes its replies."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.core import signing
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from apps.cdc import guard
from apps.cdc.models import Subscription
from apps.connections.calls import Call, make_request
from apps.connections.endpoints import hand_to_agent
from apps.connections.token_store import TokenStore
from apps.core.db.outages import contained
from apps.engine.errors import StepError
from apps.engine.worker import handlers
from apps.engine.worker.requests import Reply, Request
from apps.execution.models import RpcRequest
from apps.execution.worker import recovery, rpc
from apps.workflows.agents import explain_no_agent

# Recoveries and slot checks that one agent has in hand, so that hung systems leave room for previews.
MAX_IN_HAND = 8
IN_HAND_FOR = timedelta(seconds=handlers.SLOT_SECONDS)  # after which one is presumed lost
# An id outlasts its row, since a token that was renewed for the request must be stored however late.
ID_LIFETIME = timedelta(hours=1)


def list_waiting(agent: str, now: datetime | Now) -> list[QuerySet[Any]]:
    """Return querysets that are all empty while `take_request` has nothing for the agent."""
    return [
        RpcRequest.objects.filter(agent=agent, is_taken=False),
        recovery.find_lost(agent, now),
        recovery.find_due_claims(agent, now),
        Subscription.objects.filter(agent=agent, check_at__lte=now),
    ]


def take_request(agent: str) -> Request | None:
    """Return the agent's next request, with the secrets of its one connection and nothing of the portal's."""
    for row, call in _take_calls(agent):
        try:
            return _make_request(row, call, agent)
        except StepError as error:
            rpc.store_reply(row, rpc.conclude(row, Reply.refuse(error.code, error.message)))
    return None


def offer_again(agent: str) -> bool:
    """After a poll's reply was lost, offer what people have just asked for. To answer twice does no harm."""
    since = timezone.now() - timedelta(seconds=rpc.PICK_UP_SECONDS)
    unanswered = RpcRequest.objects.filter(agent=agent, is_awaited=True, reply="", asked_at__gt=since)
    return bool(unanswered.update(is_taken=False))


def record_reply(agent: str, request_id: str, reply: Reply) -> bool:
    """Act on a reply. Return False if the agent was never given the request. A repeat does nothing."""
    if (facts := _read_id(agent, request_id)) is None:
        return False
    row = RpcRequest.objects.filter(pk=facts["row"], agent=agent).first()
    # A recovery's reply still counts after its page has given up. A restore may have reused the id.
    if row and row.asked_at.timestamp() == facts["at"] and (row.then or not row.reply):
        reply = Reply.refuse(reply.code, reply.error.replace("\0", "")) if reply.error else reply
        stored = rpc.conclude(row, reply)
        RpcRequest.objects.filter(pk=row.pk).update(then="")
        rpc.store_reply(row, stored)
    return True


def find_token_store(agent: str, request_id: str) -> TokenStore | None:
    """Return the store for the request's own connection, or None if the agent was never given it."""
    facts = _read_id(agent, request_id)
    return TokenStore(facts["tenant"], [facts["connection"]]) if facts else None


def _take_calls(agent: str) -> Iterator[tuple[RpcRequest, Call]]:
    while row := rpc.take_row(agent):
        yield row, rpc.read_call(row)
    since = timezone.now() - IN_HAND_FOR
    in_hand = list(
        RpcRequest.objects.filter(agent=agent, is_awaited=False, asked_at__gt=since, is_taken=True)
    )
    if len(in_hand) >= MAX_IN_HAND:
        return
    settling = (one for one in in_hand if one.question == handlers.settle.__name__)
    busy = {(one.tenant_id, one.connection.name) for one in settling if one.connection}
    for call in recovery.take_settlements(agent, busy):
        yield _hand_over(call, agent), call
    for pk, _ in guard.take_checks(Subscription.objects.filter(agent=agent)):
        check = None
        with contained(f"check subscription {pk}"):
            check = guard.plan_check(pk, agent)
        if check:
            yield _hand_over(check, agent), check


def _hand_over(call: Call, agent: str) -> RpcRequest:
    row = rpc.draft_row(call, agent)
    row.agent, row.unsaved, row.is_taken, row.is_awaited = agent, {}, True, False
    row.save()
    return row


def _make_request(row: RpcRequest, call: Call, agent: str) -> Request:
    connection = call.connection
    # A deleted tenant has no grants, but its slots must still be dropped.
    if connection.tenant_id and (reason := explain_no_agent(connection.tenant_id, agent)):
        raise StepError("no_agent", reason)
    if connection.agent not in ("", agent):
        raise StepError("other_agent", f"Connection {connection} has moved to another agent. Try again.")
    facts = {
        "row": row.pk,
        "at": row.asked_at.timestamp(),
        "tenant": row.tenant_id,
        "connection": connection.name,
    }
    request = make_request(call, request_id=signing.dumps(facts, salt=_salt(agent)))
    return replace(request, endpoint=hand_to_agent(request.endpoint, agent))


def _read_id(agent: str, request_id: str) -> dict[str, Any] | None:
    """Return what an id says, if it is this agent's and its tenant has not been withdrawn since."""
    try:
        facts = dict(signing.loads(request_id, salt=_salt(agent), max_age=ID_LIFETIME))
    except signing.BadSignature:
        return None
    return None if facts["tenant"] and explain_no_agent(facts["tenant"], agent) else facts


def _salt(agent: str) -> str:
    return f"{__name__}:{agent}"
