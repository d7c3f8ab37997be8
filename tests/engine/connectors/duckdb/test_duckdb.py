"""The contract on DuckDB, and what is particular to it."""

import subprocess
import sys
from contextlib import contextmanager

import pyarrow as pa
import pytest

from apps.engine import ledger
from apps.engine.connectors import check_connection
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.duckdb import database, sandbox
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor


def test_modes(steps, duck):
    steps.load("id,v\n1,a\n2,b\n", duck, mode="merge", key=["id"])
    counts = steps.load("id,v\n1,a\n2,x\n2,B\n3,c\n", duck, mode="merge")
    assert (counts.inserted, counts.updated, counts.skipped) == (1, 1, 2)
    steps.load("id,v\n4,d\n", duck)
    assert duck.rows("SELECT string_agg(v, '' ORDER BY id) FROM t") == [("aBcd",)]
    assert steps.load("id,v\n1,z\n", duck, mode="replace").deleted == 4
    assert check_connection(duck.endpoint).endswith("2 tables")


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_one_file_is_source_and_target_with_a_watermark(follow, duck, mode):
    duck.run("""CREATE TABLE s (id int, "at" timestamp)""")
    feed = follow(duck, duck, mode)
    for number in (1, 2):
        duck.run(f"INSERT INTO s VALUES ({number}, '2024-01-01')")
        assert feed.run().loaded == 1
    assert not feed.has_work()
    assert feed.reset("t").deleted == 2
    feed.run()
    assert feed.ids == [1, 2]


def test_values_that_a_cast_would_round_are_rejected(steps, duck):
    duck.run("CREATE TABLE t (n utinyint, m decimal(4,1), l int[], e enum('a'))")
    rows = '1,1.5,"[1,2]",a\n256,1,[1],a\n1,1.55,[1],a\n1,1,[1.7],a\n1,1,[1],b\n'
    assert steps.load("n,m,l,e\n" + rows, duck, tolerate=100).loaded == 1
    assert [reject.column for reject in steps.rejects] == ["n", "m", "l", "e"]


def test_a_row_that_only_duckdb_refuses_fails_the_step(steps, duck):
    duck.run("CREATE TABLE p (id text PRIMARY KEY); INSERT INTO p VALUES ('old')")
    duck.run("CREATE TABLE t (id text REFERENCES p (id)); INSERT INTO t VALUES ('old')")
    with pytest.raises(StepError, match="cannot set such a row aside") as caught:
        steps.load("id\nsecret\nsecret\n", duck, mode="replace", tolerate=100)
    assert "secret" not in caught.value.message
    assert duck.rows("FROM t") == [("old",)]
    assert ledger.settle(duck.endpoint, steps.job.claim).outcome == "fenced"


def test_sql_binds_parameters_and_gives_outputs(steps, duck):
    steps.prepare(parameters={"v": "it's"})
    steps.sql(
        duck, "CREATE TABLE t (v text); INSERT INTO t VALUES (:v); SELECT v, 2 AS n FROM t WHERE v = :v"
    )
    assert steps.result.outputs == {"rows": 1, "v": "it's", "n": 2}
    assert ledger.settle(duck.endpoint, steps.job.claim).outcome == "done"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM read_csv('{}')",
        "COPY (SELECT 1) TO '{}'",
        "ATTACH '{}'",
        "SET memory_limit = '9GB'",
        "PRAGMA memory_limit = '9GB'",
    ],
)
def test_sql_reaches_no_file_or_setting(steps, duck, tmp_path, sql):
    (other := tmp_path / "other.csv").write_text("a\n1\n")
    with pytest.raises(StepError) as caught:
        steps.sql(duck, sql.format(other))
    assert (caught.value.code, other.read_text()) == ("not_allowed", "a\n1\n")


def test_stop_ends_the_statement_and_rolls_back(steps, duck, background):
    duck.run("CREATE TABLE t (id int)")
    monitor = steps.job.monitor
    running = background(
        steps.sql, duck, "INSERT INTO t VALUES (1); SELECT sum(range) FROM range(1e13::int8)"
    )
    while not running.done():
        if not monitor.stopped.wait(0.05) and not monitor.messages:
            continue
        monitor.stop()
    assert isinstance(running.exception(), Stopped)
    assert duck.rows("FROM t") == []


@contextmanager
def hold(duck, sql, *, read_only=False):
    """Another process has the file, and is killed at the end."""
    code = (
        f"import duckdb; c = duckdb.connect({duck.endpoint.path!r}, read_only={read_only}); "
        f"c.execute({sql!r}); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline()
        yield
        other.kill()


@pytest.mark.parametrize("read_only", [True, False])
def test_a_held_file_is_a_transient_error(steps, duck, monkeypatch, read_only):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.1)
    duck.run("CREATE TABLE t (id int)")
    sql = "SELECT 1" if read_only else "BEGIN; INSERT INTO t VALUES (9)"
    with hold(duck, sql, read_only=read_only), pytest.raises(StepError) as caught:
        steps.load("id\n1\n", duck)
    assert (caught.value.code, caught.value.transient) == ("database_locked", True)
    steps.load("id\n1\n", duck)
    assert duck.rows("FROM t") == [(1,)]


def test_rows_are_let_go_before_the_commit_and_the_memory_limit_comes_back(duck, monkeypatch):
    monkeypatch.setattr(sandbox, "TRIM_AFTER_BYTES", 0)
    duck.run("CREATE TABLE t (id bigint)")
    limit = "SELECT current_setting('memory_limit')"
    with database.DuckDB(duck.endpoint, Monitor()) as session:
        session.begin()
        table, before, allocated = (
            session.inspect(session.locate("t")),
            session.query(limit),
            pa.total_allocated_bytes(),
        )

        added = session.insert(
            table.name, table.columns, [pa.record_batch([number_rows(0, 250_000).cast("string")], ["id"])]
        )

        assert pa.total_allocated_bytes() - allocated < 250_000
        assert session.query("SELECT count(DISTINCT id) FROM t") == [(added,)] == [(250_000,)]
        assert session.query(limit) == before
