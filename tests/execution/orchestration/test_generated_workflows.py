"""Generated workflows, with random worker outcomes. The test acts as the workers, through real claims."""

import json
from datetime import timedelta
from itertools import count

from django.db import transaction
from django.db.models import Sum
from django.utils import timezone
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from apps.core.db.locks import lock_run
from apps.engine.errors import Stopped
from apps.engine.job import Table
from apps.engine.monitor import Counts
from apps.execution.actions.restart.service import explain_no_restart, restart_run
from apps.execution.actions.stop import stop_run
from apps.execution.orchestration.advance import finish_node
from apps.execution.orchestration.finish import Outcome
from apps.execution.orchestration.lock_waiters import wake_forgotten_waiters
from apps.execution.worker.claims import reload_held
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.recovery import sweep_leases
from apps.execution.worker.table_locks import MustWait, take_locks
from apps.locks.models import Lock
from apps.nodes.models import CONTAINERS, Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE, SUCCEEDED
from tests.support.cast import apply, reload
from tests.support.running import start


def make_steps(random, ids, depth=0):
    steps = []
    for _ in range(random.randint(1, 3)):
        step = {"id": f"s{next(ids)}"}
        if random.random() < 0.6:
            step["needs"] = [earlier["id"] for earlier in steps if random.random() < 0.4]
        if depth < 2 and random.random() < 0.35:
            step["steps"] = make_steps(random, ids, depth + 1)
        else:
            step["sql"] = {
                "connection": "warehouse",
                "run": "SELECT 1",
                "writes": random.sample("abc", random.randint(0, 2)),
            }
        options = {
            "for_each": {
                "items": list(range(random.randint(0, 3))),
                "as": f"i{step['id']}",
                "parallel": random.randint(1, 2),
                "stop_on_error": random.random() < 0.3,
            },
            "if": random.choice(["false", "true", "1 / 0"]),
            "retries": 1,
            "ignore_errors": True,
        }
        step |= {key: value for key, value in options.items() if random.random() < 0.22}
        if depth < 2 and random.random() < 0.12:
            step["on_error"] = make_steps(random, ids, 2)
        steps.append(step | {"retry_delay": "0s"})
    return steps


class Workers:
    def __init__(self, random):
        self.random = random
        self.busy = []
        self.succeeded = set()

    def claim(self):
        wake_forgotten_waiters()  # Nothing commits here, so it is left to the scheduler.
        node = claim_node("default")
        if node is None:
            return False
        assert (node.run_id, node.path) not in self.succeeded or "on_error" in node.path
        check_needs(node)
        if self.random.random() < 0.08:
            Node.objects.filter(pk=node.pk).update(lease_until=timezone.now() - timedelta(seconds=1))
            sweep_leases()
            return True
        try:
            take_locks(node, [Table(name, name) for name in node.spec.sql.writes])
        except MustWait:
            return True
        except Stopped:
            raise AssertionError("A stopped run's node was claimed") from None
        assert not {*node.spec.sql.writes} & {name for other in self.busy for name in other.spec.sql.writes}
        self.busy.append(node)
        return True

    def finish(self, luck):
        if not self.busy:
            return False
        node = self.busy.pop(self.random.randrange(len(self.busy)))
        with lock_run(node.tenant_id, node.run_id) as now:
            node = reload_held(node)
            if self.random.random() < luck:
                outcome = Outcome("success", Counts(received=1, loaded=1))
                self.succeeded.add((node.run_id, node.path))
            elif node.status == "stopping":
                outcome = Outcome("cancelled")
            else:
                outcome = Outcome("failed", Counts(received=1), error_code="bad", error="It failed.")
            finish_node(node, outcome, now)
        return True

    def work(self, member, *, luck):
        for _ in range(3000):
            active = list(Run.objects.active())
            if active and luck < 1 and self.random.random() < 0.02:
                stop_run(member=member, run=self.random.choice(active))
            moves = [self.claim, lambda: self.finish(luck)]
            self.random.shuffle(moves)
            if not any(move() for move in moves):
                return
        raise AssertionError("The runs never end")


def check_needs(node):
    for one in [node, *Node.objects.filter(pk__in=node.ancestors)]:
        assert one.is_current and one.status == "running"
        siblings = node.run.nodes.filter(parent=one.parent_id, is_current=True)
        if one.iteration:
            assert siblings.filter(status__in=ACTIVE).count() <= one.spec.for_each.parallel
        elif one.kind != "handler":
            needs = one.definition.outline.places[one.step].chain[-1][0].needs[one.step]
            ended_well = siblings.filter(step__in=needs, status__in=[*SUCCEEDED, "skipped"], is_blocked=False)
            assert ended_well.count() == len(needs)


def check_ended(run):
    run = reload(run)
    leaves = run.nodes.filter(is_current=True).exclude(kind__in=CONTAINERS)
    paths = list(run.nodes.filter(is_current=True).values_list("path", flat=True))
    assert not run.is_active and not run.nodes.filter(status__in=ACTIVE).exists()
    assert run.received == (leaves.aggregate(rows=Sum("received"))["rows"] or 0)
    assert len(paths) == len(set(paths))
    assert bool(run.error) == (run.status in ("failed", "error"))
    assert not Lock.objects.exists()
    return run


@settings(max_examples=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_every_run_ends_in_order_with_one_writer_to_a_table(acme, warehouse, tenant_admin, random):
    ids = count()
    definition = {"name": "any", "steps": make_steps(random, ids), "restart_delay": "0s"}
    definition |= {
        "restart_count": random.randint(0, 1),
        "on_error": random.choice([[], make_steps(random, ids, 2)]),
    }
    with transaction.atomic():
        workflow = apply(acme, json.dumps(definition))
        runs, workers = [start(workflow), start(workflow)], Workers(random)

        workers.work(tenant_admin, luck=0.7)
        for run in [check_ended(run) for run in runs]:
            if not explain_no_restart(tenant_admin, run):
                restart_run(member=tenant_admin, run=run, newest=random.random() < 0.5)
        workers.work(tenant_admin, luck=1)

        for run in [check_ended(run) for run in runs]:
            assert run.status in SUCCEEDED or run.error_code in ("bad_formula", "worker_lost")

        workers.succeeded.clear()
        chosen = random.choice(list(runs[0].nodes.filter(is_current=True, is_blocked=False)))
        restart_run(member=tenant_admin, run=runs[0], node=chosen, newest=random.random() < 0.5)
        workers.work(tenant_admin, luck=1)
        check_ended(runs[0])
        transaction.set_rollback(True)
