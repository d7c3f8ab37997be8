from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from apps.execution.transitions import database_now, transition
from tests.support.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True)

WAITING_SINCE = "SELECT waitstart FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return (cursor.fetchone() or [None])[0]


def take_a_turn():
    try:
        with transition() as now:
            return now, ask("SHOW lock_timeout")
    finally:
        connection.close()


def test_a_waiter_leaves_the_queue_and_joins_it_again_until_its_turn_comes():
    if connection.vendor != "postgresql":
        pytest.skip("SQLite has no queue")
    with ThreadPoolExecutor(1) as pool:
        with transition():
            turn = pool.submit(take_a_turn)
            first = wait_for(lambda: ask(WAITING_SINCE))
            wait_for(lambda: ask(WAITING_SINCE) not in (None, first))
            held_until = database_now()
        granted_at, later_limit = turn.result()

    assert (granted_at > held_until, later_limit) == (True, "0")
