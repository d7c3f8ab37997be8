"""Types that were guessed, columns that come and go, and the advice that is given about them."""

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Reload
from apps.engine.steps import copy

CHANGES = [
    ("12345", "01569"),
    ("12345", "+4930123456"),
    ("12345", "12E3"),
    ("1.5", "007"),
    ("1.5e-3", "+44"),
    ("true", "1"),
    ("2024-03-10 14:30:00", "2024-03-11 14:30:00+02:00"),
    ("2024-03-10 14:30:00Z", "2024-03-11 14:30:00"),
]


@pytest.mark.parametrize(("first", "later"), CHANGES)
def test_a_guessed_type_changes_no_later_value(steps, postgres, first, later):
    steps.load(f"id,v\n1,{first}\n", postgres)

    counts = steps.load(f"id,v\n2,{later}\n3,{first}\n", postgres, tolerate=50)

    assert (counts.loaded, [(one.code, one.value) for one in steps.rejects]) == (1, [("guessed_type", later)])


@pytest.mark.parametrize("mode", ["append", "merge", "replace"])
def test_a_code_is_refused_in_every_target_and_a_cast_allows_it(steps, target, mode):
    steps.load("id,zip\n1,12345\n", target, mode=mode, key=["id"])

    with pytest.raises(StepError, match=r"change zip of .* to text.*`cast: \{zip: integer\}`"):
        steps.load("id,zip\n2,01569\n", target, mode=mode, key=["id"])
    steps.load("id,zip\n2,01569\n", target, mode=mode, key=["id"], options={"cast": {"zip": "integer"}})

    assert target.rows("SELECT zip FROM t WHERE id = 2") == [(1569,)]


def test_a_computed_column_that_took_a_guessed_type_changes_no_later_value(steps, sqlite):
    options = {"compute": {"z": "coalesce(zip, other)"}, "columns": ["id"]}
    steps.load("id,zip,other\n1,12345,1\n", sqlite, options=options)

    with pytest.raises(StepError, match=r"looks like a code.*`cast: \{z: integer\}`"):
        steps.load("id,zip,other\n2,01569,01\n", sqlite, options=options)
    steps.load("id,zip,other\n2,01569,01\n", sqlite, options=options | {"cast": {"z": "integer"}})

    assert sqlite.rows("SELECT z FROM t") == [(12345,), (1569,)]


@pytest.mark.parametrize(
    ("value", "advice"),
    [("1.5", "widen id"), ("9" * 20, "widen id"), ("A7", "to text"), ("", "Fix the source")],
)
def test_the_advice_for_a_guessed_column_suits_the_cause(steps, sqlite, value, advice):
    steps.load("id,v\n1,a\n", sqlite, mode="merge", key=["id"])

    with pytest.raises(StepError, match=advice):
        steps.load(f"id,v\n{value},b\n", sqlite, mode="merge", key=["id"])


def test_a_rejected_code_loads_again_once_its_column_is_text(steps, postgres):
    steps.load("id,zip\n1,12345\n", postgres)
    steps.load("id,zip\n2,01569\n", postgres, tolerate=100)
    reload = Reload(steps.job.claim, steps.rejects.copy)
    postgres.run("ALTER TABLE t ALTER zip TYPE text")

    steps.prepare(reload=reload)
    steps.load("id,zip\n", postgres)

    assert postgres.rows("SELECT zip FROM t ORDER BY id") == [("12345",), ("01569",)]


def test_other_formats_of_a_number_still_load(steps, postgres):
    steps.load("id,n\n1,5\n", postgres)

    steps.load('id,n\n2,6.0\n3," 7 "\n4,"1,234,567"\n5,(8)\n6,0\n', postgres)

    assert postgres.rows("SELECT n FROM t ORDER BY id") == [(5,), (6,), (7,), (1234567,), (-8,), (0,)]


def test_a_column_that_its_owner_typed_takes_padded_numbers(steps, postgres):
    postgres.run("CREATE TABLE t (id bigint)")

    for text in ("007", "008"):
        steps.load(f"id\n{text}\n", postgres)

    assert postgres.rows("SELECT id FROM t ORDER BY id") == [(7,), (8,)]


def test_a_table_that_is_older_than_its_history_is_guarded_too(steps, postgres):
    steps.load("id,zip\n1,12345\n", postgres)
    postgres.run("DELETE FROM towpath_ledger WHERE stream LIKE '> %'")

    with pytest.raises(StepError, match="looks like a code"):
        steps.load("id,zip\n2,01569\n", postgres)


