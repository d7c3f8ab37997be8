import pytest

from apps.engine.errors import StepError
from apps.engine.load import insert

TABLE = "CREATE TABLE t (id int PRIMARY KEY, amount int CHECK (amount >= 0))"


def test_one_bad_row_fails_the_step_and_is_named_without_its_value(steps, target):
    target.run(TABLE)

    with pytest.raises(
        StepError, match=r"in\.csv, line 3, column amount: The value is not a number"
    ) as caught:
        steps.load("id,amount\n1,5\n2,secret\n3,7\n", target)

    assert target.rows("SELECT * FROM t") == []
    assert [(reject.value, reject.row) for reject in steps.rejects] == [
        ("secret", {"id": "2", "amount": "secret"})
    ]
    assert "secret" not in f"{caught.value} {steps.job.monitor.messages}"


@pytest.mark.parametrize("mode", ["append", "merge", "replace"])
def test_rows_that_only_the_database_can_check_are_set_aside(steps, target, mode, monkeypatch):
    monkeypatch.setattr(insert, "ROUND_BYTES", 100)
    target.run(TABLE)
    for name, ids in (("a.csv", range(1, 41)), ("b.csv", range(41, 44)), ("c.csv", range(44, 51))):
        rows = "".join(f"{i},{-4321 if i in (7, 45) else i}\n" for i in ids)
        (steps.inbox / name).write_text(f"id,amount\n{rows}")

    counts = steps.copy("inbox", target, path="*.csv", mode=mode, options={"max_error_percent": 4})

    assert (counts.loaded, counts.failed) == (48, 2)
    assert target.rows("SELECT count(*) FROM t") == [(48,)]
    assert [(r.file, r.line, r.code, r.row["amount"]) for r in steps.rejects] == [
        ("a.csv", 8, "check_violation", "-4321"),
        ("c.csv", 3, "check_violation", "-4321"),
    ]
    assert "2 of 50 rows were rejected" in steps.job.monitor.warnings[0]
    assert "4321" not in str(steps.job.monitor.messages)


def test_past_the_limit_nothing_loads(steps, target):
    target.run(TABLE)

    with pytest.raises(StepError, match=r"more than the 25% allowed.* line 3, column id"):
        steps.load("id,amount\n1,1\n1,2\n3,x\n4,4\n", target, tolerate=25)

    assert target.rows("SELECT * FROM t") == []


def test_a_failed_copy_leaves_no_new_table(steps, target):
    with pytest.raises(StepError, match="line 3"):
        steps.load("id,v\n1,a\n1,b\n", target, key="id")

    assert not target.has_table("t")


def test_a_deferred_constraint_fails_the_step_for_certain(steps, target):
    target.run(f"{TABLE}; CREATE TABLE child (id int, t int REFERENCES t DEFERRABLE INITIALLY DEFERRED)")

    with pytest.raises(StepError, match=r"(?i)foreign key"):
        steps.load("id,t\n1,9\n", target, to="child")

    assert target.rows("SELECT * FROM child") == []


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_type_that_only_postgresql_knows_is_checked_there(steps, postgres, mode):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, address inet)")

    steps.load("id,address\n1,192.0.2.1\n2,secret\n", postgres, mode=mode, tolerate=50)

    [reject] = steps.rejects
    assert (reject.line, reject.column, reject.value) == (3, "address", "secret")
    assert "secret" not in reject.reason


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_sqlite_tables_own_conflict_rule_cannot_drop_rows(steps, sqlite, mode):
    sqlite.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE ON CONFLICT REPLACE); INSERT INTO t VALUES (1,'a')"
    )

    counts = steps.load("id,v\n2,a\n3,b\n", sqlite, mode=mode, tolerate=50)

    assert counts.failed == 1
    assert sqlite.rows("SELECT * FROM t ORDER BY 1") == [(1, "a"), (3, "b")]
