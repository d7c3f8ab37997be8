"""Running workflows in the test's own process, through the same claims as a worker."""

from contextlib import closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.db import connection
from django.utils import timezone

from apps.engine.connection_pool import ConnectionPool
from apps.engine.worker.heartbeat import Heartbeat
from apps.engine.worker.host import Host
from apps.engine.worker.run import run_order
from apps.execution.actions.start import start_run
from apps.execution.worker import queue, rpc
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.node_portal import NodePortal
from apps.execution.worker.recovery import sweep_leases
from apps.execution.worker.table_locks import take_locks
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


def run_step(node, lock=None):
    """Run a node as a worker does, but record no ending. `lock` is called before it takes its locks."""
    portal = NodePortal(node)
    order, take = portal.make_order(), portal.take_locks
    if lock:
        portal.take_locks = lambda tables: lock(tables) or take(tables)
    return run_order(order, portal, Host(programs=settings.TOWPATH_PROGRAMS, close_thread=close_connection))


def make_heartbeat(node):
    portal = NodePortal(node)
    return Heartbeat(portal.make_order(), portal, Host(close_thread=close_connection))


def close_connection():
    connection.close()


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
        run_step(node, lock)
    long_ago = timezone.now() - timedelta(hours=1)
    Node.objects.filter(pk=node.pk).update(lease_until=long_ago)
    sweep_leases()
    if unanswered:
        Node.objects.filter(pk=node.pk).update(lease_until=long_ago, lost_at=long_ago)
        sweep_leases()
    return run, node