def test_a_file_without_rows_makes_neither_a_table_nor_a_column(steps, target):
    adding = {"from": {"connection": "inbox", "path": "in.csv"}}
    adding["to"] = {"connection": target.name, "table": "t", "new_columns": "add"}

    steps.load("id,amount\n", target)
    assert not target.has_table("t")
    steps.load("id,amount\n1,5\n", target)
    for text in ("id,amount,n\n", "id,amount,n\n2,6,7\n"):
        (steps.inbox / "in.csv").write_text(text)
        steps.do(copy, CopySpec.model_validate(adding))

    assert target.rows("SELECT amount, n FROM t ORDER BY id") == [(5, None), (6, 7)]


def test_a_source_without_rows_makes_a_table_where_its_types_are_known(steps, postgres, sqlite):
    postgres.run("CREATE TABLE s (id int, v text)")

    steps.copy(postgres, sqlite, table="s")
    steps.load("id,v\n", sqlite, to="u", options={"cast": {"id": "integer", "v": "text"}})

    assert sqlite.has_table("t") and sqlite.has_table("u")


def adding(feed):
    feed.spec = feed.spec.model_copy(
        update={"target": feed.spec.target.model_copy(update={"new_columns": "add"})}
    )
    return feed


def test_a_merge_fills_a_new_column_in_its_earlier_rows(follow, store):
    feed = adding(follow(store, store, "merge"))
    feed.add((1, "2020-01-01 00:00:00"), (2, "2021-01-01 00:00:00"), (3, "2024-01-01 00:00:00"))
    feed.run()
    store.run("DELETE FROM t WHERE id = 2; ALTER TABLE s ADD tier int; UPDATE s SET tier = 10 * id")

    assert feed.has_work()
    feed.run()

    assert store.rows("SELECT id, tier FROM t ORDER BY id") == [(1, 10), (3, 30)]
    assert not feed.has_work()


def test_a_column_that_was_added_by_hand_is_filled_too(follow, postgres, sqlite):
    postgres.run("CREATE TABLE s (id int, at timestamp, tier int DEFAULT 7)")
    sqlite.run("CREATE TABLE t (id int, at timestamp)")
    feed = follow(postgres, sqlite, "merge")
    feed.add((1, "2020-01-01 00:00:00"), (2, "2024-01-01 00:00:00"))
    feed.run()
    assert not feed.has_work()

    sqlite.run("ALTER TABLE t ADD tier int")
    assert feed.has_work()
    feed.run()

    assert sqlite.rows("SELECT tier FROM t") == [(7,), (7,)]


def test_earlier_files_that_had_the_column_fill_it(steps, follow, sqlite):
    feed = follow("inbox", sqlite, "merge", {"path": "*.csv"}, files=True)
    for number, text in enumerate(["id,v\n1,a\n", "id,v,tier\n2,b,20\n", "id,v,tier\n3,c,30\n"]):
        (steps.inbox / f"{number}.csv").write_text(text)
        (adding(feed) if number == 2 else feed).run()

    assert sqlite.rows("SELECT id, tier FROM t ORDER BY id") == [(1, None), (2, 20), (3, 30)]


def test_a_widened_source_column_is_no_error_in_the_source(steps, postgres):
    postgres.run("CREATE TABLE s (id int, v varchar(3)); INSERT INTO s VALUES (1, 'abc')")
    steps.copy(postgres, postgres, table="s", mode="replace")
    postgres.run("ALTER TABLE s ALTER v TYPE varchar(20); UPDATE s SET v = 'abcdef'")

    with pytest.raises(StepError, match=r"Widen v of public.t \(character varying\(3\)\) .* varying\(20\)"):
        steps.copy(postgres, postgres, table="s", mode="replace")


def test_the_advice_for_a_dropped_column_that_is_required_works(steps, postgres):
    postgres.run("CREATE TABLE s (id int, v text NOT NULL); INSERT INTO s VALUES (1, 'a')")
    steps.copy(postgres, postgres, table="s", mode="replace")
    postgres.run("ALTER TABLE s DROP v")

    with pytest.raises(StepError, match=r"`constants: \{v: ...\}`. Or let v take NULL .* `exclude: \[v\]`"):
        steps.copy(postgres, postgres, table="s", mode="replace")
    steps.copy(postgres, postgres, table="s", mode="replace", options={"constants": {"v": "none"}})

    assert postgres.rows("SELECT v FROM t") == [("none",)]


def test_times_with_a_zone_go_into_a_new_mysql_table_as_utc(steps, maria):
    for hour in (8, 9):
        steps.load(f"at\n2026-01-31T0{hour}:00:00+01:00\n", maria)

    assert maria.rows("SELECT hour(at) FROM t ORDER BY 1") == [(7,), (8,)]
