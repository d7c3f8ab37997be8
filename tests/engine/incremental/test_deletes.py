"""`deletes` on an incremental merge, and Repair."""

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import Reload, UndoRetention, Window
from apps.engine.steps import undo

NEW = "2024-06-01 00:00:00"


@pytest.fixture
def merge(follow, sqlite, make_store):
    """Return a function that loads four rows with a merge that has these options."""
    sqlite.run("CREATE TABLE s (id int, at timestamp, v text)")
    sqlite.run(
        "INSERT INTO s VALUES " + ", ".join(f"({n}, '2024-02-0{n} 10:00:00', 'a')" for n in range(1, 5))
    )

    def load(target=None, **options):
        feed = follow(sqlite, target or make_store("copy"), "merge")
        feed.spec = CopySpec.model_validate(feed.spec.model_dump(exclude_unset=True) | options)
        feed.run()
        return feed

    return load


def changes(counts):
    return counts.inserted, counts.updated, counts.deleted


def test_a_deletion_is_work_and_is_applied(merge, target):
    feed = merge(target, deletes="remove")
    assert not feed.has_work()
    feed.source.run("DELETE FROM s WHERE id = 1")

    assert feed.has_work()
    assert (changes(feed.run()), feed.ids) == ((0, 0, 1), [2, 3, 4])
    assert not feed.has_work()


def test_keys_are_compared_through_the_transforms(merge):
    feed = merge(deletes="remove", where="v = 'a'", compute={"id": "id * 10"})
    feed.source.run("UPDATE s SET v = 'hidden' WHERE id = 2")
    assert (changes(feed.run()), feed.ids) == ((0, 0, 1), [10, 30, 40])

    feed.source.run("UPDATE s SET v = 'a'")

    assert feed.has_work()
    assert (changes(feed.run()), feed.ids) == ((1, 0, 0), [10, 20, 30, 40])


def test_a_row_whose_filter_fails_is_not_taken_for_deleted(merge):
    feed = merge(deletes="remove", where="100 / CAST(replace(v, 'a', '1') AS int) > 0", max_error_percent=50)
    feed.source.run("UPDATE s SET v = 'x' WHERE id = 2")

    assert (feed.run().failed, feed.ids) == (1, [1, 2, 3, 4])


def test_a_deleted_row_is_marked(merge):
    feed = merge(deletes="mark")
    feed.source.run("DELETE FROM s WHERE id = 1")

    assert changes(feed.run()) == (0, 0, 1)
    assert feed.target.rows("SELECT id FROM t WHERE _deleted_at IS NOT NULL") == [(1,)]
    assert not feed.has_work()


def test_a_row_is_deleted_after_those_that_referred_to_it_have_changed(follow, sqlite, postgres):
    sqlite.run("CREATE TABLE s (id int, at int, boss int); INSERT INTO s VALUES (1, 1, NULL), (2, 2, 1)")
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, at int, boss int REFERENCES t)")
    feed = follow(sqlite, postgres, "merge")
    feed.spec = feed.spec.model_copy(update={"deletes": "remove"})
    feed.run()
    sqlite.run("DELETE FROM s WHERE id = 1; UPDATE s SET at = 3, boss = NULL")

    assert changes(feed.run()) == (0, 1, 1)


def test_a_new_column_can_be_added_after_keys_were_compared(merge, maria):
    to = {"connection": "maria", "table": "t", "mode": "merge", "key": ["id"], "new_columns": "add"}
    feed = merge(maria, deletes="remove", to=to)
    feed.source.run("DELETE FROM s WHERE id = 1; ALTER TABLE s ADD COLUMN w int DEFAULT 7")

    assert changes(feed.run()) == (0, 3, 1)


def test_rows_that_a_watermark_set_by_hand_skips_stay_out(merge):
    feed = merge(deletes="remove")
    feed.source.run(f"INSERT INTO s VALUES (5, '{NEW}', 'a'); DELETE FROM s WHERE id = 1")
    feed.set_watermark("2024-07-01")

    feed.run()

    assert not feed.has_work()
    assert (changes(feed.run()), feed.ids) == ((0, 0, 0), [2, 3, 4])


