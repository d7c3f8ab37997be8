"""The limits that a server puts on a role."""

import pytest

from apps.engine.connectors import busy, check_connection
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from tests.support.waiting import wait_for


@pytest.fixture
def crowded(postgres, guest):
    postgres.run(f"ALTER ROLE {guest.role} CONNECTION LIMIT 0")
    return guest


def test_a_step_waits_for_a_free_connection(steps, postgres, crowded, background):
    running = background(steps.load, "id,v\n1,a\n", crowded)
    wait_for(lambda: running.done() or "Waiting up to" in steps.log)
    postgres.run(f"ALTER ROLE {crowded.role} CONNECTION LIMIT 5")

    assert running.result().loaded == 1


def test_stop_ends_the_wait_for_a_connection(steps, crowded, background):
    running = background(steps.sql, crowded, "SELECT 1")
    wait_for(lambda: running.done() or "Waiting up to" in steps.log)
    steps.job.monitor.stop()

    assert isinstance(running.exception(), Stopped)


def test_too_many_connections_is_named_as_the_cause(steps, crowded, monkeypatch):
    monitor = Monitor()
    with pytest.raises(StepError, match="Raise its connection limit"), monitor.stopping_after(30):
        check_connection(crowded.endpoint, monitor)
    monkeypatch.setattr(busy, "WAIT_SECONDS", 0)

    with pytest.raises(StepError, match="too many connections for role") as caught:
        steps.sql(crowded, "SELECT 1")

    assert (caught.value.code, "reachable" in caught.value.message) == ("too_many_connections", False)
