"""What a pooler in transaction mode asks of a step. Part of the contract suite runs through one too."""

import psycopg
import pytest

from apps.engine import ledger
from apps.engine.connectors import busy, connect_database
from apps.engine.connectors.postgresql import connect
from apps.engine.errors import StepError, Stopped
from tests.support.waiting import wait_for

SESSION_STATE = """
    SET search_path = other; SET app.customer = 'acme'; CREATE TEMP TABLE passing AS SELECT 7 AS id;
    PREPARE one AS SELECT 1; SELECT pg_advisory_lock(1)
"""
LIST_STATE = """
    SELECT name FROM pg_settings WHERE source = 'session'
    UNION ALL SELECT relname FROM pg_class WHERE relpersistence = 't' AND relnamespace = pg_my_temp_schema()
    UNION ALL SELECT name FROM pg_prepared_statements
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT setting FROM current_setting('app.customer', true) setting WHERE setting <> ''
"""


@pytest.fixture
def pooled(make_store):
    return make_store("pooled", "pgbouncer")


@pytest.fixture
def narrow(postgres, make_store, narrow_pgbouncer):
    return make_store("narrow", url=narrow_pgbouncer.route(postgres.url))


def list_state(store):
    # The pooler itself sets these for each client.
    return {name for (name,) in store.rows(LIST_STATE)} - {"application_name", "client_encoding"}


def test_values_are_exact_whatever_the_roles_defaults(steps, pooled, postgres):
    pooled.run(
        r"""CREATE TABLE s AS SELECT 1234567::real AS r, 0.1::float8 + 0.2 AS f, date '2024-03-10' AS d,
        interval '-1 day +02:00' AS i, '\x00ff'::bytea AS b, '{a,NULL}'::text[] AS a"""
    )

    steps.copy(pooled, postgres, table="s", mode="merge", key="d")
    steps.copy(postgres, pooled, table="t", mode="merge", key="d")

    assert postgres.rows("TABLE t") == pooled.rows("TABLE t") == pooled.rows("TABLE s")


def test_a_copy_leaves_nothing_in_the_pool(steps, postgres, narrow, sqlite):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, v text)")

    for text in ("id,v\n", "id,v\n1,a\n"):
        steps.load(text, narrow, mode="merge")
        assert list_state(narrow) == set()
    steps.copy(narrow, sqlite, table="t")

    assert list_state(narrow) == set()


@pytest.mark.parametrize("transaction", [True, False])
@pytest.mark.parametrize("ending", ["SELECT 1", "SELECT 1 / 0", "DROP TABLE nowhere"])
def test_sql_leaves_nothing_in_the_pool(steps, narrow, transaction, ending):
    if ending == "SELECT 1":
        steps.sql(narrow, f"{SESSION_STATE}; {ending}", transaction=transaction)
    else:
        with pytest.raises(StepError, match=r"line 4.*(by zero|nowhere)"):
            steps.sql(narrow, f"{SESSION_STATE}; {ending}", transaction=transaction)

    assert list_state(narrow) == set()


def test_sql_outside_a_transaction_keeps_its_session_and_commits_each_statement(steps, pooled):
    pooled.run(
        """CREATE SCHEMA other; CREATE TABLE other.t (id int);
        CREATE PROCEDURE other.add(INOUT f float8) LANGUAGE plpgsql AS
            'BEGIN INSERT INTO t VALUES (4); COMMIT; f := f + 0.2; END'"""
    )
    script = f"""{SESSION_STATE};
        INSERT INTO t TABLE passing; VACUUM t; CREATE INDEX CONCURRENTLY ON t (id);
        BEGIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; INSERT INTO t VALUES (1); ROLLBACK;
        BEGIN; INSERT INTO t VALUES (2); COMMIT AND CHAIN; DELETE FROM t; ROLLBACK;
        INSERT INTO t VALUES (3) RETURNING id; CALL add(0.1)"""

    steps.sql(pooled, script, transaction=False)
    assert steps.result.outputs["f"] == "0.30000000000000004"
    with pytest.raises(StepError, match="stays"):
        steps.sql(pooled, "INSERT INTO other.t VALUES (5) RETURNING id; SELECT 1 / 0", transaction=False)
    with pytest.raises(StepError, match="Add COMMIT"):
        steps.sql(pooled, "BEGIN; INSERT INTO other.t VALUES (6)", transaction=False)

    assert pooled.rows("SELECT array_agg(id ORDER BY id) FROM other.t") == [([2, 3, 4, 5, 7],)]


@pytest.mark.parametrize("by", ["stop", "settling"])
def test_sql_outside_a_transaction_can_be_ended(steps, pooled, background, by):
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    running = background(steps.sql, pooled, "DO 'BEGIN PERFORM pg_sleep(60); END'", transaction=False)
    wait_for(lambda: pooled.rows(sleeping))

    if by == "stop":
        wait_for(lambda: steps.job.monitor.stop() or running.done())
    else:
        assert ledger.settle(pooled.endpoint, steps.job.claim).outcome == "open"

    assert isinstance(running.exception(), Stopped if by == "stop" else StepError)
    wait_for(lambda: not pooled.rows(sleeping))


def test_a_frozen_writer_is_ended_through_the_pooler(steps, pooled):
    with (
        pytest.raises(StepError),
        connect_database(pooled.endpoint) as database,
        ledger.writing(database, steps.job),
    ):
        database.execute("CREATE TABLE t (id int)")
        settlement = ledger.settle(pooled.endpoint, steps.job.claim)

    assert (settlement.outcome, pooled.has_table("t")) == ("fenced", False)


def test_a_full_pool_is_named_as_the_cause(steps, narrow, monkeypatch):
    monkeypatch.setattr(connect, "ANSWER_SECONDS", 0.2)
    monkeypatch.setattr(connect, "MAX_PID", 0)  # One made-up id in a thousand looks real.
    monkeypatch.setattr(busy, "WAIT_SECONDS", 0)

    with psycopg.connect(narrow.url) as other, pytest.raises(StepError, match="no free connection"):
        other.execute("SELECT 1")
        steps.sql(narrow, "SELECT 1")