def test_a_range_an_earlier_date_and_a_reload_delete_nothing(merge, steps):
    feed = merge(deletes="remove", cast={"id": "integer"}, max_error_percent=50)
    feed.source.run(f"INSERT INTO s VALUES (NULL, '{NEW}', 'a')")
    feed.run(for_date="2024-06-01")
    reload = Reload(steps.job.claim, steps.rejects.copy)
    feed.source.run("DELETE FROM s WHERE id = 1")

    for details in (
        {"reload": reload},
        {"window": Window("2024-02-02", "2024-03-01")},
        {"for_date": "2024-05-01"},
    ):
        assert feed.run(**details).received
        assert feed.ids == [1, 2, 3, 4]


def tamper(feed):
    feed.target.run(f"DELETE FROM t WHERE id = 1; UPDATE t SET v = 'x', at = '{NEW}' WHERE id = 2")
    feed.target.run(f"INSERT INTO t (id, at, v) VALUES (9, '{NEW}', 'extra')")


REPLACE = {"to": {"connection": "copy", "table": "t", "mode": "replace", "key": ["id"]}, "incremental": None}


@pytest.mark.parametrize(
    ("options", "deleted"),
    [({}, 0), ({"deletes": "remove"}, 1), ({"incremental": None}, 0), (REPLACE, 1)],
)
def test_a_repair_writes_only_the_differences_and_can_be_undone(merge, steps, options, deleted):
    feed = merge(**options)
    tamper(feed)
    tampered = feed.target.rows("SELECT * FROM t ORDER BY id")

    counts = feed.run(is_repair=True, run_id=7, keeping=UndoRetention("acme/", 2))

    assert (counts.received, counts.skipped, counts.deleted - deleted) == (4, 2, counts.inserted - 1)
    assert feed.target.rows("SELECT id, v FROM t WHERE id < 9 ORDER BY id") == [(n, "a") for n in range(1, 5)]
    assert (9 in feed.ids) == (not deleted)
    steps.do(undo, UndoSpec(connection="copy", prefix="acme/", run=7))
    assert feed.target.rows("SELECT * FROM t ORDER BY id") == tampered


@pytest.mark.parametrize("damage", ["DROP TABLE t", "DELETE FROM t"])
def test_runs_go_on_after_a_repair_of_a_lost_table(merge, damage):
    feed = merge()
    feed.target.run(damage)
    with pytest.raises(StepError, match="watermark says"):
        feed.run()

    assert changes(feed.run(is_repair=True)) == (4, 0, 0)
    feed.add((5, NEW))
    assert (feed.run().received, feed.ids) == (1, [1, 2, 3, 4, 5])


def test_a_repair_takes_the_watermark_back_to_a_restored_source(merge):
    feed = merge()
    feed.source.run("DELETE FROM s WHERE id > 1")

    feed.run(is_repair=True)

    assert feed.watermark == "2024-02-01 10:00:00"


def test_a_repair_leaves_listed_deletions_to_the_next_run(merge, sqlite):
    sqlite.run("CREATE TABLE gone (id int, at timestamp)")
    feed = merge(incremental={"column": "at", "deletions": {"table": "gone", "column": "at"}})
    sqlite.run(f"DELETE FROM s WHERE id = 1; INSERT INTO gone VALUES (1, '{NEW}'); UPDATE s SET v = 'b'")

    assert changes(feed.run(is_repair=True)) == (0, 3, 0)
    assert changes(feed.run()) == (0, 0, 1)


@pytest.mark.parametrize(("deletes", "ids"), [("keep", [1, 2, 3, 4, 9]), ("remove", [1, 2, 3, 4])])
def test_a_repair_leaves_out_the_runs_that_are_not_listed(merge, sqlite, deletes, ids):
    sqlite.run("CREATE TABLE done AS SELECT at FROM s")
    feed = merge(incremental={"column": "at", "runs": {"table": "done", "column": "at"}}, deletes=deletes)
    sqlite.run(f"INSERT INTO s VALUES (5, '{NEW}', 'b'); UPDATE s SET at = '{NEW}', v = 'b' WHERE id = 4")
    tamper(feed)

    feed.run(is_repair=True)

    assert feed.ids == ids
    assert feed.target.rows("SELECT DISTINCT v FROM t WHERE id < 9") == [("a",)]
    sqlite.run(f"INSERT INTO done VALUES ('{NEW}')")
    assert changes(feed.run()) == (1, 1, 0)
