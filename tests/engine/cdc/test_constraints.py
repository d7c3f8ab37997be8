"""Applying a log to copies on which someone has put foreign keys and unique indexes."""

import pytest

from apps.engine.errors import StepError
from tests.engine.cdc.test_apply import fill, read
from tests.support.cdc import LogMirror


@pytest.mark.parametrize("system", ["postgresql", "sqlite", "mysql"])
def test_a_cascade_never_takes_rows_that_the_source_has(steps, postgres, make_store, system):
    target = make_store("dw", system)
    rows = {"a": "('x', NULL)", "b": "('1', 'x')", "c": "('2', '1')"}
    for name, parent in zip(rows, "aab", strict=True):
        reference = f", FOREIGN KEY (v) REFERENCES {parent} (id) ON DELETE CASCADE"
        for store, more in ((postgres, ""), (target, reference)):
            store.run(f"CREATE TABLE {name} (id varchar(9) PRIMARY KEY, v varchar(9){more})")
            store.run(f"INSERT INTO {name} VALUES {rows[name]}")
    mirror = LogMirror(steps, postgres, target)
    mirror.run()

    postgres.run("UPDATE a SET id = 'y'; UPDATE b SET v = 'y'")
    assert mirror.run() == {"a": (1, 0, 1), "b": (0, 1, 0)}

    postgres.run("DELETE FROM b")
    with pytest.raises(StepError, match=r"rows that (\w+\.)?c must keep"):
        mirror.run()
    assert [read(target, name) for name in "bc"] == [[("1", "y")], [("2", "1")]]


def test_a_key_is_not_deleted_after_one_that_the_copy_takes_for_it(steps, postgres, sqlite):
    postgres.run("CREATE TABLE t (id text PRIMARY KEY, v text); INSERT INTO t VALUES ('a')")
    sqlite.run("CREATE TABLE t (id TEXT COLLATE NOCASE PRIMARY KEY, v TEXT REFERENCES t)")
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()
    postgres.run("UPDATE t SET id = 'A'")

    with pytest.raises(StepError, match="takes for the same"):
        mirror.run()


@pytest.mark.parametrize(("system", "deferred"), [("postgresql", "a"), ("postgresql", "b"), ("sqlite", "")])
def test_a_cycle_of_foreign_keys_loads(steps, postgres, make_store, system, deferred):
    target = make_store("dw", system)
    postgres.run("CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (LIKE a INCLUDING ALL)")
    for name, other in ("ab", "ba"):
        reference = f"REFERENCES {other}" if system == "sqlite" else ""
        target.run(f"CREATE TABLE {name} (id int PRIMARY KEY, v int {reference})")
    for name, other in ("ab", "ba") if deferred else ():
        when = "DEFERRED" if name == deferred else "IMMEDIATE"
        target.run(f"ALTER TABLE {name} ADD FOREIGN KEY (v) REFERENCES {other} INITIALLY {when}")
    mirror = LogMirror(steps, postgres, target)
    mirror.run()
    postgres.run("INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1, 1)")

    assert mirror.run() == dict.fromkeys("ab", (1, 0, 0))


def test_rows_swap_unique_values_unless_that_would_lose_a_column_of_the_copy(steps, postgres, sqlite):
    fill(postgres, "a", rows=2)
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()
    sqlite.run("CREATE UNIQUE INDEX own ON a (v)")
    postgres.run("UPDATE a SET v = 'v' || 3 - id; INSERT INTO a VALUES (3, 'v3')")

    assert mirror.run() == {"a": (1, 2, 0)}
    assert read(sqlite, "a") == read(postgres, "a")

    sqlite.run("ALTER TABLE a ADD note TEXT")
    postgres.run("UPDATE a SET v = 'v' || id")
    with pytest.raises(StepError, match="2 of 3 rows were rejected"):
        mirror.run()
