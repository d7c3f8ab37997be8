import logging

from celery import shared_task

from apps.core.time_budget import time_budget
from apps.execution.worker import queue, shutdown, slots
from apps.execution.worker.recovery import recover_lost_nodes
from apps.execution.worker.rpc import answer_next_request
from apps.exports.worker import work_on_exports

# Going straight on to the next node saves a trip through the broker. The limit returns control to Celery.
BUDGET_SECONDS = 1.0

logger = logging.getLogger(__name__)


@shared_task
def look_for_work(agent: str) -> None:
    for _ in time_budget(BUDGET_SECONDS):
        if shutdown.is_announced():
            break
        if not slots.run_next_node(agent):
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
    answer_next_request(agent)


@shared_task
def refresh_watermarks(agent: str) -> None:
    from apps.execution.restores import watermarks  # it loads the drivers

    for failure in watermarks.refresh_watermarks():
        logger.warning(failure)
