"""What a child of the agent does: run a claimed node, or answer a request."""

import logging
import math
import os
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from apps.engine import guard
from apps.engine.connection_pool import ConnectionPool
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.worker import wire
from apps.engine.worker.deadline import Deadline
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import Portal
from apps.engine.worker.requests import Reply, Request, answer_request
from apps.engine.worker.run import run_order
from apps.engine.worker.wire import Claim, Code, Failure, Question
from apps.ops.agent.client import Unreachable
from apps.ops.agent.local_secrets import check_unmasked
from apps.ops.agent.remote_portal import RemotePortal
from apps.ops.agent.settings import Settings

# How long an outcome is offered to a portal that is down. After that, recovery asks the target.
REPORT_SECONDS = 600
ANSWER_SECONDS = 30  # the same for an answer, which is soon of no use
UNLIMITED_REQUEST_SECONDS = 3600  # settling a claim may publish large files

logger = logging.getLogger(__name__)


def prepare() -> None:
    """Build the messages' schemas before forking, so that no child has to."""
    wire.list_methods(Portal)
    for kind in (Order, Ending, Request, Reply):
        with suppress(Failure):
            wire.decode(kind, b"")


def describe(task: Claim | Question) -> str:
    return f"Node {task.node}" if isinstance(task, Claim) else "A request"


def make_death_notice(task: Claim | Question, cause: str) -> tuple[str, bytes]:
    """Return the path and body that tell the portal that a task's process has gone."""
    if isinstance(task, Claim):
        return task.path + wire.ENDING, wire.encode(Ending, Ending(Ended.IN_DOUBT, error=cause))
    return task.path, wire.encode(Reply, Reply.refuse("worker_lost", cause))


def perform(settings: Settings, deadline: Deadline, task: Claim | Question, pool: ConnectionPool) -> bool:
    """Do a task, and return whether the portal knows how it ended."""
    try:
        if isinstance(task, Claim):
            _run_node(task, RemotePortal(settings, task.path, deadline.has_passed), pool)
        else:
            pool.close()
            _answer(task, RemotePortal(settings, task.path.removesuffix("answer"), deadline.has_passed))
    except (Unreachable, Failure) as error:
        if isinstance(error, Failure) and error.code in (Code.CLAIM_LOST, Code.BAD_TOKEN):
            return True
        logger.warning("%s could not be reported to the portal: %s.", describe(task), str(error).rstrip("."))
        return False
    finally:
        signal.alarm(0)
    return True


def adapt(settings: Settings, tenant: str, endpoint: Endpoint) -> Endpoint:
    """Return a connection from the portal as the agent uses it, with any secrets that it keeps."""

    def is_scratch(path: Path | str) -> bool:
        return guard.is_in_scratch(Path(os.path.realpath(path)))

    # The guard opens a scratch folder to the connection that it was given to, and the portal may give none.
    if endpoint.path and is_scratch(endpoint.path):
        raise StepError("path_refused", f"Connection {endpoint.name} leads to the agent's own files.")
    folders = tuple(folder for folder in endpoint.access.folders if not is_scratch(folder))
    return settings.secrets.apply(tenant, replace(endpoint, access=replace(endpoint.access, folders=folders)))


def _run_node(claim: Claim, portal: RemotePortal, pool: ConnectionPool) -> None:
    def report(ending: Ending, seconds: float = REPORT_SECONDS) -> None:
        if ending.how is not Ended.UNCLAIMED:
            _send(portal, claim.path + wire.ENDING, Ending, ending, seconds)

    def abandon(ending: Ending) -> None:
        try:
            report(ending, 0)
        finally:
            logger.warning("%s did not stop when it was told to, so its process ends.", describe(claim))
            os._exit(1)

    body = portal.send(claim.path + wire.ORDER, b"{}", seconds=portal.lease_seconds)
    try:
        check_unmasked(body)
        order: Order = wire.decode(Order, body)
    except StepError as error:
        report(Ending(Ended.FAILED, error_code=error.code, error=error.message))
        return
    except Failure as failure:
        report(Ending(Ended.FAILED, error_code="agent_outdated", error=_explain_unreadable(failure)))
        return
    portal.tenant, portal.lease_seconds = order.tenant, order.lease_seconds
    portal.silence_seconds = max(portal.silence_seconds, math.ceil(3 * order.lease_seconds))
    portal.note_contact()
    logger.info("%s, of run %s of %s, begins.", describe(claim), order.run_id, order.tenant)
    host = Host(
        programs=portal.settings.programs,
        pool=pool,
        adapt=partial(adapt, portal.settings, order.tenant),
        is_shutting_down=portal.is_time_up,
        abandon=abandon,
    )
    ending = run_order(order, cast(Portal, portal), host)
    logger.info("%s has ended: %s.", describe(claim), ending.how)
    report(ending)


def _answer(question: Question, portal: RemotePortal) -> None:
    try:
        request: Request = wire.convert(Request, question.request)
        request = replace(request, endpoint=adapt(portal.settings, request.tenant, request.endpoint))
    except Failure as failure:
        reply = Reply.refuse("agent_outdated", _explain_unreadable(failure))
    except StepError as error:
        reply = Reply.refuse(error.code, error.message)
    else:
        portal.tenant = request.tenant
        portal.silence_seconds = math.ceil(request.seconds or UNLIMITED_REQUEST_SECONDS) + 2 * ANSWER_SECONDS
        signal.alarm(portal.silence_seconds)
        monitor = Monitor()
        monitor.secret_store = cast(Portal, portal)
        monitor.programs = portal.settings.programs.offer_to(request.tenant)
        reply = answer_request(request, monitor)
    _send(portal, question.path, Reply, reply, ANSWER_SECONDS)


def _send(portal: RemotePortal, path: str, kind: type, value: Any, seconds: float) -> None:
    try:
        portal.send(path, wire.encode(kind, value), seconds=seconds)
    except Failure as failure:
        if failure.code != Code.TOO_LARGE:
            raise
        error = f"The agent cannot send its result. {failure.detail}"
        # The step may have committed, which recovery finds out.
        small = Ending(Ended.IN_DOUBT, error=error) if kind is Ending else Reply.refuse("too_large", error)
        portal.send(path, wire.encode(kind, small), seconds=seconds)


def _explain_unreadable(failure: Failure) -> str:
    return f"The agent cannot read this work. Give it the portal's version and packages. {failure.detail}"
