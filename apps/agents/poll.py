"""Answer a remote agent's poll with the nodes and requests that it has room for."""

from collections.abc import Collection
from datetime import timedelta
from itertools import islice
from uuid import UUID

from django.db.models import Exists, F, QuerySet
from django.db.models.functions import Now

from apps.agents.processes import identify, name_worker, record_contact
from apps.core.db.prepared import prepared
from apps.core.time_budget import time_budget
from apps.engine.worker.requests import Request
from apps.engine.worker.wire import Claim, Code, Failure, Poll, Question, Work, is_compatible, simplify
from apps.execution.agents import HEARTBEAT_SECONDS, explain_wrong_version
from apps.execution.models import ProcessHeartbeat
from apps.execution.worker.claims import UNCLAIMED
from apps.execution.worker.dispatch import Remote, claim_node
from apps.execution.worker.execute import work_in_portal
from apps.execution.worker.rpc_remote import list_waiting, offer_again, take_request
from apps.nodes.models import Node
from apps.runs.status import Status
from apps.workflows.models import Agent

PAUSE_SECONDS = 0.5
# How long a poll may go on claiming. The leases of its first claims are running meanwhile.
BUDGET_SECONDS = 0.5


def answer_poll(agent: Agent, poll: Poll) -> Work:
    if not (found := _look(agent.pk, agent.name, identify(agent, poll))):
        raise Failure(Code.BAD_TOKEN, f"The agent {agent} has been removed.")
    [(is_reported, has_nodes, *has_requests)] = found
    if not is_reported:
        record_contact(agent, poll)
    if not is_compatible(poll.version):
        detail = f"This agent gets no work. {explain_wrong_version(poll.version)}"
        raise Failure(Code.WRONG_VERSION, detail, retry_after=HEARTBEAT_SECONDS)
    if poll.holding is not None:
        has_nodes |= give_back(agent, poll, keep=poll.holding)
        has_requests.append(offer_again(agent.name))
    claims, has_more = _claim_nodes(agent, poll) if has_nodes else ([], False)
    # Last, since a recovery that a failed poll took would wait for a whole lease.
    questions = _take_questions(agent, poll) if any(has_requests) else []
    return Work(agent.name, 0 if has_more else PAUSE_SECONDS, tuple(claims), tuple(questions))


def give_back(agent: Agent, poll: Poll, *, keep: Collection[UUID] = ()) -> bool:
    """Queue again the nodes whose claims never reached the process. Return whether there were any.

    Their next claims are new ones, so it does no harm if the process has one of these after all.
    """
    held = Node.objects.filter(agent=agent.name, worker=name_worker(poll), lease_until__isnull=False)
    unused = held.filter(status=Status.RUNNING, has_begun=False, lost_at=None).exclude(claim__in=keep)
    return bool(unused.update(status=Status.QUEUED, ready_at=F("queued_at"), started_at=None, **UNCLAIMED))


def _take_questions(agent: Agent, poll: Poll) -> list[Question]:
    questions: list[Question] = []
    for _ in islice(time_budget(BUDGET_SECONDS), poll.free_request_slots):
        if (request := take_request(agent.name)) is None:
            break
        questions.append(Question(request.id, simplify(Request, request)))
    return questions


def _claim_nodes(agent: Agent, poll: Poll) -> tuple[list[Claim], bool]:
    """Return the claims, and whether the time ran out before the slots or the nodes did."""
    claims: list[Claim] = []
    remote = Remote(agent.pk, name_worker(poll))
    for _ in time_budget(BUDGET_SECONDS):
        if len(claims) >= poll.free_slots + poll.free_spare_slots:
            return claims, False
        node = claim_node(agent.name, remote=remote, idle_tenants_only=len(claims) >= poll.free_slots)
        if node is None:
            return claims, False
        if not work_in_portal(node) and node.claim:
            claims.append(Claim(node.pk, node.claim))
    return claims, True


@prepared
def _look(agent_id: int, name: str, process: UUID) -> QuerySet[Agent, tuple[bool, ...]]:
    """Find out in one statement all that an idle poll needs to know."""
    recent = Now() - timedelta(seconds=HEARTBEAT_SECONDS)
    return (
        Agent.objects.filter(pk=agent_id)
        .order_by()
        .values_list(
            Exists(ProcessHeartbeat.objects.filter(pk=process, seen_at__gt=recent)),
            Exists(Node.objects.filter(agent=name, ready_at__lte=Now())),
            *map(Exists, list_waiting(name, Now())),
        )
    )
