"""The limits that a server puts on a role."""

import psycopg
import pytest

from apps.engine.connectors import busy, check_connection
from apps.engine.connectors.postgresql.errors import translate
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from tests.support.waiting import wait_for

TIMEOUTS = ("statement", "lock", "idle_in_transaction_session", "idle_session")


def test_a_roles_timeouts_do_not_end_a_slow_copy(steps, postgres, guest, background):
    guest.run("CREATE TABLE t (id int)")
    postgres.run("".join(f"ALTER ROLE {guest.role} SET {name}_timeout = '1s';" for name in TIMEOUTS))
    slow = "SELECT 1 AS id FROM pg_sleep(1.1)"
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND waitstart < clock_timestamp() - interval '1.1s'"

    with postgres.connect() as other:
        other.execute("BEGIN; LOCK TABLE t IN SHARE MODE")
        running = background(steps.copy, guest, guest, query=slow, mode="merge", key="id")
        wait_for(lambda: running.done() or postgres.rows(waiting))

    assert running.result().loaded == 1


@pytest.mark.parametrize("transaction", [True, False])
def test_sql_keeps_only_the_roles_lock_timeout(steps, postgres, guest, transaction):
    postgres.run("".join(f"ALTER ROLE {guest.role} SET {name}_timeout = '1min';" for name in TIMEOUTS))
    shown = ", ".join(f"current_setting('{name}_timeout') AS {name}" for name in TIMEOUTS)

    steps.sql(guest, f"SELECT {shown}", transaction=transaction)

    assert [steps.result.outputs[name] for name in TIMEOUTS] == ["0", "1min", "0", "0"]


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


@pytest.mark.parametrize(
    "said",
    ["out of memory for query result", "consuming input failed: cannot allocate memory for input buffer"],
)
def test_the_worker_running_out_of_memory_is_not_blamed_on_the_network(postgres, said):
    error = translate(psycopg.OperationalError(said), postgres.endpoint)

    assert (error.code, "Give the worker more memory" in error.message) == ("out_of_memory", True)
