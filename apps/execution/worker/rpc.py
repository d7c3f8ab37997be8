"""Short calls to a tenant's system, such as a preview. Only its agent can reach it, so that makes the call.

An API call waits for the reply. A page waits only briefly, and then raises `Pending`. The browser polls and
sends its request again, and this time `ask` finds the stored reply.
"""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any, TypeVar

from django.db.models import Q
from django.utils import timezone

from apps.connections.calls import Call, answer_call
from apps.connections.models import Connection
from apps.connections.services import ADDRESS_FIELDS
from apps.core.db import outages
from apps.core.errors import Refused
from apps.core.waiting_threads import reserve_thread
from apps.engine.errors import StepError
from apps.engine.worker.handlers import ANSWER_SECONDS, HANDLERS
from apps.engine.worker.requests import Reply, dump_arguments, load_arguments, read_answer
from apps.execution.models import RpcRequest
from apps.execution.worker import queue
from apps.permissions.models import Channel, Member
from apps.workflows.agents import is_remote
from apps.workflows.models import DEFAULT_AGENT

PICK_UP_SECONDS = 5
POLL_SECONDS = 0.03
MAX_OPEN_REQUESTS = 12  # for each tenant, since every request occupies a thread of a worker
UNSAVED_FIELDS = (
    "tenant_id",
    "name",
    "sealed_secrets",
    "is_trusted",
    "agent",
    "shared_with",
    *ADDRESS_FIELDS,
)
STALE_AFTER = timedelta(minutes=5)

T = TypeVar("T")


class Unanswered(Refused):
    """The tenant's system gave an error, or no reply came in time."""


class Pending(Exception):
    """The reply that a page needs has not come yet. The argument is the connection's name."""


class TooManyWaiting(Exception):
    """An API call may not wait for a reply, because too many calls already do."""


@dataclass
class Page:
    """A browser's request. Its repeats have the same token, by which they find the earlier replies."""

    token: str
    wait_until: float  # in monotonic time
    has_requests: bool = False


current_page: ContextVar[Page | None] = ContextVar("current_page", default=None)
_in_progress: set[int] = set()  # the ids of the requests that this worker process is answering


