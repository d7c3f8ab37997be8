"""A late-commit scan finds the rows that arrive with a cursor value below the watermark."""

import random
import time
from datetime import datetime, timedelta

import pytest

from apps.engine.definition.undo import UndoSpec
from apps.engine.incremental import late_commits
from apps.engine.job import UndoRetention
from apps.engine.steps import undo

HOUR = 3600
START = datetime(2024, 3, 10)


def stamp(hours):
    return str(START + timedelta(seconds=round(hours * HOUR)))


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        hours, began = 0, time.time()

        def time(self):
            return self.began + self.hours * HOUR

    monkeypatch.setattr(late_commits, "time", made := Clock())
    return made


@pytest.fixture
def many(monkeypatch):
    """A handful of rows counts as too many to read again on every run."""
    monkeypatch.setattr(late_commits, "FEW_ROWS", 2)
    monkeypatch.setattr(late_commits, "PART_ROWS", 3)


@pytest.fixture
def shop(make_store):
    made = make_store("shop")
    made.run("CREATE TABLE s (id int, at timestamp, v text)")
    return made


@pytest.mark.parametrize("mode", ["append", "merge"])
@pytest.mark.parametrize("column", ["at", "id"])
def test_a_transaction_that_stays_open_in_mysql_is_loaded_once(follow, maria, sqlite, mode, column):
    maria.run("CREATE TABLE s (id int PRIMARY KEY, at datetime)")
    feed = follow(maria, sqlite, mode, column=column)
    feed.add((1, stamp(0)))
    feed.run()
    with maria.connect() as slow:
        slow.execute("BEGIN")
        slow.execute(f"INSERT INTO s VALUES (2, '{stamp(1)}')")
        feed.add((50_000, stamp(24)))
        feed.run()
        assert not feed.has_work()
        slow.execute("COMMIT")

    assert feed.has_work()
    assert [feed.run().loaded, feed.run().received] == [1, 0]
    assert feed.ids == [1, 2, 50_000]


@pytest.mark.parametrize("system", ["postgresql", "duck", "alchemy", "file"])
def test_every_kind_of_source_gets_a_late_commit_scan(request, steps, follow, make_store, sqlite, system):
    if system == "file":
        feed = follow("inbox", sqlite, reading={"path": "*.csv"})

        def add(number, at):
            (steps.inbox / f"{number}.csv").write_text(f"id,at\n1,{stamp(20)}\n{number},{at}\n")
    else:
        source = request.getfixturevalue("duck") if system == "duck" else make_store("shop", "postgresql")
        source.run('CREATE TABLE s (id int, "at" timestamp)')
        if system == "alchemy":
            make_store("shop", url=source.url.replace("postgresql:", "sqlalchemy+postgresql+psycopg:"))
        feed = follow(source, sqlite)

        def add(number, at):
            source.run(f"INSERT INTO s VALUES ({number}, '{at}')")

    add(2, stamp(23))
    feed.run()
    before = feed.ids
    add(3, stamp(1))

    assert [feed.run().loaded, feed.run().received] == [1, 0]
    assert feed.ids == [*before, 3]


@pytest.mark.parametrize(("column", "mode"), [("at", "append"), ("id", "merge")])
def test_postgresql_loads_a_row_that_was_stamped_long_before_it_was_written(
    follow, postgres, sqlite, column, mode
):
    postgres.run("CREATE TABLE s (id int PRIMARY KEY, at timestamptz, v text)")
    feed = follow(postgres, sqlite, mode, column=column)
    feed.add((1, stamp(-30)), (2, stamp(0)), (9000, stamp(24)))
    feed.run()
    assert not feed.has_work()

    feed.add((3, stamp(0)), (4, stamp(23.5)))

    assert feed.has_work()
    assert [feed.run().loaded, feed.run().received] == [2, 0]
    assert feed.ids == [1, 2, 3, 4, 9000]


