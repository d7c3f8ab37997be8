import pytest

from apps.engine.errors import StepError
from apps.engine.load import insert
from tests.support.waiting import wait_for

ALL = "SELECT * FROM t ORDER BY 1, 2"
SERIES = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) SELECT i FROM n"


def test_append_creates_the_table_and_then_adds_to_it(steps, source, target):
    source.run("CREATE TABLE s (id int PRIMARY KEY, v text); INSERT INTO s VALUES (1, ''), (2, NULL)")

    steps.copy(source, target, table="s")
    counts = steps.copy(source, target, table="S")

    assert counts.inserted == 2
    assert target.rows(ALL) == [(1, ""), (1, ""), (2, None), (2, None)]


def test_merge_takes_the_sources_key_and_counts_what_changed(steps, source, target):
    source.run(
        "CREATE TABLE s (id int PRIMARY KEY, v text); INSERT INTO s VALUES (1,'a'), (2,NULL), (3,NULL)"
    )
    steps.copy(source, target, table="s", mode="merge")
    source.run("UPDATE s SET v = 'b' WHERE id = 2; INSERT INTO s VALUES (4, 'd')")

    counts = steps.copy(source, target, query="SELECT v, id FROM s; -- all", mode="merge")

    assert (counts.inserted, counts.updated, counts.skipped) == (1, 1, 2)
    assert target.rows(ALL) == [(1, "a"), (2, "b"), (3, None), (4, "d")]


def test_merge_keeps_the_last_of_a_key_and_rejects_a_null_key(steps, target):
    target.run("CREATE TABLE t (a int, b int, v text)")

    for _ in range(2):
        counts = steps.load(
            "a,b,v\n1,23,old\n12,3,x\n1,,y\n1,23,new\n", target, mode="merge", key=["A", "b"], tolerate=50
        )

    assert target.rows(ALL) == [(1, 23, "new"), (12, 3, "x")]
    assert (counts.skipped, counts.failed) == (3, 1)
    assert [(reject.code, reject.line) for reject in steps.rejects] == [("null_key", 4)]


def test_merge_needs_a_key_that_identifies_a_row(steps, target):
    target.run("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a'), (1, 'b')")

    with pytest.raises(StepError, match="needs a key"):
        steps.load("id,v\n1,c\n", target, mode="merge")
    with pytest.raises(StepError, match="share a value of id"):
        steps.load("id,v\n1,c\n", target, mode="merge", key="id")


def test_replace_keeps_views(steps, target):
    target.run(
        "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1,'a'); CREATE VIEW w AS SELECT v FROM t"
    )

    counts = steps.load("id,v\n2,b\n", target, mode="replace")

    assert (counts.deleted, counts.inserted) == (1, 1)
    assert target.rows("SELECT * FROM w") == [("b",)]


def test_replace_from_an_empty_source_needs_permission(steps, target):
    steps.load("id,v\n1,a\n", target)

    with pytest.raises(StepError, match="allow_empty"):
        steps.load("id,v\n", target, mode="replace")
    assert target.rows(ALL) == [(1, "a")]

    steps.load("id,v\n", target, mode="replace", options={"allow_empty": True})
    assert target.rows(ALL) == []


@pytest.mark.parametrize("action", ["ON DELETE CASCADE", "ON DELETE SET NULL", ""])
def test_replace_leaves_referring_rows_alone(steps, target, action):
    target.run(
        f"CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE child (id int REFERENCES t {action});"
        "INSERT INTO t VALUES (1, 'a'); INSERT INTO child VALUES (1)"
    )

    with pytest.raises(StepError, match="mode: merge"):
        steps.load("id,v\n2,b\n", target, mode="replace")

    assert target.rows("SELECT * FROM child") == [(1,)]


def test_a_source_that_fails_halfway_leaves_the_old_rows(steps, postgres, target):
    target.run("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a')")
    query = "SELECT 1 / (9000 - i) AS id, repeat('x', 1000) AS v FROM generate_series(1, 9000) i"

    with pytest.raises(StepError, match="division by zero"):
        steps.copy(postgres, target, query=query, mode="replace", options={"max_error_percent": 100})

    assert steps.job.monitor.counts.received > 0
    assert steps.job.monitor.counts.loaded == 0
    assert target.rows(ALL) == [(1, "a")]


def test_a_table_can_be_replaced_from_itself(steps, target):
    # More than SQLite's page cache holds, so that the writer needs the file to itself.
    target.run(
        f"CREATE TABLE t (id int, v text);"
        f"INSERT INTO t SELECT i, '{'x' * 200}' FROM ({SERIES.format(30_000)}) n"
    )

    steps.copy(target, target, table="t", mode="replace")

    assert target.rows("SELECT count(*), count(DISTINCT id) FROM t") == [(30_000, 30_000)]


