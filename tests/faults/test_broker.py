import time

import psycopg
import pytest
from redis import Redis

from apps.execution.worker.queue import wake_workers
from tests.support import stack
from tests.support.cast import apply, connect, reload
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(not stack.PRODUCTION, reason="runs with the production stack")

GATED = "name: gated\nsteps: [{id: wait, sql: {connection: db, run: SELECT pg_advisory_xact_lock(1)}}]"


def test_a_worker_that_took_a_wakeup_while_redis_was_down_takes_more(acme, postgres_url, start_worker):
    connect(acme, "db", postgres_url)
    gated = apply(acme, GATED)
    start_worker("--concurrency", 1)
    with psycopg.connect(postgres_url, autocommit=True) as gate, Redis.from_url(stack.redis.url) as broker:
        gate.execute("SELECT pg_advisory_lock(1)")
        start(gated)
        wait_for(lambda: gate.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        # With one more wake-up it holds its limit, and only the recovery and export workers still poll.
        second = start(gated)
        wait_for(lambda: broker.info()["blocked_clients"] <= 2)
        stack.redis.process.stop()
        try:
            gate.execute("SELECT pg_advisory_unlock(1)")
            wait_until_ended(second)
            time.sleep(0.5)  # Nothing shows that the wake-up was taken.
        finally:
            stack.redis.process.start()

    def is_taken_up():
        # As the scheduler would, since a wake-up sent on the old connection is lost.
        wake_workers("default")
        return reload(third).status == "success"

    third = start(gated)
    wait_for(is_taken_up, timeout=20)