def test_a_state_that_remembers_no_old_rows_is_scanned_from_its_floor_up(
    follow, postgres, sqlite, monkeypatch
):
    postgres.run("CREATE TABLE s (id int, at timestamptz)")
    feed = follow(postgres, sqlite)
    feed.add((1, stamp(1)), (2, stamp(4.9)), (3, stamp(5)))
    with monkeypatch.context() as released:
        released.setattr(late_commits.LateCommitScan, "conclude", lambda *_: None)
        feed.run()
    feed.add((5, stamp(9)))
    feed.run()

    feed.add((4, stamp(8.5)))

    assert [feed.run().loaded, feed.run().received] == [1, 0]
    assert feed.ids == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (id)"])
def test_an_old_row_that_is_edited_in_place_is_not_appended_again(follow, make_store, sqlite, key):
    source = make_store("shop")
    source.run(f"CREATE TABLE s (id int, at timestamp, v text{key})")
    feed = follow(source, sqlite)
    feed.add((1, stamp(1)), (2, stamp(1)), (3, stamp(20)))
    feed.run()

    source.run("UPDATE s SET v = 'paid' WHERE id = 1")

    assert not feed.has_work()
    assert feed.run().received == 0


def test_an_append_that_follows_the_primary_key_takes_each_row_once(follow, source, sqlite):
    source.run("CREATE TABLE s (id int PRIMARY KEY, at timestamp, v text)")
    feed = follow(source, sqlite, column="id")
    feed.add((1, stamp(1)))
    feed.run()

    source.run("UPDATE s SET v = 'paid'")

    assert feed.run().received == 0


def test_a_late_deletion_in_a_long_list_is_applied_by_the_next_load(follow, shop, sqlite, many):
    shop.run("CREATE TABLE d (id int, at timestamp)")
    feed = follow(shop, sqlite, "merge", column="at", deletions={"table": "d", "column": "at"})
    feed.add((1, stamp(0)), (2, stamp(20)))
    shop.run("INSERT INTO d VALUES " + ", ".join(f"(9, '{stamp(hour)}')" for hour in range(10, 20)))
    feed.run()

    shop.run(f"DELETE FROM s WHERE id = 1; INSERT INTO d VALUES (1, '{stamp(2)}')")
    assert not feed.has_work()
    feed.run()

    assert feed.ids == [2]


def test_an_edited_entry_does_not_delete_a_row_that_came_back(follow, shop, sqlite):
    shop.run("CREATE TABLE d (code int, at timestamp, is_sent int)")
    shop.run(f"INSERT INTO d VALUES (1, '{stamp(1)}', 0), (8, '{stamp(1)}', 0), (9, '{stamp(9)}', 0)")
    feed = follow(shop, sqlite, "merge", column="at", deletions={"table": "d", "column": "at", "key": "code"})
    feed.add((1, stamp(2)), (2, stamp(9)))
    feed.run()

    shop.run("UPDATE d SET is_sent = 1 WHERE code = 1; DELETE FROM d WHERE code = 8")
    feed.run()

    assert feed.ids == [1, 2]


def test_a_busy_table_is_read_again_twice_a_day_until_nothing_more_can_come(
    follow, shop, sqlite, clock, many
):
    feed = follow(shop, sqlite)
    feed.add(*((number, stamp(number)) for number in range(2, 12)))
    feed.run()
    feed.add((1, stamp(1)))
    started = []

    for clock.hours in range(1, 80):
        if feed.has_work():
            started.append((clock.hours, feed.run().loaded))

    assert started == [(13, 1), (26, 0)]


def test_a_late_commit_scan_stays_right_after_an_undo(steps, follow, shop, sqlite, clock, many):
    feed = follow(shop, sqlite)
    for run in range(3):
        clock.hours = 30 * run
        feed.add(*((10 * run + number, stamp(clock.hours + number)) for number in range(1, 7)))
        feed.run(run_id=run, keeping=UndoRetention("acme/", 5))
    loaded = feed.ids

    for run in (2, 1):
        steps.do(undo, UndoSpec(connection="lite", prefix="acme/", run=run, loads=1))
    feed.run()

    assert feed.ids == loaded


