"""Runs that were under way when an upgrade made their definition invalid."""

from datetime import timedelta

import pytest
from django.utils import timezone

from apps.engine.job import Table
from apps.execution.dispatch import claim_node
from apps.execution.settling import sweep_leases
from apps.execution.stopping import stop_run
from apps.execution.working import take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from apps.workflows.models import Version
from tests.support.cast import reload
from tests.support.running import start, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def spoil(workflow):
    Version.objects.filter(workflow=workflow).update(source="name: broken")


def test_stop_ends_such_a_run(orders, operator):
    run = start(orders)
    spoil(orders)

    run = stop_run(member=operator, run=run)

    assert (run.status, run.error_code) == ("error", "invalid_definition")


def test_losing_its_worker_holds_up_no_other_lost_run(orders, prices):
    spoiled, sound = start(orders), start(prices)
    take_locks(claim_node("default"), [Table("key", "orders")])
    claim_node("default")
    spoil(orders)
    Node.objects.update(lease_until=timezone.now() - timedelta(hours=1))

    sweep_leases()
    work_off()

    assert [reload(run).status for run in (spoiled, sound)] == ["error", "success"]
    assert Lock.objects.get().state == "unsettled"
