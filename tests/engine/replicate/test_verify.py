"""What verify reports about a replica."""

import json
from pathlib import Path

import pytest

from apps.engine.compare import last_load
from apps.engine.connectors.postgresql import key_digests
from apps.engine.errors import Stopped
from apps.engine.job import Job
from apps.engine.monitor import Monitor
from apps.engine.steps import verify
from apps.engine.verify import report, second_read
from tests.support.verified import Verified, fill


@pytest.fixture
def lite(make_store):
    return make_store("dw", "sqlite")


def test_tampering_is_reported_apart_from_changes_at_the_source(steps, route):
    source, warehouse = route
    fill(source, 9)
    t = Verified(steps, source, warehouse).load()
    assert (t.verify(), t.found["is_equal"], t.found["rows"]) == ({}, True, 9)
    warehouse.run(
        "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (20, 'x', 0);"
        "UPDATE t SET v = NULL WHERE id IN (2, 3); UPDATE t SET n = 0 WHERE id = 3"
    )
    source.run(
        "DELETE FROM t WHERE id = 5; UPDATE t SET n = 0 WHERE id = 6; INSERT INTO t VALUES (10, 'y', 0)"
    )
    before = [warehouse.rows(f"SELECT * FROM {name}") for name in ("t", "towpath_ledger")]

    assert t.verify() == {"missing": 1, "extra": 1, "different": 2, "changed_since": 3}

    assert (t.found["is_equal"], t.found["columns"]) == (False, {"v": 2, "n": 1})
    assert [t.list_keys(one) for one in ("missing", "extra", "changed_since")] == [[1], [20], [5, 6, 10]]
    sample = {"key": {"id": "3"}, "problem": "different", "columns": {"v": ["v3", None], "n": ["3", "0"]}}
    assert sample in t.found["samples"]
    assert before == [warehouse.rows(f"SELECT * FROM {name}") for name in ("t", "towpath_ledger")]


def test_a_row_that_both_sides_have_changed_is_a_real_difference(steps, sqlite, lite):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite).load()
    sqlite.run("UPDATE t SET v = 'new' WHERE id < 3; DELETE FROM t WHERE id = 3")
    lite.run("UPDATE t SET n = 0 WHERE id IN (1, 3); DELETE FROM t WHERE id = 2")

    assert t.verify() == {"missing": 1, "extra": 1, "different": 1}
    assert "cannot be told apart" in t.notes


def test_going_back_to_the_values_of_an_earlier_load_is_tampering(steps, sqlite, lite):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite).load()
    sqlite.run("UPDATE t SET v = 'new' WHERE id = 1")
    t.load()
    lite.run("UPDATE t SET v = 'v1' WHERE id = 1")

    assert t.verify() == {"different": 1}


@pytest.mark.parametrize("system", ["sqlite", "duckdb"])
def test_all_rows_are_missing_from_a_file_that_does_not_exist(steps, sqlite, lite, duck, system):
    fill(sqlite, 30)
    target = lite if system == "sqlite" else duck
    t = Verified(steps, sqlite, target)

    assert verify.find_tables(t.mirror.spec.make_copy(t.mirror.list_items()["t"]), Job(steps.endpoints))
    assert t.verify() == {"missing": 30}
    assert len(t.found["samples"]) == report.MAX_SAMPLES
    assert not Path(target.endpoint.path).exists()


def test_no_table_or_schema_is_created(steps, sqlite, postgres):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY)")
    t = Verified(steps, sqlite, postgres, writing={"schema": "copies"})

    assert (t.verify(), t.found["is_equal"]) == ({}, False)
    assert not postgres.rows("SELECT 1 FROM pg_tables WHERE schemaname IN ('public', 'copies')")
    assert not postgres.rows("SELECT 1 FROM pg_namespace WHERE nspname = 'copies'")


