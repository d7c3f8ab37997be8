"""What verify reports about a table that follows the log."""

from apps.engine.steps import verify
from apps.engine.verify.logged_changes import LogPeek
from apps.engine.verify.report import PROBLEMS
from tests.support.cdc import LogMirror
from tests.support.verified import fill

SLOTS = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE database = current_database()"


def check(mirror, table="t"):
    """Return the sampled rows' first values by problem, and the notes."""
    mirror.run_table(table, verify)
    found = mirror.results[table].outputs["verification"]
    rows = {problem: [] for problem in PROBLEMS if found[problem]}
    for sample in found["samples"]:
        values = sample["key"].values() or next(iter(sample["columns"].values()))
        rows[sample["problem"]].append(next(filter(None, values)))
    return {problem: sorted(keys) for problem, keys in rows.items()}, " ".join(found["notes"])


def test_the_log_tells_tampering_from_changes_at_the_source(steps, postgres, make_store, monkeypatch):
    target = make_store("dw", "postgresql")
    fill(postgres, 9)
    postgres.run("CREATE TABLE keyless (v text); INSERT INTO keyless VALUES ('a'), ('b')")
    postgres.run("CREATE TABLE coded (code char(3), n int, v text, u int UNIQUE, PRIMARY KEY (n, code))")
    postgres.run("INSERT INTO coded VALUES ('a', 1, 'x', 1), ('b', 2, 'x', 2), ('c', 3, 'x', 3)")
    options = {"coded": {"rename": {"n": "number"}, "key": ["u"]}}
    mirror = LogMirror(steps, postgres, target, writing={"scope": {"shop": "a"}}, tables=options)
    mirror.run()
    postgres.run("UPDATE t SET v = 'loaded' WHERE id = 2; UPDATE coded SET v = 'loaded' WHERE n = 1")
    mirror.run()
    target.run("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'bad' WHERE id = 2")
    target.run("INSERT INTO t (id, shop) VALUES (20, 'a'); DELETE FROM coded WHERE number = 3")
    target.run("DELETE FROM keyless WHERE v = 'a'")
    postgres.run("DELETE FROM t WHERE id = 3; UPDATE t SET v = 'new' WHERE id = 4")
    postgres.run("UPDATE t SET id = 10 WHERE id = 5; INSERT INTO keyless VALUES ('c')")
    postgres.run("UPDATE coded SET u = 7 WHERE n = 2")
    position = postgres.rows(SLOTS)

    tampered = {"missing": ["1"], "different": ["2"], "extra": ["20"]}
    assert check(mirror) == (tampered | {"changed_since": ["10", "3", "4", "5"]}, "")
    assert check(mirror, "keyless")[0] == {"missing": ["a"], "changed_since": ["c"]}
    assert check(mirror, "coded")[0] == {"missing": ["3"], "changed_since": ["2", "7"]}
    assert postgres.rows(SLOTS) == position

    # A run that has nothing for the table moves the slot just after verify has looked up its position.
    mirror.run()
    postgres.run("UPDATE coded SET v = 'newer'")
    read_from, runs = LogPeek._read_from, [mirror.run]

    def read_late(*arguments, **options):
        while runs:
            runs.pop()()
        return read_from(*arguments, **options)

    monkeypatch.setattr(LogPeek, "_read_from", read_late)
    assert check(mirror) == (tampered, "")


def test_the_binary_log_tells_them_apart_too(steps, make_store):
    source, target = make_store("shop", "mysql"), make_store("dw", "sqlite")
    fill(source, 4)
    mirror = LogMirror(steps, source, target)
    mirror.run()
    source.run("UPDATE t SET v = 'loaded' WHERE id = 1")
    mirror.run()
    target.run("UPDATE t SET v = 'bad' WHERE id = 1")
    source.run("UPDATE t SET id = 5 WHERE id = 2")

    assert check(mirror) == ({"different": ["1"], "changed_since": ["2", "5"]}, "")


def test_verify_says_when_the_log_cannot_name_the_rows(steps, postgres, make_store):
    target = make_store("dw", "sqlite")
    fill(postgres, 3)
    mirror = LogMirror(steps, postgres, target)
    mirror.run()
    changes = {
        "ALTER TABLE t ALTER n TYPE bigint USING n + 1": ["1", "2", "3"],
        "TRUNCATE t; INSERT INTO t VALUES (1, 'x', 0), (4, 'x', 0)": ["1", "2", "3", "4"],
    }
    for change, keys in changes.items():
        postgres.run("UPDATE t SET n = n + 1 WHERE id = 1")
        mirror.run()
        postgres.run(change)
        rows, notes = check(mirror)
        assert (rows, "Any row of the table may have changed" in notes) == ({"changed_since": keys}, True)
        mirror.run()

    postgres.run(SLOTS.replace("confirmed_flush_lsn", "pg_drop_replication_slot(slot_name)"))

    rows, notes = check(mirror)
    assert (rows, "The position in the log is lost" in notes) == ({}, True)
    assert postgres.rows(SLOTS) == []


def test_a_row_that_the_target_refused_in_an_earlier_run_counts_as_rejected(steps, postgres, make_store):
    target = make_store("dw", "postgresql")
    fill(postgres, 3)
    mirror = LogMirror(steps, postgres, target, max_error_percent=100)
    mirror.run()
    target.run("ALTER TABLE t ADD CHECK (n > 0)")
    for change in ("UPDATE t SET n = 0 WHERE id = 1", "UPDATE t SET n = 7 WHERE id = 2"):
        postgres.run(change)
        mirror.run()

    assert check(mirror)[0] == {"rejected": ["1"]}
