import logging
import time

from celery import shared_task

from apps.execution.worker import queue, shutdown
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import settle_lost_claims
from apps.execution.worker.rpc import run_errands
from apps.exports.worker import work_on_exports

# Going straight on to the next node saves a trip through the broker. The limit lets Celery tend the process.
STINT_SECONDS = 1.0

logger = logging.getLogger(__name__)


@shared_task
def look_for_work(agent: str) -> None:
    deadline = time.monotonic() + STINT_SECONDS
    node = None
    while time.monotonic() < deadline and not shutdown.is_announced():
        if (node := claim_node(agent, is_likely=node is not None)) is None:
            return
        work_on(node, may_exit=True)
    queue.hint_work(agent)


@shared_task
def settle_claims(agent: str) -> None:
    settle_lost_claims(agent)


@shared_task
def write_exports(agent: str) -> None:
    work_on_exports()


@shared_task
def answer_errand(agent: str) -> None:
    run_errands(agent)


@shared_task
def refresh_watermarks(agent: str) -> None:
    from apps.execution.restores import watermarks  # it loads the drivers

    for failure in watermarks.refresh_watermarks():
        logger.warning(failure)