def test_a_table_without_a_key_is_a_multiset(steps, sqlite, lite):
    sqlite.run("CREATE TABLE t (v text, n int); INSERT INTO t VALUES ('a', 1), ('a', 1), ('b', 2), ('c', 3)")
    t = Verified(steps, sqlite, lite).load()
    lite.run("DELETE FROM t WHERE rowid = 1; INSERT INTO t VALUES ('b', 2)")
    sqlite.run("DELETE FROM t WHERE v = 'c'")

    assert t.verify() == {"missing": 1, "extra": 1, "changed_since": 1}
    assert t.found["samples"][0] == {
        "key": {},
        "problem": "missing",
        "columns": {"v": ["a", None], "n": ["1", None]},
    }


def test_marked_rows_count_as_absent(steps, sqlite, lite):
    fill(sqlite, 4)
    t = Verified(steps, sqlite, lite, deletes="mark").load()
    sqlite.run("DELETE FROM t WHERE id < 3")
    t.load()
    assert (t.verify(), t.found["is_equal"], t.found["left_out"]) == ({}, True, {})

    lite.run("UPDATE t SET _deleted_at = CASE id WHEN 1 THEN NULL ELSE '2020-01-01' END WHERE id IN (1, 3)")

    assert t.verify() == {"missing": 1, "extra": 1}


def test_changes_of_columns(steps, sqlite, lite):
    fill(sqlite, 3, "id int PRIMARY KEY, v text, n int")
    t = Verified(steps, sqlite, lite).load()
    sqlite.run("ALTER TABLE t ADD COLUMN w text DEFAULT 'w'")
    lite.run("UPDATE t SET v = 'x' WHERE id = 1")
    assert t.verify() == {"different": 1, "changed_since": 2}
    assert "no column w yet" in t.notes

    sqlite.run("ALTER TABLE t DROP COLUMN n")
    t.load()
    assert (t.verify(), t.found["is_equal"], list(t.found["left_out"])) == ({}, True, ["n"])

    lite.run("ALTER TABLE t DROP COLUMN v")
    assert (t.verify(), t.found["columns"]) == ({"different": 3}, {"v": 3})
    assert lite.rows("SELECT name FROM pragma_table_info('t')") == [("id",), ("n",), ("w",)]


def test_samples_hold_no_masked_or_excluded_value(steps, sqlite, lite):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, email text, card text, n text)")
    sqlite.run("INSERT INTO t VALUES (1, 'secret@a', 'secret1', '1'), (2, 'secret@b', 'secret2', 'x')")
    Verified(steps, sqlite, lite).load()
    options = {"mask": {"email": "hash"}, "exclude": ["card"], "cast": {"n": "integer"}}
    t = Verified(steps, sqlite, lite, tables={"t": options})

    assert t.verify(mask_key=b"k" * 32) == {"different": 1, "rejected": 1}

    assert [one["key"] for one in t.found["samples"]] == [{"id": "1"}, {"id": "2"}]
    assert "secret" not in json.dumps(t.found) + str(t.job.monitor.messages)


def test_no_samples_are_kept_without_diagnostics(steps, sqlite, lite):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite, tables={"t": {"diagnostics": False}}).load()
    lite.run("UPDATE t SET v = 'x'")

    assert (t.verify(), t.found["columns"], t.found["samples"]) == ({"different": 3}, {"v": 3}, [])


def test_long_values_are_cut_around_their_difference(steps, sqlite, lite):
    sqlite.run(
        f"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '{'a' * 900}b{'c' * 900}')"
    )
    t = Verified(steps, sqlite, lite).load()
    lite.run("UPDATE t SET v = replace(v, 'b', 'X')")

    t.verify()

    ours, theirs = t.found["samples"][0]["columns"]["v"]
    assert (len(ours), len(theirs)) == (200, 200)
    assert (ours[:23], theirs[:23], ours[-1]) == (f"…{'a' * 20}bc", f"…{'a' * 20}Xc", "…")


