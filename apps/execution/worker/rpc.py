"""Asking a tenant's system a quick question. Only workers can reach those systems, so pages ask them to."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any

from django.utils import timezone

from apps.connections.endpoints import find_access, unseal
from apps.connections.models import Connection
from apps.connections.services import ADDRESS_FIELDS
from apps.core.errors import Refused
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.execution.models import RpcRequest
from apps.execution.worker import queue
from apps.permissions.models import Channel, Member
from apps.workflows.models import DEFAULT_AGENT

PICK_UP_SECONDS = 5
ANSWER_SECONDS = 15
POLL_SECONDS = 0.03
UNSAVED_FIELDS = ("tenant_id", "name", "sealed_secrets", "is_trusted", *ADDRESS_FIELDS)


class Unanswered(Refused):
    pass


def ask(
    member: Member,
    connection: Connection,
    question: Callable[..., Any],
    *,
    agent: str = DEFAULT_AGENT,
    **arguments: Any,
) -> Any:
    """Have `question(endpoint, monitor, **arguments)` called. Arguments and answer must fit in JSON.

    The caller checks the permission, and is outside any transaction.
    """
    name = f"{question.__module__}:{question.__name__}"
    errand = RpcRequest(agent=agent, question=name, arguments=arguments)
    if connection.pk:
        errand.connection = connection
    else:
        errand.unsaved = {field: getattr(connection, field) for field in UNSAVED_FIELDS}
    reply = json.loads(_answer(errand) if member.channel == Channel.COMMAND else _send(errand))
    if "error" in reply:
        raise Unanswered(reply["error"])
    return reply["answer"]


def answer_next_request(agent: str) -> None:
    """Answer the oldest question, so that settling, which shares these processes, gets its turn."""
    waiting = RpcRequest.objects.filter(agent=agent, is_taken=False).select_related("connection")
    for errand in waiting.order_by("pk")[:10]:
        if waiting.filter(pk=errand.pk).update(is_taken=True):
            RpcRequest.objects.filter(pk=errand.pk).update(reply=_answer(errand))
            return


def delete_stale_requests() -> None:
    """Delete those whose asker died while waiting."""
    forgotten = RpcRequest.objects.filter(asked_at__lt=timezone.now() - timedelta(minutes=5))
    if forgotten.exists():
        forgotten.delete()


def _send(errand: RpcRequest) -> str:
    errand.save()
    queue.wake_for_request(errand.agent)
    started = time.monotonic()
    try:
        while not errand.reply:
            if time.monotonic() - started > PICK_UP_SECONDS + errand.is_taken * ANSWER_SECONDS:
                raise Unanswered(
                    f"No worker of the agent {errand.agent} answered. Check that one is running."
                )
            time.sleep(POLL_SECONDS)
            errand.refresh_from_db(fields=["is_taken", "reply"])
    finally:
        errand.delete()
    return errand.reply


def _answer(errand: RpcRequest) -> str:
    connection = errand.connection or Connection(**errand.unsaved)
    name, monitor = connection.name, Monitor()
    endpoints: dict[str, Endpoint] = {}
    try:
        endpoints = {name: unseal(connection, find_access(connection.tenant_id))}
        with monitor.stopping_after(ANSWER_SECONDS):
            answer = resolve_name(errand.question)(endpoints[name], monitor, **errand.arguments)
        return json.dumps({"answer": answer})
    except Stopped:
        return json.dumps({"error": f"Connection {name} did not answer within {ANSWER_SECONDS} seconds."})
    except StepError as error:
        return json.dumps({"error": scrub(error.message, endpoints)})
