import logging
import threading
from contextlib import closing, suppress
from itertools import chain

from celery import shared_task, signals
from django.db import connection

from apps.core.db import outages
from apps.core.time_budget import time_budget
from apps.engine.connection_pool import ConnectionPool
from apps.execution.restores import watermarks
from apps.execution.restores.strays import adopt_strays
from apps.execution.worker import queue, shutdown, slots
from apps.execution.worker.recovery import recover_lost_nodes
from apps.execution.worker.rpc import answer_next_request, fail_requests_in_progress
from apps.exports.worker import work_on_exports

# Going straight on to the next node saves a trip through the broker. The limit returns control to Celery.
BUDGET_SECONDS = 1.0
# The limit while a replicate step's connections are open, since returning closes them.
POOLED_BUDGET_SECONDS = 10.0

logger = logging.getLogger(__name__)


@shared_task
def look_for_work(agent: str) -> None:
    budget = time_budget(BUDGET_SECONDS)
    with closing(ConnectionPool()) as pool:
        for _ in time_budget(POOLED_BUDGET_SECONDS):
            if shutdown.is_announced() or not (next(budget, False) or pool):
                break
            if not slots.run_next_node(agent, pool):
                return
    queue.wake_workers(agent)


@shared_task
def settle_claims(agent: str) -> None:
    recover_lost_nodes(agent)


@shared_task
def write_exports(agent: str) -> None:
    work_on_exports()


@shared_task
def answer_request(agent: str) -> None:
    """Answer in a thread, so that a source that hangs delays neither other requests nor recovery."""

    def answer() -> None:
        try:
            with outages.contained("answer a request"):
                answer_next_request(agent)
        except outages.ERRORS as error:
            outages.note(error)
        finally:
            connection.close()

    threading.Thread(target=answer, name="rpc", daemon=True).start()


@signals.worker_process_shutdown.connect
def on_process_exit(**kwargs: object) -> None:
    with suppress(*outages.ERRORS):
        fail_requests_in_progress()


@shared_task
def refresh_watermarks(agent: str) -> None:
    for note in chain(adopt_strays(), watermarks.refresh_watermarks()):
        logger.warning(note)
