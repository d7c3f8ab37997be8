"""Spare processes serve other tenants while one tenant's long steps fill a real worker."""

import json
import os
import signal

from apps.nodes.models import Node
from apps.tenants.models import Tenant
from tests.support.cast import apply, connect, reload
from tests.support.depot import GATE
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for


def start_steps(depot, slug, *, count=1, sql=GATE):
    """Start a run of parallel steps in the tenant. By default they last until the depot's gate opens."""
    tenant, is_new = Tenant.objects.get_or_create(slug=slug, defaults={"name": slug})
    if is_new:
        connect(tenant, "depot", depot.url)
    step = {"needs": [], "sql": {"connection": "depot", "run": sql}}
    steps = [{"id": f"step_{number}", **step} for number in range(count)]
    return start(apply(tenant, json.dumps({"name": f"load_{count}", "steps": steps})))


def wait_for_held(depot, count):
    wait_for(lambda: len(depot.list_sessions("advisory")) == count, what=f"{count} held steps")


def list_running():
    return sorted(Node.objects.filter(lease_until__isnull=False).values_list("tenant__slug", flat=True))


def test_other_tenants_run_while_long_steps_fill_the_slots(depot, start_worker):
    worker = start_worker()
    held = [start_steps(depot, "acme", count=8)]
    wait_for_held(depot, 4)

    assert wait_until_ended(start_steps(depot, "quick", count=2, sql="SELECT 1")).status == "success"
    assert list_running() == ["acme"] * 4

    held += [start_steps(depot, slug, count=2) for slug in "bcde"]
    wait_for_held(depot, 8)
    over_the_limit = start_steps(depot, "late", sql="SELECT 1")
    assert list_running() == ["acme"] * 4 + list("bcde")

    killed = Node.objects.get(tenant__slug="b", lease_until__isnull=False)
    assert reload(over_the_limit).status == "queued"
    os.kill(int(killed.worker.rpartition(":")[2]), signal.SIGKILL)
    assert wait_until_ended(over_the_limit).status == "success"

    depot.open_gate()
    assert {wait_until_ended(run).status for run in held if run.pk != killed.run_id} == {"success"}
    assert (worker.stop(), worker.members()) == (0, {})


def test_one_tenant_never_gets_more_than_the_concurrency(depot, start_worker):
    start_worker("--concurrency", 2)

    run = wait_until_ended(start_steps(depot, "acme", count=30, sql="SELECT pg_sleep(0.05)"), timeout=60)

    spans = list(run.nodes.values_list("started_at", "finished_at"))
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) == 2


def test_a_shutdown_hands_back_the_step_of_a_spare_process(depot, start_worker):
    worker = start_worker("--concurrency", 1, TOWPATH_SHUTDOWN_SECONDS=0.1)
    start_steps(depot, "acme")
    wait_for_held(depot, 1)
    start_steps(depot, "other")
    wait_for_held(depot, 2)

    assert worker.stop() == 0

    assert list(Node.objects.values_list("status", flat=True)) == ["queued", "queued"]
