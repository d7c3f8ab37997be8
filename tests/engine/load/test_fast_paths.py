"""Each quick way to move rows gives the same rows and rejects as the plain one."""

import sqlite3

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.engine.connectors.postgresql import binary_copy
from apps.engine.connectors.sql import row_batches
from apps.engine.connectors.sqlite import database as sqlite_database
from apps.engine.errors import StepError, Stopped
from apps.engine.load import bisect
from tests.support.waiting import wait_for

few = settings(max_examples=12, suppress_health_check=list(HealthCheck))
TEXTS = st.none() | st.text('a\\\t\r\n",.Né\ufeff', max_size=4) | st.sampled_from([r"\N", r"\."])
MIXED = """
    id int, name varchar(4), price numeric, weight float8, at timestamptz, span interval, tags text[],
    raw bytea
"""
MIXED_ROWS = st.tuples(
    st.none() | st.integers(-3, 3),
    TEXTS,
    st.none() | st.decimals(-(10**20), 10**20, places=3),
    st.none() | st.floats(),
    st.sampled_from([None, "infinity", "0044-03-15 12:00+00 BC", "2024-03-10 02:30:00.000001+05"]),
    st.none() | st.timedeltas().filter(lambda span: abs(span.days) < 10**6),
    st.none() | st.lists(TEXTS, max_size=2),
    st.none() | st.binary(max_size=3),
)


@pytest.fixture
def binary_copies(monkeypatch):
    """The table of each copy that started a binary copy, in chunks of a row or two."""
    tables, relay = [], binary_copy.relay
    monkeypatch.setattr(binary_copy, "CHUNK_BYTES", 100)
    monkeypatch.setattr(binary_copy, "relay", lambda *given: tables.append(given[3].name) or relay(*given))
    return tables


@few
@given(
    rows=st.lists(MIXED_ROWS, min_size=1, max_size=12),
    rule=st.sampled_from(["", "NOT NULL", "CHECK (id > -3)", "UNIQUE"]),
)
def test_passing_bytes_through_gives_what_checking_each_row_gives(steps, postgres, binary_copies, rows, rule):
    ruled = MIXED.replace("id int", f"id int {rule}")
    postgres.run(f"DROP TABLE IF EXISTS s, t, u; CREATE TABLE s ({MIXED})")
    postgres.run(f"CREATE TABLE t ({ruled}); CREATE TABLE u ({ruled})")
    with postgres.connect() as connection:
        connection.cursor().executemany(f"INSERT INTO s VALUES ({', '.join(['%s'] * 8)})", rows)
    binary_copies.clear()

    def copy(table, **options):
        counts = steps.copy(
            postgres, postgres, table="s", to=table, options={"max_error_percent": 100, **options}
        )
        rejects = [(reject.line, reject.code, reject.column, reject.row) for reject in steps.rejects]
        return counts, rejects, postgres.rows(f"SELECT {table}::text FROM {table} ORDER BY 1")

    passed, checked = copy("t"), copy("u", where="true")

    assert binary_copies == ["t"]
    assert passed == checked
    assert set(passed[2]) <= set(postgres.rows("SELECT s::text FROM s"))
    assert len(passed[2]) + len(passed[1]) == len(rows)


@pytest.mark.parametrize(
    ("given_type", "held_type", "value", "held"),
    [
        ("int", "real", "5", ["5"]),
        ("numeric(6,3)", "numeric(6,2)", "1.005", []),
        ("timestamp", "timestamp(0)", "2024-03-10 02:30:00.5", []),
        ("mood[]", "mood[]", "{glad}", ["{glad}"]),
        ("regtype", "regtype", "mood", ["mood"]),
    ],
)
def test_bytes_that_could_mean_something_else_are_not_passed_through(
    steps, make_store, postgres, binary_copies, given_type, held_type, value, held
):
    shop, mood = make_store("shop", "postgresql"), "CREATE TYPE mood AS ENUM ('glad')"
    shop.run(f"{mood}; CREATE TABLE s (v {given_type}); INSERT INTO s VALUES ('{value}')")
    postgres.run(f"{mood}; CREATE TABLE t (v {held_type})")

    steps.copy(shop, postgres, table="s", options={"max_error_percent": 100})

    assert binary_copies == []
    assert [text for (text,) in postgres.rows("SELECT v::text FROM t")] == held


def test_renamed_columns_pass_through_and_dropped_rows_are_counted(steps, postgres, binary_copies):
    postgres.run("""
        CREATE TABLE s AS SELECT -i AS other, i AS id FROM generate_series(1, 30) i; CREATE TABLE t (n int);
        CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN RETURN CASE WHEN NEW.n % 2 = 1 THEN NEW END; END';
        CREATE TRIGGER odd BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION odd()
    """)

    counts = steps.copy(postgres, postgres, table="s", options={"columns": ["id"], "rename": {"id": "n"}})

    assert binary_copies == ["t"]
    assert (counts.received, counts.loaded, counts.skipped) == (30, 15, 15)
    assert postgres.rows("SELECT sum(n) FROM t") == [(225,)]


