import re
from datetime import date

import pytest

from apps.engine.errors import StepError
from apps.engine.load import insert

ORDERS = """
    CREATE TABLE o (id INTEGER PRIMARY KEY, name TEXT, price NUMERIC(8,2), qty INTEGER, secret TEXT);
    INSERT INTO o VALUES (1, 'ada', 0.07, 100, 'x'), (2, 'bob', 2.50, 0, 'y'), (3, 'test', 1, 1, 'z')
"""


def test_columns_are_chosen_renamed_computed_and_filtered(steps, source, target):
    source.run(ORDERS)
    steps.prepare(parameters={"skip": "test"})
    shaping = {
        "columns": ["ID", "name"],
        "rename": {"id": "order_id"},
        "constants": {"shop": "01569"},
        "compute": {"cents": "(price * qty * 100)::integer"},
        "where": "name <> :skip",
    }

    counts = steps.copy(source, target, table="o", mode="merge", options=shaping)

    assert target.rows("SELECT * FROM t ORDER BY order_id") == [
        (1, "ada", "01569", 700),
        (2, "bob", "01569", 0),
    ]
    assert (counts.received, counts.skipped) == (3, 1)


def test_a_stamp_alone_does_not_update_a_row(steps, target):
    details = {"mode": "merge", "key": "id", "options": {"stamps": {"run": "run_id", "at": "load_time"}}}
    steps.prepare(run_id=1)
    steps.load("id,v\n1,a\n2,b\n", target, **details)
    steps.prepare(run_id=2)

    counts = steps.load("id,v\n1,a\n2,c\n", target, **details)

    assert (counts.updated, counts.skipped) == (1, 1)
    assert target.rows("SELECT id, run FROM t WHERE at IS NOT NULL ORDER BY id") == [(1, 1), (2, 2)]


def test_expressions_see_a_files_numbers_and_dates(steps, postgres):
    shaping = {"compute": {"total": "price * 2", "next": "day + 1"}, "max_error_percent": 50}

    steps.load(
        "price;day\n1.234,5;31.12.2023\nfree;31.12.2023\n", postgres, options=shaping | {"exclude": "price"}
    )

    assert postgres.rows("SELECT total, next FROM t") == [(2469, date(2024, 1, 1))]
    assert [(reject.column, reject.line) for reject in steps.rejects] == [("price", 3)]


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_a_reject_holds_the_sources_row_whichever_stage_refuses_it(steps, target, mode):
    target.run("CREATE TABLE t (k INTEGER PRIMARY KEY, share INTEGER CHECK (share < 50), n INTEGER)")
    shaping = {"rename": {"id": "k"}, "exclude": ["d", "note"], "cast": {"d": "integer"}}
    shaping |= {"compute": {"share": "100 / d"}, "where": "10 // (id - 6) <> 0", "max_error_percent": 100}

    steps.load(
        "id,d,n,note\n1,4,1,a\n2,x,1,b\n3,0,1,c\n4,4,x,d\n5,1,1,e\n6,4,1,f\n",
        target,
        mode=mode,
        options=shaping,
    )

    assert target.rows("SELECT * FROM t") == [(1, 25, 1)]
    assert [reject.row for reject in sorted(steps.rejects, key=lambda r: r.line)] == [
        {"id": key, "d": "(withheld)", "n": n, "note": "(withheld)"}
        for key, n in ("21", "31", "4x", "51", "61")
    ]


@pytest.mark.parametrize("shaping", [{"columns": ["gone"]}, {"rename": {"gone": "x"}}, {"where": "gone > 1"}])
def test_a_name_that_the_source_lacks_is_named(steps, sqlite, shaping):
    with pytest.raises(StepError, match="names the column gone"):
        steps.load("id,v\n1,a\n", sqlite, options=shaping)


def test_a_new_column_is_added_when_asked(steps, target):
    steps.load("id\n1\n", target)
    to = {"connection": target.name, "table": "t", "new_columns": "add"}

    steps.load("id,n\n2,5\n", target, options={"to": to})

    assert target.rows("SELECT * FROM t ORDER BY id") == [(1, None), (2, 5)]


def test_a_lost_column_fails_until_it_is_excluded(steps, target):
    steps.load("id,v,w\n1,a,b\n", target)

    with pytest.raises(StepError, match=re.escape("exclude: [w]")):
        steps.load("id,v\n1,c\n", target, mode="replace")
    assert target.rows("SELECT * FROM t") == [(1, "a", "b")]

    steps.load("id,v\n1,c\n", target, mode="replace", options={"exclude": "w"})
    assert target.rows("SELECT * FROM t") == [(1, "c", None)]


def test_a_column_that_was_never_filled_is_no_error(steps, target):
    target.run("CREATE TABLE t (id INTEGER, own TEXT); INSERT INTO t VALUES (1, 'mine')")

    for _ in range(2):
        steps.load("id\n2\n", target)
        assert not steps.job.monitor.warnings


@pytest.mark.parametrize(("exclude", "winner"), [([], "new"), (["version"], "late")])
def test_the_newest_cursor_wins_a_merge(steps, source, target, exclude, winner):
    source.run("CREATE TABLE o (id INTEGER, v TEXT, version INTEGER)")
    source.run("INSERT INTO o VALUES (7, 'new', 10), (7, 'old', 9)")
    options = {"incremental": {"column": "version"}, "exclude": exclude}
    details = {"table": "o", "mode": "merge", "key": "id", "options": options}

    assert steps.copy(source, target, **details).skipped == 1
    assert target.rows("SELECT v FROM t") == [("new",)]

    source.run("INSERT INTO o VALUES (7, 'late', 8)")
    steps.copy(source, target, **details)
    assert target.rows("SELECT v FROM t") == [(winner,)]


def test_the_parts_of_a_key_stay_apart(steps, target):
    steps.load("a,b\n1,23\n12,3\n", target, mode="merge", key=["a", "b"])

    assert target.rows("SELECT * FROM t ORDER BY a") == [(1, 23), (12, 3)]


def test_a_replace_keeps_a_grant(steps, postgres):
    postgres.run("CREATE TABLE t (id INTEGER); GRANT SELECT ON t TO PUBLIC")

    steps.load("id\n1\n", postgres, mode="replace")

    assert postgres.rows("SELECT has_table_privilege('public', 't', 'SELECT')") == [(True,)]


def test_a_child_is_not_rejected_for_coming_before_its_parent(steps, target):
    target.run("CREATE TABLE t (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES t)")

    steps.load("id,parent\n1,2\n2,3\n9,99\n3,4\n4,\n", target, tolerate=50)

    assert target.rows("SELECT id FROM t ORDER BY id") == [(1,), (2,), (3,), (4,)]
    assert [reject.row["id"] for reject in steps.rejects] == ["9"]


@pytest.mark.parametrize("mode", ["append", "merge"])
def test_bisecting_ends_once_the_limit_is_passed(steps, target, mode, monkeypatch):
    monkeypatch.setattr(insert, "ROUND_BYTES", 1)
    target.run("CREATE TABLE t (id INTEGER PRIMARY KEY CHECK (id < 0))")

    with pytest.raises(StepError, match=r"At least 10[12] of 5,000"):
        steps.load("id\n" + "".join(f"{n}\n" for n in range(5000)), target, mode=mode, tolerate=2)


def test_a_number_that_is_also_loaded_as_text_is_not_misread(steps, sqlite):
    sqlite.run("CREATE TABLE t (price TEXT, total INTEGER)")

    with pytest.raises(StepError, match="`cast`"):
        steps.load("id;price\n1;1.234\n2;2,5\n", sqlite, options={"compute": {"total": "price * 2"}})
