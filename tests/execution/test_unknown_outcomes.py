"""A lost claim that cannot be settled in time, and what the next holder of its table makes of it."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.utils import timezone

from apps.engine.monitor import Monitor
from apps.execution import settling
from apps.execution.dispatch import claim_node
from apps.execution.heartbeat import Heartbeat
from apps.execution.jobs import run_step
from apps.execution.working import take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from tests.support.cast import reload
from tests.support.orders import list_loaded
from tests.support.running import run_now, start

pytestmark = pytest.mark.django_db(transaction=True)


class Died(BaseException):
    pass


def lose_worker(workflow, *, after_commit):
    """Do what a worker does, up to the point where it dies, and let its lease run out."""
    run = start(workflow)
    node = claim_node("default")

    def lock(tables):
        take_locks(node, tables)
        if not after_commit:
            raise Died

    with suppress(Died):
        run_step(node, Heartbeat(node, Monitor()), lock)
    Node.objects.filter(pk=node.pk).update(lease_until=timezone.now() - timedelta(seconds=5))
    settling.sweep_leases()
    return run, node


def test_a_commit_that_was_never_reported_is_a_success(orders, warehouse):
    run, _ = lose_worker(orders, after_commit=True)
    assert Lock.objects.get().state == "releasing"

    settling.settle_lost_claims("default")

    assert (reload(run).status, reload(run).loaded, run.nodes.count()) == ("success", 3, 1)
    assert str(orders.watermarks.get()) == "load: 3"


@pytest.mark.parametrize(("after_commit", "verdict"), [(True, "success"), (False, "error")])
def test_the_next_holder_settles_an_unknown_outcome(orders, warehouse, after_commit, verdict):
    run, node = lose_worker(orders, after_commit=after_commit)
    Node.objects.filter(pk=node.pk).update(lost_at=timezone.now() - timedelta(hours=1))
    Node.objects.filter(pk=node.pk).update(lease_until=timezone.now() - timedelta(seconds=5))
    settling.sweep_leases()
    assert (reload(run).status, reload(run).error_code, run.nodes.count()) == ("error", "outcome_unknown", 1)

    assert run_now(orders).status == "success"

    assert list_loaded(warehouse) == [1, 2, 3]
    assert (reload(node).status, reload(run).error_code) == (verdict, "worker_lost")
    assert not Lock.objects.exists()
