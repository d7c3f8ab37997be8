import threading
from uuid import uuid4

import pytest

from apps.engine import ledger
from apps.engine.connectors import check_connection, connect_database
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from tests.support.waiting import wait_for

ENDLESS = {
    "mysql": "SELECT CONCAT(SLEEP(30)) AS v",
    "postgresql": "SELECT pg_sleep(30)::text AS v",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) AS v FROM n",
}
SLEEPERS = {
    "postgresql": "SELECT 1 FROM pg_stat_activity "
    "WHERE wait_event = 'PgSleep' AND datname = current_database()",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep' AND db = database()",
}


def stop_when_busy(steps, store, running):
    sleepers = SLEEPERS.get(store.system)
    wait_for(lambda: store.rows(sleepers) if sleepers else steps.job.monitor.messages)
    wait_for(lambda: steps.job.monitor.stop() or running.done())
    assert isinstance(running.exception(), Stopped)
    assert not sleepers or not store.rows(sleepers)


def test_stop_ends_a_statement_and_rolls_back(steps, target, background):
    target.run("CREATE TABLE t (id int)")
    running = background(steps.sql, target, f"INSERT INTO t VALUES (1); {ENDLESS[target.system]}")

    stop_when_busy(steps, target, running)

    assert target.rows("SELECT * FROM t") == []
    assert ledger.settle(target.endpoint, steps.job.claim).outcome == "fenced"


def test_stop_ends_a_source_query(steps, source, target, background):
    source.run("CREATE TABLE s (id int)")
    target.run("CREATE TABLE t (v text); INSERT INTO t VALUES ('old')")
    running = background(steps.copy, source, target, query=ENDLESS[source.system], mode="replace")

    stop_when_busy(steps, source, running)

    assert target.rows("SELECT * FROM t") == [("old",)]
    assert "towpath-reader" not in [thread.name for thread in threading.enumerate()]


def test_stop_ends_a_wait_for_a_sqlite_file(steps, sqlite, background):
    with sqlite.connect() as other:
        other.execute("BEGIN EXCLUSIVE")
        running = background(steps.sql, sqlite, "SELECT 1")
        wait_for(lambda: steps.job.monitor.activity)
        steps.job.monitor.stop()

        assert isinstance(running.exception(timeout=10), Stopped)


def test_recovery_after_commit_returns_what_the_step_did(steps, target):
    counts = steps.load("id,v\n1,a\n1,b\n", target, key="id", tolerate=50)

    settlement = ledger.settle(target.endpoint, steps.job.claim)

    assert (settlement.outcome, settlement.counts) == ("done", counts)
    assert settlement.warnings == steps.job.monitor.warnings != []


def test_a_claim_that_was_settled_first_cannot_write(steps, target):
    assert ledger.settle(target.endpoint, steps.job.claim).outcome == "fenced"

    with pytest.raises(StepError, match="given up"):
        steps.load("id,v\n1,a\n", target)

    assert not target.has_table("t")


def test_a_claim_that_comes_twice_writes_once(steps, target):
    steps.load("id,v\n1,a\n", target)
    steps.prepare(claim=steps.job.claim)

    with pytest.raises(CommitInDoubt):
        steps.load("id,v\n1,a\n", target)

    assert target.rows("SELECT * FROM t") == [(1, "a")]


def test_a_frozen_writer_cannot_commit_once_settled(steps, postgres):
    with (
        pytest.raises(StepError) as caught,
        connect_database(postgres.endpoint) as database,
        ledger.writing(database, steps.job),
    ):
        database.execute("CREATE TABLE t (id int)")
        settlement = ledger.settle(postgres.endpoint, steps.job.claim)

    assert settlement.outcome == "fenced"
    assert caught.value.transient
    assert not postgres.has_table("t")


def test_sqlite_cannot_be_settled_while_its_writer_lives(steps, sqlite, monkeypatch):
    monkeypatch.setattr(ledger, "SETTLE_ATTEMPTS", 1)
    with (
        connect_database(sqlite.endpoint) as database,
        ledger.writing(database, steps.job),
        pytest.raises(StepError, match="locked"),
    ):
        ledger.settle(sqlite.endpoint, steps.job.claim)

    assert ledger.settle(sqlite.endpoint, steps.job.claim).outcome == "done"


def test_partly_committed_sql_settles_as_open(steps, target):
    with pytest.raises(StepError, match="stays"):
        steps.sql(target, "CREATE TABLE t (id int); DELETE FROM nowhere", transaction=False)

    assert ledger.settle(target.endpoint, steps.job.claim).outcome == "open"


def test_each_copy_extends_its_stream(steps, target):
    for _ in range(2):
        steps.load("id,v\n1,a\n", target)

    assert target.rows("SELECT seq FROM towpath_ledger WHERE stream LIKE 'acme/%' ORDER BY seq") == [
        (1,),
        (2,),
    ]


def test_many_may_create_the_ledger_at_once(target, background):
    settling = [background(ledger.settle, target.endpoint, uuid4()) for _ in range(6)]

    assert {future.result().outcome for future in settling} == {"fenced"}


def test_without_the_privilege_the_ledgers_definition_is_shown(steps, postgres, make_store):
    role = f"guest_{uuid4().hex}"
    postgres.run(f"CREATE ROLE {role} LOGIN PASSWORD 'guest'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    postgres.run(f"CREATE TABLE t (id int, v text); GRANT ALL ON t TO {role}")
    guest = make_store("guest", url=f"postgresql://{role}:guest@{postgres.url.partition('@')[2]}")

    with pytest.raises(StepError, match="CREATE TABLE") as caught:
        steps.load("id,v\n1,a\n", guest)

    assert "Grant its user CREATE on the schema public" in caught.value.message
    assert "UPDATE and DELETE on it" in caught.value.message  # or rows of idle loads are never pruned
    postgres.run(caught.value.message.partition("run: ")[2].partition(";")[0])
    postgres.run(f"GRANT SELECT, INSERT, UPDATE ON towpath_ledger TO {role}")
    assert steps.load("id,v\n1,a\n", guest, mode="replace").loaded == 1


def test_the_servers_own_password_is_never_used(postgres, make_store, monkeypatch, tmp_path):
    password = postgres.endpoint.secrets["password"]
    (tmp_path / "pgpass").write_text(f"*:*:*:*:{password}\n")
    (tmp_path / "pgpass").chmod(0o600)
    (tmp_path / "services").write_text(f"[own]\npassword={password}\n")
    bare = make_store("bare", url=postgres.endpoint.display_url)

    with monkeypatch.context() as environment:
        environment.setenv("PGPASSWORD", password)
        environment.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
        environment.setenv("PGSERVICEFILE", str(tmp_path / "services"))
        environment.setenv("PGSERVICE", "own")
        assert check_connection(postgres.endpoint).startswith("PostgreSQL")
        with pytest.raises(StepError, match="no password supplied") as caught:
            check_connection(bare.endpoint)

    assert not caught.value.transient
