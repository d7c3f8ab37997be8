"""A lost claim that cannot be settled in time, and how the next holder of its table resolves it."""

from urllib.parse import urlsplit

import psycopg
import pytest

from apps.execution.actions.restart.service import restart_run
from apps.execution.worker import recovery
from apps.locks.models import Lock
from tests.support.cast import apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.running import list_statuses, lose_worker, run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_commit_that_was_never_reported_is_a_success(orders, warehouse):
    run, _ = lose_worker(orders, after_commit=True)
    assert Lock.objects.get().state == "releasing"

    recovery.recover_lost_nodes("default")

    assert (reload(run).status, reload(run).loaded, run.nodes.count()) == ("success", 3, 1)
    assert str(orders.watermarks.get()) == "load: 3"


@pytest.mark.parametrize(("after_commit", "verdict"), [(True, "success"), (False, "error")])
def test_the_next_holder_settles_an_unknown_outcome(orders, warehouse, after_commit, verdict):
    run, node = lose_worker(orders, after_commit=after_commit, unanswered=True)
    assert (reload(run).status, reload(run).error_code, run.nodes.count()) == ("error", "outcome_unknown", 1)

    assert run_now(orders).status == "success"

    assert list_loaded(warehouse) == [1, 2, 3]
    assert (reload(node).status, reload(run).error_code) == (verdict, "worker_lost")
    assert not Lock.objects.exists()


def test_steps_that_it_blocked_run_once_another_branch_has_settled_it(acme, orders):
    more = """\
      - {id: after, sql: {connection: warehouse, run: SELECT 1}}
      - {id: beside, needs: [], sql: {connection: warehouse, run: SELECT 1, writes: [orders]}}
    """
    run, _ = lose_worker(apply(acme, LOAD_ORDERS + more), after_commit=True, unanswered=True)
    assert list_statuses(run) == {"load": "error", "beside": "queued", "after": "skipped"}

    work_off()

    assert (reload(run).status, set(list_statuses(run).values())) == ("success", {"success"})


def test_a_connection_with_another_ledger_does_not_say_that_nothing_was_written(
    acme, shop, operator, postgres_url
):
    address, workflows = urlsplit(postgres_url), []
    with psycopg.connect(postgres_url, autocommit=True) as database:
        for name in ("early", "late"):
            # A role's tables, and so its ledger, go into the schema of its own name.
            database.execute(f"CREATE ROLE {name} LOGIN SUPERUSER PASSWORD 'secret'; CREATE SCHEMA {name}")
            connect(acme, name, f"postgresql://{name}:secret@{address.hostname}:{address.port}{address.path}")
            copy = (
                f"from: {{connection: shop, table: orders}}, to: {{connection: {name}, table: public.orders}}"
            )
            workflows.append(apply(acme, f"name: {name}\nsteps: [{{id: load, copy: {{{copy}}}}}]"))
        lost, _ = lose_worker(workflows[0], after_commit=True, unanswered=True)
        assert run_now(workflows[1]).status == "success"
        assert (reload(lost).error_code, Lock.objects.count()) == ("outcome_unknown", 0)

        restart_run(member=operator, run=lost)
        work_off()

        assert reload(lost).status == "success"
        assert database.execute("SELECT count(*) FROM public.orders").fetchone() == (6,)
