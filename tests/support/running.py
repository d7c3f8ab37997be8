"""Running workflows in the test's own process, through the same claims as a worker."""

from contextlib import closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from apps.engine.connection_pool import ConnectionPool
from apps.execution.actions.start import start_run
from apps.execution.worker import queue, rpc
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import take_locks, work_on
from apps.execution.worker.heartbeat import Heartbeat
from apps.execution.worker.jobs import run_step
from apps.execution.worker.recovery import sweep_leases
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from tests.support.cast import reload
from tests.support.waiting import wait_for


@pytest.fixture
def answered(monkeypatch):
    """Answer requests to workers in this process, as soon as they are sent."""
    monkeypatch.setattr(queue, "wake_for_request", rpc.answer_next_request)


@pytest.fixture
def unhurried(monkeypatch):
    """No time budget runs out in this process, however slow the machine. One of 0 s still gives one pass."""
    monkeypatch.setattr("apps.core.time_budget.time", SimpleNamespace(monotonic=lambda: 0))


def start(workflow, **options):
    return start_run(member=command_line_member(workflow.tenant), workflow=workflow, **options)


def work_off(agent="default"):
    """Work until nothing is ready. The test needs `transactional_db`, since the heartbeat is a thread."""
    with closing(ConnectionPool()) as pool:
        while node := claim_node(agent):
            work_on(node, pool=pool)


def run_now(workflow, **options):
    run = start(workflow, **options)
    work_off()
    return reload(run)


def wait_until_ended(run, timeout=30):
    wait_for(lambda: not reload(run).is_active, timeout=timeout)
    return reload(run)


def list_statuses(run):
    return dict(run.nodes.filter(is_current=True).values_list("path", "status"))


def read_log(run):
    return "\n".join(run.log.values_list("message", flat=True))


class Died(BaseException):
    pass


def lose_worker(workflow, *, after_commit, unanswered=False):
    """Do what a worker does, up to the point where it dies, and let its lease run out."""
    run = start(workflow)
    node = claim_node("default")

    def lock(tables):
        take_locks(node, tables)
        if not after_commit:
            raise Died

    with suppress(Died):
        run_step(node, Heartbeat(node), lock)
    long_ago = timezone.now() - timedelta(hours=1)
    Node.objects.filter(pk=node.pk).update(lease_until=long_ago)
    sweep_leases()
    if unanswered:
        Node.objects.filter(pk=node.pk).update(lease_until=long_ago, lost_at=long_ago)
        sweep_leases()
    return run, node