def ask(
    member: Member,
    connection: Connection,
    handler: Callable[..., T],
    *,
    agent: str = "",
    on_send: Callable[[], object] = lambda: None,
    fingerprint: str = "",
    then: Callable[..., None] | None = None,
    context: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> T:
    """Have the connection's agent, or else `agent`, call a handler. `then` and `context` are as in `Call`.

    The caller checks the permission, and is outside any transaction. A page may be run several times up to
    this call, so anything that must happen only once before it belongs in `on_send`. An earlier reply is
    used only if the `fingerprint` has not changed since.
    """
    if reason := member.tenant.explain_inactive():
        raise Unanswered(reason)
    request = draft_row(Call(connection, handler, arguments, then, context or {}), agent)
    if page := current_page.get():
        request.page_token, request.digest = page.token, _digest(request, fingerprint)
        page.has_requests = True
        request = RpcRequest.objects.filter(page_token=page.token, digest=request.digest).first() or request
    if not request.pk:
        on_send()
    is_here = member.channel == Channel.COMMAND and not is_remote(request.agent)
    try:
        return read_answer(handler, Reply(**json.loads(_answer(request) if is_here else _send(request))))
    except StepError as error:
        raise Unanswered(error.message) from None


def tell(call: Call, *, agent: str, keep: timedelta | None = None) -> None:
    """Like `ask`, but wait for no reply. It may never come, unless the agent returns while it is kept."""
    request = draft_row(call, agent)
    request.is_awaited, request.keep_until = False, timezone.now() + keep if keep else None
    request.save()
    outages.after_commit(lambda: queue.wake_for_request(request.agent))


def draft_row(call: Call, agent: str) -> RpcRequest:
    connection = call.connection
    request = RpcRequest(
        tenant_id=connection.tenant_id,
        agent=connection.agent or agent or DEFAULT_AGENT,
        question=call.handler.__name__,
        arguments=dump_arguments(call.handler, call.arguments),
        then=f"{call.then.__module__}:{call.then.__name__}" if call.then else "",
        context=call.context,
    )
    if connection.pk:
        request.connection = connection
    else:
        request.unsaved = {field: getattr(connection, field) for field in UNSAVED_FIELDS}
    return request


def read_call(request: RpcRequest) -> Call:
    handler = HANDLERS[request.question].function
    return Call(
        request.connection or Connection(**request.unsaved),
        handler,
        load_arguments(handler, request.arguments),
        resolve_name(request.then) if request.then else None,
        request.context,
    )


def conclude(request: RpcRequest, reply: Reply) -> str:
    """Act on a reply, and return it as it is stored."""
    if request.then and (following := resolve_name(request.then)(reply, **request.context)):
        tell(following, agent=request.agent)
    return json.dumps(asdict(reply))


def store_reply(request: RpcRequest, reply: str) -> None:
    row = RpcRequest.objects.filter(pk=request.pk)
    if request.is_awaited:
        row.update(reply=reply, unsaved=_drop_secrets(request))
    else:
        row.delete()


def take_row(agent: str) -> RpcRequest | None:
    """Take one of the agent's requests. Those that someone waits for come first."""
    waiting = RpcRequest.objects.filter(agent=agent, is_taken=False).select_related("connection")
    # The newest comes first, or an abandoned request whose wake-up was lost would use up another's.
    while request := waiting.order_by("is_awaited", "pk").last():
        if waiting.filter(pk=request.pk).update(is_taken=True):
            return request
    return None


def is_repeat() -> bool:
    """Return whether the current page has asked a worker already, such as before its waiting page."""
    return bool((page := current_page.get()) and page.has_requests)


def check_reply(request: RpcRequest) -> bool:
    """Return whether the request has a reply. An overdue request is given an error as its reply."""
    request.refresh_from_db(fields=["is_taken", "reply"])
    allowed = timedelta(seconds=PICK_UP_SECONDS + request.is_taken * ANSWER_SECONDS)
    if not request.reply and timezone.now() - request.asked_at >= allowed:
        error = (
            f"The agent {request.agent} did not answer. Check that it is running and can reach the portal."
            if is_remote(request.agent)
            else f"No worker of the agent {request.agent} answered. Check that one is running."
        )
        request.is_taken, request.reply = True, json.dumps({"error": error})
        unanswered = RpcRequest.objects.filter(pk=request.pk, reply="")
        unanswered.update(is_taken=True, reply=request.reply, unsaved=_drop_secrets(request))
    return bool(request.reply)


def answer_next_request(agent: str) -> None:
    """Take a request of the agent, call its handler and store the reply."""
    if request := take_row(agent):
        _in_progress.add(request.pk)
        reply = json.dumps({"error": "The worker had an internal error, and its log says why."})
        try:
            reply = _answer(request)
        finally:
            _in_progress.remove(request.pk)
            store_reply(request, reply)


def fail_requests_in_progress() -> None:
    """Tell the callers that this worker process is exiting, so that they do not wait for their timeout."""
    if ids := list(_in_progress):
        reply = json.dumps({"error": "The worker was stopped before the connection answered. Try again."})
        RpcRequest.objects.filter(pk__in=ids, reply="").update(reply=reply)


def delete_stale_requests() -> None:
    """Delete the requests whose caller has died or has left the page, and offer the kept ones again."""
    now = timezone.now()
    stale = RpcRequest.objects.filter(asked_at__lt=now - STALE_AFTER)
    if stale.exists():
        stale.filter(Q(keep_until=None) | Q(keep_until__lt=now)).delete()
        agents = list(stale.values_list("agent", flat=True))
        stale.update(asked_at=now, is_taken=False, reply="")
        for agent in agents:
            queue.wake_for_request(agent)


def _drop_secrets(request: RpcRequest) -> dict[str, Any]:
    """An answered request waits for a page that may never return, and has no more use for typed secrets."""
    return {name: value for name, value in request.unsaved.items() if name != "sealed_secrets"}


def _digest(request: RpcRequest, fingerprint: str) -> str:
    # Secrets are left out, since they are encrypted differently each time.
    unsaved = {**request.unsaved, "sealed_secrets": None}
    call = [request.connection_id, unsaved, request.question, request.arguments, request.agent, fingerprint]
    return hashlib.sha256(json.dumps(call).encode()).hexdigest()


def _send(request: RpcRequest) -> str:
    page = current_page.get()
    with reserve_thread(request.tenant_id) as may_wait:
        if not (page or may_wait):
            raise TooManyWaiting
        if not request.pk:
            _enqueue(request)
        try:
            while not check_reply(request):
                if page and (not may_wait or time.monotonic() > page.wait_until):
                    raise Pending(request.connection.name if request.connection else request.unsaved["name"])
                # A late reply is polled for less often, so that waiting calls take little CPU from pages.
                time.sleep(max(POLL_SECONDS, (timezone.now() - request.asked_at).total_seconds() / 20))
        finally:
            if not page:
                request.delete()
    return request.reply


def _enqueue(request: RpcRequest) -> None:
    since = timezone.now() - timedelta(seconds=PICK_UP_SECONDS + ANSWER_SECONDS)
    unanswered = RpcRequest.objects.filter(
        tenant_id=request.tenant_id, is_awaited=True, reply="", asked_at__gt=since
    )
    # Requests that arrive at the same instant may all pass, but each of them needs a web thread.
    if unanswered.count() >= MAX_OPEN_REQUESTS:
        if not request.page_token:
            raise TooManyWaiting
        raise Unanswered(
            f"This tenant already has {MAX_OPEN_REQUESTS} previews or checks waiting for its connections. "
            f"Try again in {PICK_UP_SECONDS + ANSWER_SECONDS} seconds."
        )
    request.save()
    queue.wake_for_request(request.agent)


def _answer(request: RpcRequest) -> str:
    return conclude(request, answer_call(read_call(request)))