def test_columns_match_by_name_and_a_new_one_is_reported(steps, target):
    target.run(
        "CREATE TABLE t (id int, v text, w text NOT NULL DEFAULT 'w', "
        "twice int GENERATED ALWAYS AS (id * 2) STORED)"
    )

    steps.load(" V ,extra,ID,twice\na,b,1,9\n", target)

    assert target.rows(ALL) == [(1, "a", "w", 2)]
    assert ["extra" in warning for warning in steps.job.monitor.warnings] == [True]


def test_a_required_column_must_be_in_the_source(steps, target):
    target.run("CREATE TABLE t (id int, v text, price int NOT NULL)")

    with pytest.raises(StepError, match="needs a value for price"):
        steps.load("id,v\n1,a\n", target)


def test_awkward_names_stay_names(steps, source, target):
    source.run(
        """CREATE TABLE "a.b" ("x"";--" int PRIMARY KEY, "50% :s ?" text);
        INSERT INTO "a.b" VALUES (1, 'a')"""
    )

    steps.copy(source, target, table='"a.b"', to="order; 'x'", mode="merge")

    assert target.rows('''SELECT "x"";--", "50% :s ?" FROM "order; 'x'"''') == [(1, "a")]


def test_a_row_may_refer_to_a_much_later_one(steps, target, monkeypatch):
    monkeypatch.setattr(insert, "ROUND_BYTES", 1)
    target.run("CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t)")
    (steps.inbox / "a.csv").write_text("id,boss\n1,2\n")
    (steps.inbox / "b.csv").write_text("id,boss\n2,\n")

    steps.copy("inbox", target, path="*.csv")

    assert target.rows(ALL) == [(1, 2), (2, None)]


def test_identity_columns_take_the_sources_ids_and_carry_on_after_them(steps, postgres):
    postgres.run("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text)")

    steps.load("id,v\n1,a\n", postgres)
    steps.load("id,v\n1,b\n7,c\n", postgres, mode="merge")
    steps.load("v\nd\n", postgres, options={"exclude": "id"})

    assert postgres.rows(ALL) == [(1, "b"), (7, "c"), (8, "d")]


def test_a_source_query_takes_parameters_and_cannot_write(steps, source, target):
    source.run("CREATE TABLE s (id int, v text); INSERT INTO s VALUES (1, 'it''s 5%'), (2, 'b')")
    steps.prepare(parameters={"v": "it's 5%"})

    steps.copy(source, target, query="SELECT * FROM s WHERE v = :v")
    for query in ("DELETE FROM s RETURNING id", "WITH d AS (DELETE FROM s RETURNING id) SELECT * FROM d"):
        with pytest.raises(StepError):
            steps.copy(source, target, query=query)

    assert target.rows(ALL) == [(1, "it's 5%")]
    assert source.rows("SELECT count(*) FROM s") == [(2,)]


def test_a_missing_source_is_named(steps, source, target):
    source.run("CREATE TABLE s (id int)")

    with pytest.raises(StepError, match="no table orders in connection shop"):
        steps.copy(source, target, table="orders")
    with pytest.raises(StepError, match=r"No file in connection inbox matches \*\.csv"):
        steps.copy("inbox", target, path="*.csv")


def test_a_wildcard_skips_hidden_files_and_refuses_a_link_that_leaves(steps, sqlite, tmp_path):
    for name in ("inbox/a.csv", "inbox/.upload.csv", "outside.csv"):
        (tmp_path / name).write_text("id,v\n1,a\n")
    assert steps.copy("inbox", sqlite, path="*.csv").loaded == 1

    (steps.inbox / "b.csv").symlink_to(tmp_path / "outside.csv")
    with pytest.raises(StepError, match="leads outside"):
        steps.copy("inbox", sqlite, path="*.csv")


def test_a_view_is_a_source(steps, source, target):
    source.run("CREATE VIEW s AS SELECT 1 AS id, '007' AS v")

    steps.copy(source, target, table="s")

    assert target.rows(ALL) == [(1, "007")]


def test_two_steps_may_create_one_schema(steps, postgres, background):
    with postgres.connect() as other, other.transaction():
        other.execute("CREATE SCHEMA sales")
        running = background(steps.load, "id,v\n1,a\n", postgres, to="sales.t")
        wait_for(lambda: postgres.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))

    assert running.result().loaded == 1


def test_a_version_from_the_hour_that_autumn_repeats_is_not_taken_for_an_older_one(follow, sqlite, target):
    table = "CREATE TABLE {} (id int PRIMARY KEY, at timestamp, v text)"
    sqlite.run(table.format("s"))
    target.run(table.format("t"))
    sqlite.run("INSERT INTO s VALUES (1, '2024-10-27 01:10:00', 'new'), (2, '2024-10-26 01:10:00', 'stale')")
    target.run("INSERT INTO t VALUES (1, '2024-10-27 01:50:00', 'old'), (2, '2024-10-26 01:50:00', 'kept')")

    follow(sqlite, target, "merge").run()

    assert target.rows("SELECT v FROM t ORDER BY id") == [("new",), ("kept",)]
