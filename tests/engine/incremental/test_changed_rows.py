"""An append tells a new row from one that it has loaded with other values, or refuses."""

import pytest

from apps.engine.definition.change_choices import WatermarkChoices
from apps.engine.errors import StepError
from apps.engine.incremental import cursor

EARLY, LATE = "2024-03-10 01:00:00", "2024-03-10 20:00:00"
EDIT = "UPDATE s SET v = 'paid' WHERE {0} = 1"
ADD = f"INSERT INTO s VALUES (4, '{EARLY}', 'new')"
DELETE = "DELETE FROM s WHERE {0} = 2"


def fill(store, name):
    store.run(f"CREATE TABLE s ({name} int, at timestamp, v text)")
    store.run(f"INSERT INTO s VALUES (1, '{EARLY}', 'new'), (2, '{EARLY}', 'new'), (3, '{LATE}', 'new')")


def list_numbers(target, name):
    return [number for (number,) in target.rows(f"SELECT {name} FROM t ORDER BY 1")]


def keep(feed):
    feed.spec = feed.spec.with_choices(WatermarkChoices((), "acme/", feed.steps.endpoints.get, altered_at=1))
    return feed


@pytest.mark.parametrize(
    ("name", "changes", "loaded"),
    [
        ("id", [EDIT, ADD], [1, 2, 3, 4]),
        ("id", [EDIT, DELETE], [1, 2, 3]),
        ("id", [DELETE, ADD], [1, 2, 3, 4]),
        ("id", [EDIT, DELETE, ADD], [1, 2, 3, 4]),
        ("order_id", [EDIT, ADD], [1, 2, 3, 4]),
        ("order_id", [EDIT, DELETE], [1, 2, 3]),
        ("shop_id", ["UPDATE s SET shop_id = 9 WHERE shop_id = 1"], [1, 2, 3]),
        ("n", [EDIT], [1, 2, 3]),
        ("n", [ADD], [1, 2, 3, 4]),
        ("n", [EDIT, DELETE], [1, 2, 3]),
    ],
)
def test_an_edited_row_with_no_key_is_told_from_a_late_one(follow, sqlite, make_store, name, changes, loaded):
    fill(shop := make_store("shop"), name)
    feed = follow(shop, sqlite)
    feed.run()

    shop.run(";".join(changes).format(name))
    feed.run()

    assert not feed.has_work()
    assert list_numbers(sqlite, name) == loaded


def test_with_no_id_an_edit_beside_a_late_row_is_refused(follow, sqlite, make_store):
    fill(shop := make_store("shop"), "n")
    feed = follow(shop, sqlite)
    feed.run()
    shop.run(f"{EDIT}; {ADD}".format("n"))

    with pytest.raises(StepError, match=f"whose at is {EARLY}.*cannot tell.*it is {LATE}"):
        feed.run()
    feed.set_watermark(LATE)
    shop.run("INSERT INTO s VALUES (5, '2024-03-10 21:00:00', 'new')")
    feed.run()

    assert list_numbers(sqlite, "n") == [1, 2, 3, 5]


@pytest.mark.parametrize(("name", "late"), [("id", [4]), ("n", [4, 5])])
def test_late_rows_load_from_a_file_that_takes_the_place_of_another(steps, follow, sqlite, name, late):
    feed = follow("inbox", sqlite, reading={"path": "in.csv"})

    for rows in ([(1, EARLY), (3, LATE)], [(number, EARLY) for number in late]):
        (steps.inbox / "in.csv").write_text(f"{name},at\n" + "".join(f"{n},{at}\n" for n, at in rows))
        feed.run()

    assert list_numbers(sqlite, name) == [1, 3, *late]


