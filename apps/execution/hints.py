"""Messages to workers. One only says "look", so it may be lost or repeated: the clock sends more."""

import logging
from functools import partial

from celery import current_app
from django.db import transaction

DEFAULT_AGENT = "default"
# The agent of nodes that `towpath run` carries out itself. No real agent can have this name.
FOREGROUND = "(foreground)"
# Each worker that finds a node goes on looking, so more hints than idle processes would add nothing.
MAX_HINTS = 32

logger = logging.getLogger(__name__)


def hint_work(agent: str, count: int = 1) -> None:
    if agent != FOREGROUND:
        transaction.on_commit(partial(_send, "look_for_work", f"work.{agent}", agent, min(count, MAX_HINTS)))


def hint_settling(agent: str) -> None:
    agent = DEFAULT_AGENT if agent == FOREGROUND else agent
    transaction.on_commit(partial(_send, "settle_claims", f"settle.{agent}", agent, 1))


def hint_errand(agent: str) -> None:
    _send("answer_errand", f"settle.{agent}", agent, 1)


def _send(task: str, queue: str, agent: str, count: int) -> None:
    try:
        for _ in range(count):
            current_app.send_task(f"apps.execution.tasks.{task}", [agent], queue=queue, retry=False)
    except Exception as error:
        logger.warning("The broker did not take a hint, so the clock will repeat it: %s", error)
