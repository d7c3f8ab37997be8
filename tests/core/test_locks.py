import threading

import pytest
from django.db import OperationalError, transaction

from apps.core.db.locks import Busy, database_now, lock_run, lock_site, lock_tenant, retry_on_deadlock
from apps.tenants.models import Tenant
from tests.support.races import ask, held, in_background, on_postgresql, race
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)

WAITING_SINCE = "SELECT waitstart FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


def take(lock):
    with lock as now:
        return now


@on_postgresql
def test_a_waiter_leaves_the_queue_and_joins_it_again_until_its_turn_comes():
    with lock_tenant(1):
        turn = in_background(take, lock_tenant(1))
        first = wait_for(lambda: ask(WAITING_SINCE))
        wait_for(lambda: ask(WAITING_SINCE) not in (None, first))
        held_until = database_now()

    assert turn.result(30) > held_until


@on_postgresql
@pytest.mark.parametrize("wait", [0, 0.05])
@pytest.mark.parametrize(
    ("holder", "excluded"),
    [
        (lock_site, {"tenant", "run", "sibling", "same table", "other tenant"}),
        (lambda: lock_tenant(1), {"tenant", "run", "sibling"}),
        (lambda: lock_run(1, 1), {"tenant", "run"}),
        (lambda: lock_run(1, 1, tables=["ab"]), {"tenant", "run", "same table"}),
    ],
)
def test_a_lock_excludes_only_what_it_must(holder, excluded, wait):
    others = {
        "tenant": lock_tenant(1, wait=wait),
        "run": lock_run(1, 1, wait=wait),
        "sibling": lock_run(1, 2, wait=wait),
        "same table": lock_run(2**40, 3, tables=["cd", "ab"], wait=wait),
        "other tenant": lock_tenant(2**40, wait=wait),
    }
    busy = set()
    with held(holder):
        for name, other in others.items():
            try:
                take(other)
            except Busy:
                busy.add(name)

    assert busy == excluded


@on_postgresql
def test_one_prepared_statement_locks_any_number_of_tables():
    def lock_tables(count):
        with lock_run(1, 1, tables=[f"{number:x}" for number in range(count)]):
            taken = ask(
                "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            )
            assert taken == 3 + count
            return ask("SELECT count(*) FROM pg_prepared_statements")

    assert lock_tables(0) == lock_tables(1) == lock_tables(200)


@on_postgresql
def test_the_limits_on_idling_and_waiting_hold_inside_a_lock():
    with lock_run(1, 1):
        assert (ask("SHOW idle_in_transaction_session_timeout"), ask("SHOW lock_timeout")) == ("10s", "10s")


def test_the_lock_of_a_run_cannot_become_that_of_its_tenant():
    with lock_tenant(1), lock_run(1, 1):
        take(lock_tenant(1))
    with lock_run(1, 1), pytest.raises(RuntimeError, match="deadlock"):
        take(lock_tenant(1))


@on_postgresql
def test_the_loser_of_a_deadlock_tries_again(acme, globex):
    both_began, losers = threading.Barrier(2), []

    @retry_on_deadlock
    def rename(first, second):
        try:
            with transaction.atomic():
                ask("SET LOCAL deadlock_timeout = '20ms'")
                Tenant.objects.filter(pk=first.pk).update(name=first.slug)
                if not losers:
                    both_began.wait(30)
                Tenant.objects.filter(pk=second.pk).update(name=first.slug)
        except OperationalError:
            losers.append(first.slug)
            raise

    race(lambda: rename(acme, globex), lambda: rename(globex, acme))

    assert list(Tenant.objects.values_list("name", flat=True)) == 2 * losers