@pytest.mark.parametrize("system", ["sqlite", "postgresql"])
@pytest.mark.parametrize(("name", "at"), [("id", LATE), ("n", "2024-03-10 19:59:00")])
def test_a_kept_append_knows_its_rows_in_a_query_that_alters_them(
    follow, sqlite, make_store, system, name, at
):
    fill(shop := make_store("shop", system), name)
    shop.run("INSERT INTO s VALUES (4, NULL, 'new')")
    follow(shop, sqlite).run()
    shop.run(f"INSERT INTO s VALUES (5, '{at}', 'new'), (6, '2024-03-10 20:01:00', 'new')")
    feed = keep(follow(shop, sqlite, reading={"query": f"SELECT {name}, at, upper(v) AS v FROM s"}))

    assert [feed.run().loaded, feed.has_work()] == [2, False]
    assert list_numbers(sqlite, name) == [1, 2, 3, 4, 5, 6]


def test_a_kept_append_knows_its_rows_in_a_query_that_alters_their_ids(follow, sqlite, make_store):
    fill(shop := make_store("shop"), "id")
    follow(shop, sqlite).run()
    feed = keep(follow(shop, sqlite, reading={"query": "SELECT id + 100 AS id, at, v FROM s"}))

    assert feed.run().loaded == 0


@pytest.mark.parametrize("described", [0, 100])
def test_a_kept_append_refuses_where_new_rows_hide_among_altered_ones(
    follow, sqlite, make_store, monkeypatch, described
):
    monkeypatch.setattr(cursor, "MAX_DESCRIBED_ROWS", described)
    fill(shop := make_store("shop"), "n")
    follow(shop, sqlite).run()
    shop.run(f"INSERT INTO s VALUES (4, '{LATE}', 'new'), (5, '2024-03-10 20:01:00', 'new')")
    feed = keep(follow(shop, sqlite, reading={"query": "SELECT n, at, upper(v) AS v FROM s"}))

    with pytest.raises(StepError, match="source was changed"):
        feed.run()
    shop.run("DELETE FROM s WHERE n = 4")
    feed.run()

    assert list_numbers(sqlite, "n") == [1, 2, 3, 5]


def test_a_row_in_the_lookback_that_is_out_of_sight_for_a_run_is_not_appended_again(follow, store):
    feed = follow(store, store)
    feed.add((1, LATE))
    feed.run()
    store.run("DELETE FROM s")
    feed.add((2, LATE))
    feed.run()
    feed.run()

    feed.add((1, LATE))

    assert feed.run().loaded == 0


def test_a_file_that_is_sent_again_within_the_lookback_duplicates_nothing(steps, follow, sqlite):
    feed = follow("inbox", sqlite, reading={"path": "in.csv"})

    for number in (1, 2, 1):
        (steps.inbox / "in.csv").write_text(f"n,at\n{number},{LATE}\n")
        feed.run()

    assert list_numbers(sqlite, "n") == [1, 2]


def test_a_row_that_is_changed_back_in_the_lookback_is_appended_again(follow, sqlite, make_store):
    fill(shop := make_store("shop"), "id")
    feed = follow(shop, sqlite)

    for text in "aba":
        shop.run(f"UPDATE s SET v = '{text}'")
        feed.run()

    assert sqlite.rows("SELECT v FROM t WHERE id = 3") == [("a",), ("b",), ("a",)]


def fill_keyed(store, table, *numbers):
    store.run(f"CREATE TABLE {table} (order_no int PRIMARY KEY, at timestamp)")
    for number in numbers:
        store.run(f"INSERT INTO {table} VALUES ({number}, '{LATE}')")


@pytest.mark.parametrize("new", [[3], [3, 4]])
def test_a_kept_append_knows_new_rows_by_a_primary_key_of_any_name(follow, sqlite, make_store, new):
    fill_keyed(shop := make_store("shop"), "s", 1, 2)
    follow(shop, sqlite).run()
    fill_keyed(shop, "moved", 1, *new)

    keep(follow(shop, sqlite, reading={"table": "moved"})).run()

    assert list_numbers(sqlite, "order_no") == [1, 2, *new]


def test_a_row_that_comes_back_is_known_by_a_primary_key_of_any_name(follow, sqlite, make_store):
    fill_keyed(shop := make_store("shop"), "s")
    feed = follow(shop, sqlite)

    for number in (1, 2, 1):
        shop.run(f"DELETE FROM s; INSERT INTO s VALUES ({number}, '{LATE}')")
        feed.run()

    assert list_numbers(sqlite, "order_no") == [1, 2]