def test_a_cursor_tells_later_changes_and_deletions_from_tampering(steps, sqlite, lite):
    fill(sqlite, 9)
    t = Verified(steps, sqlite, lite, changes="cursor", cursor=["n"]).load()
    sqlite.run("INSERT INTO t VALUES (10, 'new', 10); DELETE FROM t WHERE id = 9")
    t.load()
    sqlite.run("UPDATE t SET v = 'new', n = 11 WHERE id = 1; DELETE FROM t WHERE id IN (2, 10)")
    sqlite.run("INSERT INTO t VALUES (11, 'at the watermark', 10)")
    lite.run(
        "UPDATE t SET n = 99 WHERE id = 3; DELETE FROM t WHERE id = 8; INSERT INTO t VALUES (9, 'v9', 9)"
    )

    assert t.verify() == {"missing": 1, "extra": 1, "different": 1, "changed_since": 4}
    assert t.list_keys("changed_since") == [1, 2, 10, 11]


def test_rows_that_went_undecoded_are_known_by_their_transaction(steps, postgres, make_store, monkeypatch):
    monkeypatch.setattr(last_load, "MAX_READ_BACK_ROWS", 2)
    source = make_store("shop", "postgresql")
    fill(source, 5)
    t = Verified(steps, source, postgres).load()
    source.run("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'new' WHERE id = 2")
    assert t.verify() == {"changed_since": 2}

    postgres.run("UPDATE t SET v = 'x' WHERE id = 3")

    assert t.verify() == {"extra": 1, "different": 2}
    assert "no checksums" in t.notes


def test_a_column_that_was_dropped_and_added_again_is_tampering(steps, postgres, make_store, monkeypatch):
    monkeypatch.setattr(last_load, "MAX_READ_BACK_ROWS", 2)
    fill(postgres, 5)
    t = Verified(steps, postgres, make_store("dw", "postgresql")).load()

    t.target.run("ALTER TABLE t DROP v; ALTER TABLE t ADD v text")

    assert t.verify() == {"different": 5}


@pytest.mark.parametrize("narrower", ["varchar(1) USING left(v, 1)", "int USING v::int"])
def test_a_column_that_was_narrowed_is_tampering(steps, sqlite, postgres, narrower):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '007')")
    t = Verified(steps, sqlite, postgres).load()
    postgres.run(f"ALTER TABLE t ALTER v TYPE {narrower}")

    assert (t.verify(), t.found["columns"]) == ({"different": 1}, {"v": 1})
    assert (t.load(is_repair=True).verify(), postgres.rows("SELECT v FROM t")) == ({}, [("007",)])


@pytest.mark.parametrize("system", ["sqlite", "postgresql"])
def test_tampering_that_a_cursor_has_undone_hides_none_later(steps, make_store, monkeypatch, system):
    monkeypatch.setattr(last_load, "MAX_READ_BACK_ROWS", 2)
    monkeypatch.setattr(key_digests, "MIN_ROWS", 100)
    source, target = make_store("shop", system), make_store("dw", system)
    fill(source, 500)
    t = Verified(steps, source, target, changes="cursor", cursor=["n"]).load()
    source.run("DELETE FROM t WHERE id = 1")
    t.load()
    source.run("DELETE FROM t WHERE id = 2")
    assert t.verify() == {"changed_since": 1}

    for store in (target, source):
        store.run("INSERT INTO t VALUES (501, 'v', 501)")
        t.load()
    target.run("DELETE FROM t WHERE id = 501")
    source.run("DELETE FROM t WHERE id = 3")

    assert t.verify() == {"missing": 1, "changed_since": 1}


def test_the_ledger_keeps_the_sums_of_two_loads(steps, sqlite, lite):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite)
    for _ in range(4):
        sqlite.run("UPDATE t SET n = n + 1")
        t.load()

    assert lite.rows("SELECT count(state) FROM towpath_ledger WHERE stream LIKE '%#sums%'") == [(2,)]


