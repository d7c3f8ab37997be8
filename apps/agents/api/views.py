"""The calls of remote agents. apps/engine/worker/wire.py describes them."""

from uuid import UUID

from django.http import FileResponse, HttpRequest, HttpResponse, HttpResponseBase

from apps.agents.api.http import count_call, endpoint, explain, read_body, reply
from apps.agents.claims import hand_over_order, open_claim
from apps.agents.poll import answer_poll, give_back
from apps.agents.processes import forget_process
from apps.engine.secret_store import SecretStore
from apps.engine.worker import wire
from apps.engine.worker.endings import Ending
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import ClaimLost, Portal
from apps.engine.worker.requests import Reply
from apps.engine.worker.wire import Claim, Code, Failure, Poll, Work
from apps.execution.worker.execute import record_ending, refuse_ending
from apps.execution.worker.node_portal import NodePortal
from apps.execution.worker.rpc_remote import find_token_store, record_reply
from apps.workflows.models import Agent


@endpoint
def poll(request: HttpRequest, agent: Agent) -> HttpResponse:
    return reply(Work, answer_poll(agent, _read_poll(request, agent)))


@endpoint
def sign_off(request: HttpRequest, agent: Agent) -> HttpResponse:
    leaving = _read_poll(request, agent)
    give_back(agent, leaving, keep=leaving.holding or ())
    forget_process(agent, leaving)
    return reply(None, None)


@endpoint
def order(request: HttpRequest, agent: Agent, node: str, claim: str) -> HttpResponse:
    portal = _open(agent, node, claim, wire.ORDER)
    read_body(request, wire.MAX_POLL_BYTES)
    return reply(Order, hand_over_order(portal))


@endpoint
def call(request: HttpRequest, agent: Agent, node: str, claim: str, name: str) -> HttpResponseBase:
    return _call(request, Portal, _open(agent, node, claim, name), name)


@endpoint
def end(request: HttpRequest, agent: Agent, node: str, claim: str) -> HttpResponse:
    """Record an ending. If it is refused, the node is taken back at once, since no other will come."""
    portal = _open(agent, node, claim, wire.ENDING)
    try:
        record_ending(portal, wire.decode(Ending, read_body(request)))
    except Exception as error:
        failure = explain(error, wire.ENDING)
        if failure.code in (Code.INVALID, Code.TOO_LARGE, Code.SERVER_ERROR):
            refuse_ending(_open(agent, node, claim, wire.ENDING), failure.detail)
        raise failure from None
    return reply(None, None)


@endpoint
def answer(request: HttpRequest, agent: Agent, question: str) -> HttpResponse:
    """Record a request's reply. If it is refused, whoever waits for it is told why."""
    _open_store(agent, question)
    try:
        record_reply(agent.name, question, wire.decode(Reply, read_body(request)))
    except Failure as failure:
        if not failure.may_retry:
            error = f"The portal refused the answer of the agent {agent}. {failure}"
            record_reply(agent.name, question, Reply.refuse("malformed_answer", error))
        raise
    return reply(None, None)


@endpoint
def call_store(request: HttpRequest, agent: Agent, question: str, name: str) -> HttpResponseBase:
    return _call(request, SecretStore, _open_store(agent, question), name)


@endpoint
def refuse_unknown(request: HttpRequest, agent: Agent) -> HttpResponse:
    _count_for(agent)
    raise _describe_unknown()


def _describe_unknown() -> Failure:
    return Failure(Code.NOT_FOUND, f"There is no such call. The portal runs Towpath {wire.get_version()}.")


def _call(request: HttpRequest, protocol: type, target: object, name: str) -> HttpResponseBase:
    if (method := wire.list_methods(protocol).get(name)) is None:
        raise _describe_unknown()
    result = getattr(target, name)(**method.decode_arguments(read_body(request)))
    if method.returns_file:
        return FileResponse(result, content_type="application/octet-stream", filename="file")
    return reply(method.result, result)


def _open_store(agent: Agent, question: str) -> SecretStore:
    """Return the tokens of the request's connection, which also proves that the agent was given it."""
    _count_for(agent)
    if (store := find_token_store(agent.name, question)) is None:
        raise Failure(Code.NOT_FOUND, "This agent was not given that request.")
    return store


def _open(agent: Agent, node: str, claim: str, name: str) -> NodePortal:
    """Each claim has an allowance of its own, so one that is throttled costs no other its lease."""
    try:
        portal = open_claim(agent, Claim(int(node), UUID(claim)), name)
    except ClaimLost:
        _count_for(agent)
        raise
    count_call(f"node {portal.node.pk}", "A step")
    return portal


def _read_poll(request: HttpRequest, agent: Agent) -> Poll:
    _count_for(agent)
    found: Poll = wire.decode(Poll, read_body(request, wire.MAX_POLL_BYTES))
    return found


def _count_for(agent: Agent) -> None:
    count_call(f"agent {agent.pk}", "An agent")
