"""What verify reports about a plain merge or replace."""

from datetime import date

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Reload
from apps.engine.steps import verify
from tests.support.verified import Verified, fill

BY_ID = {"key": ["id"]}


@pytest.fixture
def lite(make_store):
    return make_store("dw", "sqlite")


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        ({"path": "a.csv"}, {"table": "t", "mode": "merge"}, "It reads files"),
        ({"table": "t"}, {"path": "a.csv", "mode": "replace"}, "It writes files"),
        ({"table": "t"}, {"table": "t"}, "It appends"),
        ({"table": "t"}, {"table": "t", "mode": "merge"}, "is `drained`"),
    ],
)
def test_a_copy_that_cannot_be_verified_says_why(source, target, reason):
    options = {"incremental": {"column": "n", "drained": True}} if "drained" in reason else {}
    spec = CopySpec.model_validate(
        {"from": {"connection": "a", **source}, "to": {"connection": "b", **target}, **options}
    )

    with pytest.raises(StepError, match=reason):
        verify.run(spec, Job({}))


@pytest.mark.parametrize(
    ("options", "problem"),
    [({}, "extra"), ({"deletes": "keep"}, "kept"), ({"deletes": "remove"}, "changed_since")],
)
def test_a_row_that_the_source_lost_counts_as_deletes_says(steps, sqlite, lite, options, problem):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite, "merge", **options).load()
    sqlite.run("DELETE FROM t WHERE id = 1")

    assert (t.verify(), t.found["is_equal"]) == ({problem: 1}, False)
    assert ("write `deletes: keep`: the load stays the same" in str(t.job.monitor.messages)) == (not options)


def test_a_replace_is_compared_by_the_sources_key_and_a_repeat_is_extra(steps, sqlite, lite):
    fill(sqlite, 3)
    lite.run("CREATE TABLE t (id int, v text, n int)")
    t = Verified(steps, sqlite, lite, "replace").load()
    lite.run("INSERT INTO t SELECT * FROM t WHERE id = 1; UPDATE t SET n = 0 WHERE id = 2")

    assert t.verify() == {"extra": 1, "different": 1}


def test_a_replace_may_repeat_its_key(steps, sqlite, lite):
    sqlite.run("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a'), (1, 'b')")
    lite.run("CREATE TABLE t (id int, v text)")
    t = Verified(steps, sqlite, lite, "replace", writing=BY_ID).load()

    assert (t.verify(), t.found["rows"]) == ({}, 2)


def test_the_newest_of_a_keys_rows_is_the_one_that_belongs_in_the_target(steps, sqlite, lite):
    sqlite.run("CREATE TABLE t (id int, n int); INSERT INTO t VALUES (1, 5), (1, 3), (2, 1), (2, 2), (3, 1)")
    t = Verified(steps, sqlite, lite, "merge", writing=BY_ID, incremental={"column": "n"}).load()
    assert (t.verify(), t.found["rows"]) == ({}, 3)

    lite.run("UPDATE t SET n = 3 WHERE id = 1")

    assert t.verify() == {"different": 1}


def test_rows_are_compared_through_transforms_and_within_the_scope(steps, sqlite, lite):
    fill(sqlite, 4)
    options = {"where": "n > 1", "rename": {"v": "w"}, "compute": {"twice": "n * 2"}, "deletes": "remove"}
    ours, theirs = (
        Verified(steps, sqlite, lite, "merge", writing={"scope": {"shop": name}}, **options) for name in "ab"
    )
    ours.load()
    theirs.load(stream="other/orders/t")
    lite.run("UPDATE t SET twice = 0 WHERE id = 2; DELETE FROM t WHERE shop = 'b' AND id = 3")

    assert (ours.verify(), ours.found["rows"], ours.found["columns"]) == ({"different": 1}, 3, {"twice": 1})