def test_rows_below_a_watermark_that_was_set_by_hand_stay_out(follow, shop, sqlite):
    feed = follow(shop, sqlite)
    feed.add((1, stamp(1)), (2, stamp(5)), (3, stamp(9)))

    feed.set_watermark(stamp(2))
    feed.run()
    feed.run()

    assert feed.ids == [2, 3]


def test_past_the_limit_only_the_newest_rows_are_remembered(steps, follow, shop, sqlite, monkeypatch):
    monkeypatch.setattr(late_commits, "MAX_ROWS", 3)
    feed = follow(shop, sqlite)
    feed.add(*((number, stamp(number)) for number in range(2, 22, 2)))
    feed.run()
    assert "among the newest 3 rows" in steps.log

    feed.add((17, stamp(17)))

    assert feed.run().received == 1


@pytest.mark.parametrize(
    ("seed", "column", "mode"), [(1, "at", "append"), (2, "id", "append"), (3, "id", "merge")]
)
def test_any_commit_up_to_a_day_late_loads_once_within_a_day(
    follow, shop, sqlite, clock, many, seed, column, mode
):
    chance, feed = random.Random(seed), follow(shop, sqlite, mode, column=column)
    pending, committed = [], {}
    while clock.hours < 150:
        for _ in range(chance.randrange(4)):
            clock.hours += 0.01
            row = (round(clock.hours * 10_000), stamp(clock.hours))
            pending.append((clock.hours + chance.choice([0, 0, chance.uniform(0, 24), 24]), row))
        clock.hours += chance.uniform(0.2, 4)
        for at, row in [one for one in pending if one[0] <= clock.hours]:
            pending.remove((at, row))
            feed.add(row)
            committed[row[0]] = at
        if committed and feed.has_work():
            feed.run()
        loaded = feed.ids if committed else []

        assert len(loaded) == len(set(loaded))
        assert {number for number, at in committed.items() if at < clock.hours - 20} <= set(loaded)


@pytest.mark.parametrize("few", [2, 100])
@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (id)"])
def test_rows_that_are_out_of_sight_while_the_floor_passes_are_not_late(
    follow, make_store, sqlite, monkeypatch, clock, key, few
):
    monkeypatch.setattr(late_commits, "FEW_ROWS", few)
    source = make_store("shop")
    source.run(f"CREATE TABLE s (id int, at timestamp{key})")
    feed, first = follow(source, sqlite), [(1, stamp(1)), (2, stamp(1)), (2 + bool(key), stamp(1))]
    feed.add(*first)
    feed.run()
    source.run("DELETE FROM s")
    feed.run()
    feed.add((9, stamp(9)))
    feed.run()

    feed.add(*first, (4, stamp(1)))
    clock.hours = 13

    assert feed.run().loaded == 1


def test_a_file_that_is_sent_again_later_duplicates_nothing(steps, follow, sqlite):
    feed = follow("inbox", sqlite, reading={"path": "in.csv"})

    for number in (1, 9, 1):
        (steps.inbox / "in.csv").write_text(f"id,at\n{number},{stamp(number)}\n")
        feed.run()

    assert feed.ids == [1, 9]


def test_a_kept_watermark_holds_for_another_query(follow, shop, sqlite):
    feed = follow(shop, sqlite, reading={"query": "SELECT id, at FROM s WHERE id > 1"})
    feed.add((1, stamp(1)), (2, stamp(1)), (9, stamp(9)))
    feed.run()

    wider = follow(shop, sqlite, reading={"query": "SELECT id, at FROM s"})

    assert [wider.run().received, wider.run().received] == [0, 0]
    feed.add((5, stamp(9 - 1.1)), (20, stamp(20)))
    wider.run()
    feed.add((10, stamp(10)))
    assert wider.run().loaded == 1
