"""Asks tenants' systems for what a restored database lacks, here or through their agents."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any

from apps.connections.calls import Call, answer_call
from apps.engine.worker.requests import Reply
from apps.execution.worker.rpc import tell
from apps.workflows.agents import is_remote

KEEP = timedelta(days=7)  # A restored site is often started much later, and its agents later still.

logger = logging.getLogger(__name__)


def look_up(call: Call, agent: str, store: Callable[..., Iterator[str]], subject: str) -> Iterator[str]:
    """Pass the reply and the call's context to `store`, now or later, and yield notes for the admin."""
    connection = call.connection
    if not (connection.agent or is_remote(agent)):
        yield from store(answer_call(call), **call.context)
        return
    context = {"store": f"{store.__module__}:{store.__name__}", **call.context}
    tell(replace(call, then=log_notes, context=context), agent=agent, keep=KEEP)
    yield (
        f"The agent {connection.agent or agent} will look for {subject} in "
        f"{connection.tenant.slug}/{connection} when it next calls."
    )


def log_notes(reply: Reply, store: str, **context: Any) -> None:
    for note in resolve_name(store)(reply, **context):
        logger.warning(note)