def test_columns_of_the_run_and_the_clock_are_left_out(steps, postgres, lite):
    fill(postgres, 3)
    query = (
        "SELECT id, v, x + 1 AS y, now()::text AS at, :run_id AS run FROM (SELECT *, random() AS x FROM t) s"
    )
    options = {"stamps": {"by": "run_id"}, "compute": {"day": ":run_date", "z": "run + 1"}}
    t = Verified(steps, postgres, lite, "replace", {"query": query}, BY_ID, constants={"c": "1"}, **options)
    runs = [
        {"run_id": n, "parameters": {"run_id": n, "run_date": date(2026, 1, n)}, "varying_constants": ["c"]}
        for n in (1, 2)
    ]
    t.load(**runs[0])
    lite.run("UPDATE t SET c = '0'")
    assert (t.verify(**runs[1]), t.found["is_equal"]) == ({}, True)
    assert set(t.found["left_out"]) == {"y", "at", "run", "by", "day", "z", "c"}

    postgres.run("UPDATE t SET v = 'new' WHERE id = 1")
    lite.run("UPDATE t SET v = 'x' WHERE id = 2")

    assert t.verify(**runs[1]) == {"different": 1, "changed_since": 1}


def test_rejected_and_refused_rows_are_no_real_differences(steps, sqlite, postgres):
    fill(sqlite, 5)
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, v varchar(3), n int CHECK (n >= 0))")
    t = Verified(steps, sqlite, postgres, "merge", max_error_percent=100).load()
    sqlite.run("UPDATE t SET v = 'too long' WHERE id = 1; UPDATE t SET n = -1 WHERE id = 2")
    sqlite.run("INSERT INTO t VALUES (6, 'v6', -1)")
    t.load()
    postgres.run("DELETE FROM t WHERE id = 3")

    assert (t.verify(), t.found["rows"]) == ({"missing": 1, "rejected": 3}, 6)
    assert t.list_keys("rejected") == [1, 2, 6]


@pytest.mark.parametrize("how", ["reload", "next run"])
def test_a_rejected_row_that_was_loaded_later_can_be_missing(steps, sqlite, postgres, how):
    fill(sqlite, 2)
    sqlite.run("UPDATE t SET v = 'long' WHERE id = 1")
    limit = "varchar(2)" if how == "reload" else "text CONSTRAINT short CHECK (v <> 'long')"
    postgres.run(f"CREATE TABLE t (id int PRIMARY KEY, v {limit}, n int)")
    options = {} if how == "reload" else {"incremental": {"column": "n"}, "deletes": "remove"}
    t, rejects = Verified(steps, sqlite, postgres, "merge", max_error_percent=50, **options), []
    t.load(keep_rejects=rejects.extend)
    postgres.run("ALTER TABLE t ALTER v TYPE text, DROP CONSTRAINT IF EXISTS short")
    assert t.load(reload=Reload(t.job.claim, rejects.copy) if how == "reload" else None).verify() == {}

    postgres.run("DELETE FROM t WHERE id = 1")

    assert t.verify() == {"missing": 1}


def test_an_incremental_merge_goes_by_its_watermark_and_its_deletions(steps, sqlite, lite):
    fill(sqlite, 5)
    sqlite.run("CREATE TABLE gone (id int, n int); INSERT INTO gone VALUES (99, 1)")
    lite.run("CREATE TABLE t (id int PRIMARY KEY, v text CHECK (v <> 'v5'), n int)")
    incremental = {"column": "n", "deletions": {"table": "gone", "column": "n"}}
    t = Verified(steps, sqlite, lite, "merge", incremental=incremental, max_error_percent=100).load().load()
    sqlite.run(
        "UPDATE t SET n = 6 WHERE id = 1; DELETE FROM t WHERE id IN (2, 3); INSERT INTO gone VALUES (2, 2)"
    )
    lite.run("UPDATE t SET v = 'x' WHERE id = 4")

    assert t.verify() == {"extra": 1, "different": 1, "rejected": 1, "changed_since": 2}
    assert t.list_keys("changed_since") == [1, 2]


def test_a_column_that_the_step_does_not_add_is_left_out(steps, sqlite, lite):
    fill(sqlite, 2)
    lite.run("CREATE TABLE t (id int PRIMARY KEY, v text, own text)")
    t = Verified(steps, sqlite, lite, "merge").load()

    assert (t.verify(), t.found["is_equal"], sorted(t.found["left_out"])) == ({}, True, ["n", "own"])


