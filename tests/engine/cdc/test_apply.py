"""Applying a log: the options, the guards, and what each target does with many tables in one transaction."""

from dataclasses import replace

import pytest

from apps.engine.cdc import changed_keys
from apps.engine.connectors.postgresql import database
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, UndoRetention
from apps.engine.steps import log, reset, undo
from tests.support.cdc import STREAM, LogMirror
from tests.support.replicas import Mirror, staying_connected

TARGETS = ["postgresql", "sqlite", "mysql", "duckdb"]


def fill(store, names, rows=3):
    for name in names.split():
        store.run(
            f"CREATE TABLE {name} (id int PRIMARY KEY, v text); "
            f"INSERT INTO {name} SELECT n, 'v' || n FROM generate_series(1, {rows}) n"
        )


def read(store, name):
    return list(store.rows(f"SELECT id, v FROM {name} ORDER BY id"))


@pytest.mark.parametrize("system", TARGETS)
def test_each_option_reads_only_the_rows_that_changed(steps, postgres, make_store, duck, system):
    target = duck if system == "duckdb" else make_store("dw", system)
    fill(postgres, "filtered masked swapped marked computed")
    postgres.run("ALTER TABLE swapped ADD UNIQUE (v)")

    def run(number, day="2027-01-01"):
        tables = {
            "filtered": {"where": "v <> 'out'", "cast": {"id": "text"}, "constants": {"batch": number}},
            "masked": {"mask": {"id": "hash"}, "rename": {"id": "code"}, "stamps": {"run": "run_id"}},
            "swapped": {"key": ["v"]},
            "marked": {"deletes": "mark"},
            "computed": {"compute": {"half": "id // 2"}, "key": ["half"], "exclude": ["id", "v"]},
        }
        mirror = LogMirror(steps, postgres, target, writing={"scope": {"day": day}}, tables=tables)
        *alone, last = mirror.plan()
        for item in alone:
            varying = ["batch"] if "filtered" in item["table"] else []
            mirror.run_table(item["table"], item=item, mask_key=b"secret", varying_constants=varying)
        reports = mirror.apply_log(
            last, mask_key=b"secret", run_id=int(number), list_varying=lambda copy: list(copy.constants)[:1]
        )
        counts = {report["item"]["target"]: report["counts"] for report in reports}
        names = "received", "inserted", "updated", "deleted"
        return {table: tuple(map(one.get, names)) for table, one in counts.items()}, mirror.compared

    assert run("1") == ({}, {})
    postgres.run(
        """
        UPDATE filtered SET v = 'out' WHERE id = 1; UPDATE filtered SET v = 'new' WHERE id = 2;
        UPDATE masked SET id = 9 WHERE id = 1;
        UPDATE swapped SET v = 'x' WHERE id = 1; UPDATE swapped SET v = 'v1' WHERE id = 2;
        UPDATE swapped SET v = 'v2', id = 9 WHERE id = 1;
        DELETE FROM marked WHERE id = 1; DELETE FROM computed WHERE id = 2
        """
    )

    counts, compared = run("2")

    assert counts == {
        "filtered": (2, 0, 1, 1),
        "masked": (1, 1, 0, 1),
        "swapped": (2, 0, 2, 0),
        "marked": (0, 0, 0, 1),
        "computed": (2, 0, 0, 0),  # the row with id 3 still has the deleted one's key
    }
    assert list(compared) == ["computed"]
    assert list(target.rows("SELECT id, v, batch FROM filtered ORDER BY id")) == [
        ("2", "new", "2"),
        ("3", "v3", "1"),
    ]
    assert read(target, "swapped") == read(postgres, "swapped")
    assert list(target.rows("SELECT id FROM marked WHERE _deleted_at IS NOT NULL")) == [(1,)]

    assert run("3", day="2027-01-02")[0]["swapped"] == (3, 3, 0, 0)