def test_a_key_that_is_equal_when_it_is_read_again_is_no_real_difference(steps, postgres, lite, monkeypatch):
    fill(postgres, 3)
    t = Verified(steps, postgres, lite).load()
    lite.run("UPDATE t SET v = 'x' WHERE id < 3; DELETE FROM t WHERE id = 3")
    read_again = second_read.SecondRead.find_settled

    def write_meanwhile(self):
        postgres.run("UPDATE t SET v = 'x' WHERE id = 1; UPDATE t SET v = 'y' WHERE id = 2")
        postgres.run("DELETE FROM t WHERE id = 3")
        return read_again(self)

    monkeypatch.setattr(second_read.SecondRead, "find_settled", write_meanwhile)

    assert t.verify() == {"different": 1, "changed_since": 2}
    assert t.list_keys("different") == [2]


@pytest.mark.parametrize("system", ["postgresql", "mysql"])
def test_an_open_write_neither_holds_verify_up_nor_is_seen(steps, sqlite, make_store, system):
    target = make_store("dw", system)
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, x real); INSERT INTO t VALUES (1, 0.5), (2, 1.5)")
    t = Verified(steps, sqlite, target).load()
    target.run("UPDATE t SET x = 3 WHERE id = 2")

    with target.connect() as writer:
        writer.execute("BEGIN")
        writer.execute("UPDATE t SET x = 9")
        assert t.verify() == {"different": 1}


def test_stop_ends_a_read_that_waits(steps, postgres, lite):
    fill(postgres, 3)
    t = Verified(
        steps, postgres, lite, "merge", {"query": "SELECT t.* FROM t, pg_sleep(:pause)"}, {"key": ["id"]}
    )
    t.load(parameters={"pause": 0})
    monitor = Monitor()

    with monitor.stopping_after(0.2), pytest.raises(Stopped):
        t.verify(parameters={"pause": 600}, monitor=monitor)


def test_every_row_of_many_batches_may_differ(steps, postgres, duck):
    postgres.run("CREATE TABLE t AS SELECT id, 'v' || id AS v FROM generate_series(1, 25000) id")
    postgres.run("ALTER TABLE t ADD PRIMARY KEY (id)")
    t = Verified(steps, postgres, duck).load()
    postgres.run("UPDATE t SET v = v || '.'")
    assert (t.verify(), len(t.found["samples"])) == ({"changed_since": 25_000}, report.MAX_SAMPLES)

    duck.run("UPDATE t SET v = 'x'")

    assert (t.verify(), t.found["columns"]) == ({"different": 25_000}, {"v": 25_000})


def test_values_that_a_target_prints_its_own_way_are_equal_and_summed_alike(steps, make_store, warehouse):
    source = make_store("shop", "postgresql")
    source.run(
        "CREATE TABLE t (id uuid PRIMARY KEY, n int, d numeric(9, 2), x float8, r real, at timestamptz,"
        " b bool, c char(4), raw bytea, j jsonb, list int[], day date, gap interval);"
        "INSERT INTO t SELECT gen_random_uuid(), n, 1.5, 1e20, 0.1, '2026-01-01 10:00:00.5+02', true, 'a',"
        " '\\x00ff', '{\"b\":1.0,\"a\":[]}', '{1,2}', '2026-01-01', '1 day' FROM generate_series(1, 3) n"
    )
    t = Verified(steps, source, warehouse).load()
    assert (t.verify(), t.found["is_equal"]) == ({}, True)
    source.run("UPDATE t SET n = 0 WHERE n = 1; DELETE FROM t WHERE n = 2")
    warehouse.run("UPDATE t SET d = 1.51 WHERE n = 3")

    assert (t.verify(), t.found["columns"]) == ({"different": 1, "changed_since": 2}, {"d": 1})


def test_changes_at_the_source_are_known_after_a_table_without_a_key_has_gained_a_column(steps, route):
    source, warehouse = route
    source.run("CREATE TABLE t (n int); INSERT INTO t VALUES (1), (2), (2)")
    t = Verified(steps, source, warehouse).load()
    source.run("ALTER TABLE t ADD COLUMN twice int; UPDATE t SET twice = n * 2")
    t.load()
    source.run("DELETE FROM t WHERE n = 2")

    assert t.verify() == {"changed_since": 2}
