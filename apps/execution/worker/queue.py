"""Wake-ups for workers. A wake-up carries no work, so it may be lost or repeated: the scheduler resends."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from django.db import connection, transaction

from apps.core.broker import send
from apps.core.db import outages
from apps.workflows.agents import is_remote
from apps.workflows.models import DEFAULT_AGENT

# The agent of nodes that `towpath run` runs in its own process. No real agent can have this name.
FOREGROUND = "(foreground)"
# Each worker that finds a node goes on looking, so more wake-ups than idle processes would add nothing.
MAX_WAKEUPS = 32
EXPORT_QUEUE = f"export.{DEFAULT_AGENT}"


_returning_agent: ContextVar[str | None] = ContextVar("returning_agent", default=None)


@contextmanager
def looking_again(agent: str) -> Iterator[None]:
    """Skip the first wake-up sent in this block, because the caller looks for more work afterwards.

    Otherwise each step of a chain would wake a second process, only to race this one for the next step.
    """
    token = _returning_agent.set(agent)
    try:
        yield
    finally:
        _returning_agent.reset(token)


def wake_workers(agent: str, count: int = 1) -> None:
    if agent == _returning_agent.get():
        _returning_agent.set(None)
        count -= 1
    if count and agent != FOREGROUND:
        _send_after_commit("look_for_work", f"work.{agent}", agent, min(count, MAX_WAKEUPS))


def wake_for_recovery(agent: str) -> None:
    agent = DEFAULT_AGENT if agent == FOREGROUND else agent
    _send_after_commit("settle_claims", f"settle.{agent}", agent, 1)


def wake_for_exports() -> None:
    _send_after_commit("write_exports", EXPORT_QUEUE, DEFAULT_AGENT, 1)


def wake_for_request(agent: str) -> None:
    _send("answer_request", f"settle.{agent}", agent, 1)


def _send_after_commit(task: str, queue: str, agent: str, count: int) -> None:
    if connection.in_atomic_block:
        transaction.on_commit(partial(_send, task, queue, agent, count))
    else:  # Django would connect to find that out, and the database may be down.
        _send(task, queue, agent, count)


def _send(task: str, queue: str, agent: str, count: int) -> None:
    """A remote agent polls, so nobody would read its queues."""
    try:
        if is_remote(agent):
            return
    except outages.ERRORS as error:
        outages.note(error)
    send(task, queue, agent, count)