def test_limits_are_shares_of_the_whole_table_and_a_failure_applies_nothing(steps, postgres, sqlite):
    fill(postgres, "a b", rows=200)
    sqlite.run("CREATE TABLE b (id INTEGER PRIMARY KEY, v TEXT CHECK (v <> 'bad'))")
    mirror = LogMirror(steps, postgres, sqlite, max_delete_percent=10, max_error_percent=1)
    mirror.run()

    postgres.run("DELETE FROM b WHERE id <= 20; UPDATE b SET v = 'bad' WHERE id = 200")
    assert mirror.run() == {"b": (0, 0, 20)}
    [warning] = mirror.job.monitor.warnings
    assert warning.startswith("1 of 180 rows was rejected")
    assert read(sqlite, "b")[-1] == (200, "v200")

    postgres.run("UPDATE a SET v = 'new' WHERE id = 1; DELETE FROM b WHERE id <= 39")
    with pytest.raises(StepError, match=r"public\.b: 19 of the 180 rows .* Nothing from the log") as failure:
        mirror.run()
    assert (failure.value.code, failure.value.table) == ("too_many_deletes", "public.b")
    assert read(sqlite, "a")[0] == (1, "v1")
    assert mirror.job.monitor.progress.loaded == 0

    mirror = LogMirror(steps, postgres, sqlite, max_delete_percent=11, max_error_percent=1)
    assert mirror.run() == {"a": (0, 1, 0), "b": (0, 0, 19)}
    assert (mirror.compared, mirror.rejects) == ({}, [])


@pytest.mark.parametrize("system", ["postgresql", "sqlite", "mysql"])
def test_copies_with_foreign_keys_load_together_and_are_undone_together(steps, postgres, make_store, system):
    target = make_store("dw", system)
    for store in (postgres, target):
        store.run("CREATE TABLE parent (id int PRIMARY KEY, v text)")
        store.run("CREATE TABLE child (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES parent (id))")
    postgres.run("INSERT INTO parent VALUES (1, 'a'); INSERT INTO child VALUES (1, 1)")
    target.run("INSERT INTO parent VALUES (1, 'a')")
    mirror, keeping = (
        LogMirror(steps, postgres, target, allow_overwrite=True),
        UndoRetention("acme/mirror/", 3),
    )
    mirror.run()
    postgres.run(
        "INSERT INTO parent VALUES (2, 'b'); UPDATE child SET v = 2; DELETE FROM parent WHERE id = 1"
    )
    changes = {"parent": (1, 0, 1), "child": (0, 1, 0)}

    assert mirror.run(keeping=keeping, run_id=7) == changes
    assert (read(target, "parent"), read(target, "child")) == ([(2, "b")], [(1, 2)])

    if system != "mysql":
        with pytest.raises(StepError, match="forbids the undo"):
            steps.do(undo, UndoSpec(connection="dw", prefix="acme/mirror/", run=7, loads=2))
        postgres.run("INSERT INTO parent VALUES (3, 'c'); INSERT INTO child VALUES (2, 3)")
        changes = mirror.run(keeping=keeping, run_id=8)
        steps.do(undo, UndoSpec(connection="dw", prefix="acme/mirror/", run=8, loads=2))
        assert (read(target, "parent"), read(target, "child")) == ([(2, "b")], [(1, 2)])
        assert mirror.run(keeping=keeping, run_id=9) == changes == {"parent": (1, 0, 0), "child": (1, 0, 0)}
        assert mirror.compared == dict.fromkeys(changes, "its last load was undone")
        assert not mirror.job.monitor.warnings


def test_a_key_that_the_copy_takes_for_another_does_not_overwrite_it(steps, postgres, sqlite):
    postgres.run("CREATE TABLE t (id text PRIMARY KEY, v text); INSERT INTO t VALUES ('a', 'first')")
    sqlite.run("CREATE TABLE t (id TEXT COLLATE NOCASE PRIMARY KEY, v TEXT)")
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()
    postgres.run("INSERT INTO t VALUES ('A', 'second')")

    with pytest.raises(StepError, match="takes for the same"):
        mirror.run()

    assert read(sqlite, "t") == [("a", "first")]


