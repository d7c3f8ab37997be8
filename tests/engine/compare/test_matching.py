import random
from collections import Counter

import pytest

from apps.engine.compare import hashes, matching, pairs
from apps.engine.connectors.sql import row_batches
from apps.engine.errors import StepError


@pytest.fixture
def small_buffers(monkeypatch):
    """Make a few hundred rows fill many batches, spill their hashes and need several buckets."""
    monkeypatch.setattr(row_batches, "BATCH_ROWS", 30)
    monkeypatch.setattr(row_batches, "FETCH_ROWS", 10)
    monkeypatch.setattr(hashes, "MEMORY_RECORDS", 50)
    monkeypatch.setattr(matching, "SPREAD_COPIES", 7)
    monkeypatch.setattr(pairs, "BUCKET_BYTES", 500)


def fill(store, table, rows):
    with store.connect() as connection:
        connection.execute("BEGIN")
        connection.execute(f"CREATE TABLE {table} (a text, b text, v text)")
        connection.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)
        connection.execute("COMMIT")


def draw(seed):
    chance = random.Random(seed)
    parts = ["", "a", "A", "a ", "aa", *map(str, range(15))]
    return [(*chance.choices(parts, k=2), chance.choice(["", None, "x"])) for _ in range(600)]


def test_keyed_rows_match_as_in_a_dictionary(sync, shop, sqlite, small_buffers):
    ours, theirs = ({row[:2]: row for row in draw(seed)} for seed in (0, 10))
    fill(shop, "s", draw(0))
    fill(sqlite, "t", theirs.values())
    different = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    expected = len(ours.keys() - theirs.keys()), len(different), len(theirs.keys() - ours.keys())
    copy = sync(shop, sqlite, writing={"key": ["a", "b"]}, plain=True)

    assert copy.report() == (*expected, 0)
    assert {tuple(tuple(row.values()) for row in pair) for pair in copy.pairs} == {
        (ours[key], theirs[key]) for key in different
    }
    assert copy.run() == expected
    assert copy.list_rows() == sorted(ours.values(), key=repr)


def test_keyless_rows_match_as_in_a_counter(sync, shop, sqlite, small_buffers):
    ours, theirs = Counter(draw(1)), Counter(draw(11))
    fill(shop, "s", ours.elements())
    fill(sqlite, "t", theirs.elements())
    copy = sync(shop, sqlite)

    assert copy.run() == ((ours - theirs).total(), 0, (theirs - ours).total())
    assert Counter(copy.list_rows()) == ours


def test_more_copies_of_a_row_than_fit_in_memory_are_matched(sync, shop, sqlite, small_buffers):
    fill(shop, "s", [("a", "b", "x"), ("a", "b", "y")] * 150 + draw(0)[:20])
    copy = sync(shop, sqlite, deletes="mark")
    copy.run()
    shop.run("DELETE FROM s WHERE b = 'b' AND v = 'x' AND rowid <= 200")
    assert copy.run() == (0, 0, 100)

    shop.run("INSERT INTO s SELECT * FROM s WHERE b = 'b'")
    assert copy.run() == (150, 50, 0)
    keyed = sync(shop, sqlite, writing={"table": "u", "key": ["a"]}, where="b = 'b'", plain=True)
    keyed.run()
    shop.run("INSERT INTO s VALUES ('a', 'b', 'last')")
    assert keyed.run() == (0, 1, 0)
    assert sqlite.rows("SELECT v FROM u") == [("last",)]


def test_a_full_temporary_folder_is_named(sync, shop, sqlite, small_buffers, monkeypatch):
    fill(shop, "s", draw(0))
    fill(sqlite, "t", draw(1))
    monkeypatch.setattr(hashes, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115, PTH123

    with pytest.raises(StepError, match="temporary folder: No space left"):
        sync(shop, sqlite).run()