def test_a_source_that_fails_halfway_loads_nothing_and_blames_no_row(steps, postgres, binary_copies):
    postgres.run("CREATE TABLE t (id int)")

    with pytest.raises(StepError, match="division by zero"):
        steps.copy(postgres, postgres, query="SELECT 1 / (50 - i) AS id FROM generate_series(1, 60) i")

    assert (binary_copies, steps.rejects, postgres.rows("SELECT * FROM t")) == (["t"], [], [])


def test_passing_through_shows_progress_and_can_be_stopped(steps, postgres, binary_copies, background):
    postgres.run("CREATE TABLE t (id int)")
    query = "SELECT i AS id FROM generate_series(1, 9000) i WHERE i < 9000 OR pg_sleep(60 + 0 * i) IS NULL"
    monitor = steps.job.monitor
    copying = background(steps.copy, postgres, postgres, query=query)
    wait_for(lambda: monitor.counts.loaded > 1000)

    wait_for(lambda: monitor.stop() or copying.done())

    with pytest.raises(Stopped):
        copying.result()
    assert (binary_copies, postgres.rows("SELECT * FROM t")) == (["t"], [])
    assert not postgres.rows("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")


@pytest.mark.parametrize("target", ["postgresql", "sqlite"], indirect=True)
@few
@given(
    rows=st.lists(st.tuples(st.integers(0, 30), st.integers(-1, 9), TEXTS), min_size=1, max_size=30),
    stride=st.integers(1, 40),
    mode=st.sampled_from(["append", "merge"]),
)
def test_bulk_writes_take_and_refuse_what_single_inserts_do(
    steps, sqlite, target, monkeypatch, rows, stride, mode
):
    if mode == "merge":
        rows = list({row[0]: row for row in rows}.values())
    monkeypatch.setattr(bisect, "FIRST_STRIDE", stride)
    monkeypatch.setattr(sqlite_database, "STATEMENT_VALUES", 12)
    columns = "id int UNIQUE, shop int CHECK (shop >= 0) REFERENCES shops, name text"
    target.run(
        "DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS u; DROP TABLE IF EXISTS shops;"
        "CREATE TABLE shops (id int PRIMARY KEY); INSERT INTO shops VALUES (-1), (1), (2), (3), (4), (5);"
        f"CREATE TABLE t ({columns}); CREATE TABLE u ({columns})"
    )
    sqlite.run("DROP TABLE IF EXISTS s; CREATE TABLE s (id int, shop int, name text)")
    with sqlite.connect() as connection:
        connection.executemany("INSERT INTO s VALUES (?, ?, ?)", rows)
    refused = []
    with target.connect() as connection:
        if target.system == "sqlite":
            connection.execute("PRAGMA foreign_keys = ON")
        marks = ", ".join(["?" if target.system == "sqlite" else "%s"] * 3)
        for line, row in enumerate(rows, 1):
            try:
                connection.execute(f"INSERT INTO u VALUES ({marks})", row)
            except (psycopg.IntegrityError, sqlite3.IntegrityError):
                refused.append(line)

    steps.copy(
        sqlite,
        target,
        table="s",
        mode=mode,
        key=["id"] * (mode == "merge"),
        options={"max_error_percent": 100},
    )

    assert sorted(reject.line for reject in steps.rejects) == refused
    assert target.rows("SELECT * FROM t ORDER BY id") == target.rows("SELECT * FROM u ORDER BY id")


def test_refused_rows_are_found_where_the_rules_cannot_be_asked_about(steps, postgres):
    postgres.run("CREATE TABLE t (id int CHECK (10 / id > 0))")

    steps.load("id\n1\n0\n-1\n2\n", postgres, tolerate=100)

    assert postgres.rows("SELECT id FROM t") == [(1,), (2,)]
    assert [reject.code for reject in steps.rejects] == ["division_by_zero", "check_violation"]


def test_an_empty_table_passes_through(steps, postgres, binary_copies):
    postgres.run("CREATE TABLE s (id int)")

    assert steps.copy(postgres, postgres, table="s").received == 0
    assert (binary_copies, postgres.rows("SELECT * FROM t")) == (["t"], [])


def test_columns_from_the_clock_pass_through_and_make_no_rows_new(steps, postgres, binary_copies):
    query = "SELECT {} AS n, clock_timestamp() AS at, 'x'::text AS v, nullif(now(), now()) AS never"
    repeats = []
    for number in (1, 1, 2):
        steps.copy(postgres, postgres, mode="replace", query=query.format(number))
        repeats.append(steps.result.is_repeat)

    assert (binary_copies, repeats) == (["t"] * 3, [False, True, False])
    assert postgres.rows("SELECT n, at <= now(), v, never FROM t") == [(2, True, "x", None)]


@pytest.mark.parametrize("keys", [(1, 2, 2, 3), (1, 1, 2, 3), (2, 3, 1, 2)])
def test_a_merge_finds_a_repeat_among_rising_keys(steps, sqlite, monkeypatch, keys):
    monkeypatch.setattr(row_batches, "BATCH_ROWS", 2)
    monkeypatch.setattr(row_batches, "FETCH_ROWS", 1)
    rows = [(key, line) for line, key in enumerate(keys)]
    sqlite.run(f"CREATE TABLE s (id int, line int); INSERT INTO s VALUES {', '.join(map(str, rows))}")

    steps.copy(sqlite, sqlite, table="s", mode="merge", key=["id"])

    assert sqlite.rows("SELECT * FROM t ORDER BY id") == sorted(dict(rows).items())