def test_many_keys_are_read_once_each_and_most_of_a_table_is_compared_whole(
    steps, postgres, sqlite, monkeypatch
):
    monkeypatch.setattr(changed_keys, "BATCH_KEYS", 7)
    monkeypatch.setattr(log, "WHOLE_KEYS", 0)
    postgres.run(
        "CREATE TABLE t (id int, v text, n int, PRIMARY KEY (id, v)); "
        "INSERT INTO t SELECT n / 2, 'v' || n % 2, 0 FROM generate_series(1, 90) n"
    )
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()
    for number in (1, 2):
        postgres.run(f"UPDATE t SET n = {number} WHERE id BETWEEN 5 AND 14")

    assert mirror.run() == {"t": (0, 20, 0)}
    assert mirror.job.monitor.counts.received == 20

    postgres.run("UPDATE t SET n = 3 WHERE id BETWEEN 1 AND 20")
    assert mirror.run() == {"t": (0, 40, 0)}
    assert mirror.compared == {"t": "so many have changed"}


def test_a_table_that_has_missed_part_of_the_log_is_compared_alone(steps, postgres, sqlite):
    fill(postgres, "a b")
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()

    def miss(other, number):
        """Change b while another definition runs. Return why the first then compares it."""
        postgres.run(f"UPDATE a SET v = '{number}'; UPDATE b SET v = '{number}'")
        other.run()
        postgres.run(f"UPDATE b SET v = 'after {number}' WHERE id = 1")
        mirror.run()
        assert [read(sqlite, name) for name in "ab"] == [read(postgres, name) for name in "ab"]
        assert not mirror.job.monitor.warnings
        return mirror.compared

    with staying_connected(postgres):
        left_out = {"b": "an earlier run left it out"}
        assert miss(LogMirror(steps, postgres, sqlite, reading={"except": ["b"]}), 1) == left_out
        assert miss(LogMirror(steps, postgres, sqlite, tables={"b": {"table": "other"}}), 2) == left_out
        assert miss(LogMirror(steps, postgres, sqlite, tables={"b": {"changes": "compare"}}), 3) == {}
        assert miss(Mirror(steps, postgres, sqlite, changes="cursor", cursor="id"), 4) == {}
        filtering = LogMirror(steps, postgres, sqlite, tables={"b": {"where": "id = 1"}})
        assert miss(filtering, 5) == {"b": "its options have changed"}

        postgres.run("ALTER TABLE b RENAME TO away; UPDATE away SET v = 'back'")
        without = LogMirror(steps, postgres, sqlite, reading={"except": ["away"]})
        without.run()
        assert without.results["b"].outputs["gone"]
        assert len(without.plan()) == 1
        postgres.run("ALTER TABLE away RENAME TO b")
        assert mirror.run() == {"b": (0, 3, 0)}
        assert mirror.compared == {"b": "it was gone from the source"}

    steps.do(reset, ResetSpec(connection=sqlite.name, prefix="acme/mirror/", table="b"))
    assert [item["table"] for item in mirror.plan()] == ["public.b", "(log)"]
    mirror.run()
    steps.endpoints[postgres.name] = replace(postgres.endpoint, host="localhost")
    mirror.run()
    assert mirror.compared == dict.fromkeys("ab", "the source has another address, slot or publication")


