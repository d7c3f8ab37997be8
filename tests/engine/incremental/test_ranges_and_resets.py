from dataclasses import replace

import pytest

from apps.engine import ledger
from apps.engine.errors import StepError
from apps.engine.job import Reload, Window
from apps.engine.monitor import Monitor
from apps.engine.steps import copy, reset

DAYS = [(day, f"2024-03-0{day} 00:00:00") for day in range(1, 5)]


def test_a_range_holds_its_start_and_leaves_the_watermark(follow, store, steps):
    feed = follow(store, store)
    feed.add(*DAYS, (9, None))
    feed.run()
    feed.run(window=Window(" 2024/3/2", "2024-03-04T01:00+01:00"))

    assert (feed.ids, steps.result.marks) == ([1, 2, 2, 3, 3, 4, 9], ())
    assert feed.run().received == 0


@pytest.mark.parametrize(
    ("column", "window", "said"),
    [
        ("at", Window("03/04/2024", None), "start, 03/04/2024, is not a time"),
        ("id", Window(None, "2024-03-01"), "end, 2024-03-01, is not a number"),
        ("id", Window("3", "3"), "must end after"),
    ],
)
def test_a_bad_range_is_explained(follow, store, column, window, said):
    feed = follow(store, store, column=column)
    feed.add(*DAYS)

    with pytest.raises(StepError, match=said):
        feed.run(window=window)


def test_row_versions_are_typed_in_hex_or_decimal(follow, sqlite):
    sqlite.run(
        "CREATE TABLE s (id int, at blob); INSERT INTO s VALUES (1, x'00ff'), (2, x'0100'), (3, x'0101')"
    )
    feed = follow(sqlite, sqlite)
    feed.run(window=Window("0x0100", "257"))

    assert feed.ids == [2]


def test_rows_after_a_watermark_set_by_hand_load_next(follow, store):
    feed = follow(store, store)
    feed.add(*DAYS)
    with pytest.raises(StepError, match="not a time"):
        feed.set_watermark("soon")
    feed.set_watermark("2024-03-02")

    assert feed.watermark == "2024-03-02 00:00:00"
    feed.run()
    assert feed.ids == [3, 4]


def test_reset_forgets_only_its_own_streams(follow, store, steps):
    feed = follow(store, store)
    feed.add(*DAYS)
    for stream in ("acme/a_b/1", "acme/a_b/2", "acme/axb/1"):
        copy.run(feed.spec, replace(steps.prepare(), stream=stream))

    counts = feed.reset("nowhere", "t", prefix="acme/a_b/")

    assert counts.deleted == 12
    marks = ledger.settle(store.endpoint, steps.job.claim).result.marks
    assert [(m.stream, m.before, m.after) for m in marks] == [
        (f"acme/a_b/{n}", DAYS[3][1], None) for n in (1, 2)
    ]
    assert copy.has_work(feed.spec, replace(steps.job, stream="acme/a_b/2"))
    assert reset.count_rows(store.endpoint, ["s", "t", "u"], Monitor()) == {"s": 4, "t": 0, "u": None}
    # The other workflow has lost its rows too, and loads them again.
    assert copy.run(feed.spec, replace(steps.prepare(), stream="acme/axb/1")).outputs["rows"] == 4
    feed.reset(prefix="acme/a_b/")
    assert not copy.has_work(feed.spec, replace(steps.job, stream="acme/axb/1"))


def test_truncating_never_cascades_into_another_table(follow, store):
    feed = follow(store, store, "merge")
    feed.add(*DAYS)
    feed.run()
    store.run("CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); INSERT INTO child VALUES (1)")

    with pytest.raises(StepError, match="child"):
        feed.reset("t")
    assert not feed.has_work()
    assert feed.reset("child", "t").deleted == 5


@pytest.fixture
def rejecting(follow, store, steps):
    def start(mode="append"):
        store.run("CREATE TABLE allowed (id int PRIMARY KEY); INSERT INTO allowed VALUES (1), (3), (4), (5)")
        store.run("CREATE TABLE t (id int REFERENCES allowed, at timestamp, v text)")
        feed = follow(store, store, mode, tolerate=50)
        feed.add(*DAYS)
        assert feed.run().failed == 1
        store.run("INSERT INTO allowed VALUES (2)")
        return feed, Reload(steps.job.claim, steps.rejects.copy)

    return start


def test_rejected_rows_load_again_once(rejecting):
    feed, reload = rejecting()
    assert "load the rejected rows again" in feed.warnings
    feed.add((5, "2024-03-05 00:00:00"))
    feed.run()

    assert feed.run(reload=reload).loaded == 1
    with pytest.raises(StepError, match="once already"):
        feed.run(reload=reload)
    assert (feed.ids, feed.has_work()) == ([1, 2, 3, 4, 5], False)


def test_a_reload_that_could_duplicate_or_lose_a_row_is_refused(rejecting):
    feed, reload = rejecting()
    with pytest.raises(StepError, match="could not be read into columns"):
        feed.run(reload=replace(reload, read=lambda: [replace(reload.read()[0], row={})]))
    with pytest.raises(StepError, match="0 are kept"):
        feed.run(reload=replace(reload, read=list))
    feed.run(window=Window("2024-03-02", "2024-03-03"))
    with pytest.raises(StepError, match="same part"):
        feed.run(reload=reload)
    feed.reset()
    with pytest.raises(StepError, match="reset"):
        feed.run(reload=reload)


def test_a_reload_cannot_set_a_merged_row_back(rejecting, store):
    feed, reload = rejecting("merge")
    store.run("UPDATE s SET at = '2024-03-09 00:00:00' WHERE id = 2")
    feed.run()

    with pytest.raises(StepError, match="newer versions"):
        feed.run(reload=reload)