def test_a_column_that_the_source_lost_is_left_out(steps, sqlite, lite):
    fill(sqlite, 2)
    t = Verified(steps, sqlite, lite, "merge").load()
    sqlite.run("ALTER TABLE t DROP COLUMN n")

    assert (t.verify(), list(t.found["left_out"])) == ({}, ["n"])


@pytest.mark.parametrize(
    ("stream", "note", "samples"),
    [("acme/other/t", "Other steps", 1), ("other/orders/t", "Other tenants", 0)],
)
def test_rows_that_others_loaded_are_explained(steps, sqlite, lite, stream, note, samples):
    fill(sqlite, 3)
    t = Verified(steps, sqlite, lite, "merge", where="id > 1", constants={"shop": "acme"}).load()
    Verified(steps, sqlite, lite, "merge", where="id = 1", constants={"shop": "other"}).load(stream=stream)

    assert (t.verify(), len(t.found["samples"])) == ({"extra": 1}, samples)
    assert note in t.notes


def test_a_scope_that_another_tenant_uses_too_is_explained(steps, sqlite, lite):
    fill(sqlite, 3)
    writing = {"scope": {"day": "2026-01-01"}}
    t, theirs = (
        Verified(steps, sqlite, lite, "merge", writing=writing, where=where, constants={"shop": shop})
        for where, shop in (("id > 1", "acme"), ("id = 1", "other"))
    )
    t.load()
    theirs.load(stream="other/orders/t")

    assert (t.verify(), t.found["samples"]) == ({"extra": 1}, [])
    assert "Other tenants" in t.notes


def test_rows_that_were_loaded_with_other_parameters_are_explained(steps, sqlite, lite):
    fill(sqlite, 2)
    t = Verified(steps, sqlite, lite, "merge", {"query": "SELECT * FROM t WHERE n = :n"}, BY_ID)
    t.load(parameters={"n": 1}).load(parameters={"n": 2})

    assert t.verify(parameters={"n": 2}) == {"extra": 1}
    assert "depend on :n" in t.notes


def test_what_a_trigger_stores_is_not_taken_for_what_was_loaded(steps, postgres, make_store):
    source = make_store("shop", "postgresql")
    fill(source, 2)
    postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text, n int);"
        "CREATE FUNCTION f() RETURNS trigger AS 'BEGIN NEW.n = 0; RETURN NEW; END' LANGUAGE plpgsql;"
        "CREATE TRIGGER f BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f()"
    )

    assert Verified(steps, source, postgres, "replace").load().verify() == {"different": 2}


def test_clickhouse_as_the_target_and_as_the_source(steps, postgres, house, lite):
    postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text, x float8, d numeric(9, 2), at timestamp, b bool);"
        "INSERT INTO t SELECT n, 'v', n * 1e20, n * 1.5, '2026-01-01 10:00:00.5', true "
        "FROM generate_series(1, 4) n"
    )
    t = Verified(steps, postgres, house, "replace", writing={"scope": {"shop": "a"}}).load()
    back = Verified(steps, house, lite, "replace", writing=BY_ID).load()
    assert (t.verify(), back.verify()) == ({}, {})
    house.run("ALTER TABLE t UPDATE v = 'x' WHERE id = 1 SETTINGS mutations_sync = 1")
    postgres.run("DELETE FROM t WHERE id = 2")

    assert (t.verify(), back.verify()) == ({"different": 1, "changed_since": 1}, {"changed_since": 1})
    assert (t.load(is_repair=True).verify(), t.found["is_equal"]) == ({}, True)


def test_an_array_in_clickhouse_is_equal_however_it_is_spaced(steps, postgres, house):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, tags text[])")
    postgres.run("INSERT INTO t VALUES (1, ARRAY['a \"', 'b']), (2, ARRAY['a b', 'c'])")
    house.run("CREATE TABLE t (id Int32, tags Array(String)) ENGINE = MergeTree ORDER BY id")
    t = Verified(steps, postgres, house, "replace").load()
    house.run("ALTER TABLE t UPDATE tags = ['ab', 'c'] WHERE id = 2 SETTINGS mutations_sync = 1")

    assert (t.verify(), t.list_keys("different")) == ({"different": 1}, [2])