def test_a_run_that_is_overtaken_starts_again_from_a_new_snapshot(steps, postgres, make_store):
    fill(postgres, "a")
    target = make_store("dw", "postgresql")
    mirror, other = LogMirror(steps, postgres, target), LogMirror(steps, postgres, target)
    mirror.run()
    postgres.run("UPDATE a SET v = 'old' WHERE id = 1")
    locked = []

    def overtake(tables):
        locked.append([table.name for table in tables])
        if len(locked) == 1:
            postgres.run("UPDATE a SET v = 'new' WHERE id = 1")
            other.run()

    assert mirror.apply_log(mirror.plan()[-1], overtake) == []
    assert read(target, "a")[0] == (1, "new")
    assert (len(locked), locked[0]) == (2, ["dw: public.a"])


def test_row_level_security_on_one_table_is_not_taken_for_anothers(steps, postgres, guest, sqlite):
    postgres.run(f"ALTER ROLE {guest.role} REPLICATION")
    postgres.run(f"GRANT CREATE ON DATABASE {guest.endpoint.database} TO {guest.role}")
    fill(guest, "a b")
    for name in "ab":
        guest.run(
            f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; "
            f"CREATE POLICY own ON {name} USING (id < 3)"
        )
    mirror = LogMirror(steps, guest, sqlite)
    mirror.run()
    postgres.run("UPDATE a SET v = 'new'; UPDATE b SET v = 'new'")

    assert mirror.run() == {"a": (0, 2, 0), "b": (0, 2, 0)}


def test_many_tables_share_their_temporary_tables(steps, postgres, make_store, monkeypatch):
    """Each that is made holds locks until the commit, and PostgreSQL has room for only so many."""
    monkeypatch.setattr(database, "MANY_TABLES", 1)
    target, locked = make_store("dw", "postgresql"), []
    fill(postgres, "a b c")
    postgres.run("ALTER TABLE b ALTER id TYPE text, ALTER v TYPE varchar(9)[] USING ARRAY[v]")
    mirror = LogMirror(steps, postgres, target)
    mirror.run()
    for name in "abc":
        postgres.run(f"UPDATE {name} SET id = '9' WHERE id = '1'")
    # Other sessions cannot see the names of tables that are not committed.
    uncommitted = """
        SELECT count(DISTINCT relation) FROM pg_locks JOIN pg_database d ON d.oid = database
        WHERE datname = current_database() AND relation NOT IN (SELECT oid FROM pg_class)
    """

    mirror.apply_log(mirror.plan()[-1], prepare_commit=lambda: locked.extend(target.rows(uncommitted)))

    assert [read(target, name) for name in "abc"] == [read(postgres, name) for name in "abc"]
    assert locked[0][0] <= 3 * 3  # keys, deletions and rows, each perhaps with a TOAST table and its index


def test_all_tables_show_one_snapshot_whatever_happens_while_they_load(steps, postgres, sqlite):
    fill(postgres, "a b c")
    postgres.run("CREATE TABLE keyless AS TABLE a")
    mirror, names = LogMirror(steps, postgres, sqlite), ["a", "b", "c", "keyless"]
    mirror.run()

    def apply(value, table, meanwhile):
        """Change all tables, and run a statement just before one of them is first read."""
        postgres.run("; ".join(f"UPDATE {name} SET v = '{value}' WHERE id = 1" for name in names))
        waiting = {table: meanwhile}

        def prepare(item, job, locked):
            postgres.run(f"SET lock_timeout = '20s'; {waiting.pop(item['target'], '')}")
            return job

        job = Job(steps.endpoints, stream=STREAM)
        log.run(mirror.spec, mirror.plan()[-1]["tables"], job, prepare=prepare)
        return [read(sqlite, name)[0][1] for name in names]

    later = "; ".join(f"UPDATE {name} SET v = 'later' WHERE id = 1" for name in names)
    assert apply("first", "b", f"{later}; LOCK TABLE a, keyless") == ["first"] * 4

    # The snapshot finds a table empty that was truncated since, so the node takes another.
    refill = "TRUNCATE c; INSERT INTO c VALUES (1, 'later')"
    assert apply("second", "a", f"{later}; {refill}") == ["later"] * 4
