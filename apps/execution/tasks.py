import time

from celery import shared_task

from apps.execution import hints
from apps.execution.dispatch import claim_node
from apps.execution.errands import run_errands
from apps.execution.settling import settle_lost_claims
from apps.execution.working import work_on

# Going straight on to the next node saves a trip through the broker. The limit lets a worker shut down.
STINT_SECONDS = 1.0


@shared_task
def look_for_work(agent: str) -> None:
    deadline = time.monotonic() + STINT_SECONDS
    while node := claim_node(agent):
        work_on(node)
        if time.monotonic() > deadline:
            hints.hint_work(agent)
            return


@shared_task
def settle_claims(agent: str) -> None:
    settle_lost_claims(agent)


@shared_task
def answer_errand(agent: str) -> None:
    run_errands(agent)
