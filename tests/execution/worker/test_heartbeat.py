from types import SimpleNamespace

import pytest
from django.db import connection

from apps.execution.worker import heartbeat as heartbeat_module
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.heartbeat import Heartbeat
from tests.support.running import start

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(
    ("query_seconds", "lease_seconds", "pause_seconds"),
    [(0.001, 20, 0.2), (0.1, 20, 1), (3, 20, 2), (0.5, 2, 0.5)],
    ids=["fast", "slow", "at most two seconds", "at most a quarter of the lease"],
)
def test_a_heartbeat_backs_off_from_a_slow_database(
    prices, settings, monkeypatch, query_seconds, lease_seconds, pause_seconds
):
    start(prices)
    node, pauses = claim_node("default"), []
    settings.TOWPATH_LEASE_SECONDS = lease_seconds
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heartbeat_module, "time", clock)
    heartbeat = Heartbeat(node)
    heartbeat._ended = SimpleNamespace(wait=pauses.append, is_set=lambda: len(pauses) == 4)

    def delay(execute, *arguments):
        clock.now += query_seconds
        return execute(*arguments)

    with connection.execute_wrapper(delay):
        heartbeat.run()

    assert pauses[1:] == pytest.approx([pause_seconds] * 3)
