import os

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.steps import copy

FILES = {"path": "*.csv"}


def test_each_content_loads_once_whatever_its_name(follow, steps, target):
    feed = follow("inbox", target, reading=FILES, files=True)
    assert feed.run().received == 0
    (steps.inbox / "a.csv").write_text("id,v\n1,a\n")
    feed.run()
    os.utime(steps.inbox / "a.csv", (1, 1))
    assert not feed.has_work()
    (steps.inbox / "a.csv").rename(steps.inbox / "renamed.csv")
    (steps.inbox / "resent.csv").write_text("id,v\n1,a\n")
    (steps.inbox / "b.csv").write_text("id,v\n2,b\n")

    assert feed.has_work()
    assert feed.run().files == 1
    assert (feed.ids, feed.watermark) == ([1, 2], "b.csv")


@pytest.mark.parametrize(("choice", "ids"), [("load", [1, 22]), ("skip", [1])])
def test_a_changed_file_fails_an_append_unless_told(follow, steps, sqlite, choice, ids):
    feed = follow("inbox", sqlite, reading=FILES, files=True)
    (steps.inbox / "a.csv").write_text("id,v\n1,a\n")
    feed.run()
    (steps.inbox / "a.csv").write_text("id,v\n22,a\n")

    with pytest.raises(StepError, match="changed_files"):
        feed.run()
    follow("inbox", sqlite, reading=FILES, files=True, changed_files=choice).run()
    assert feed.ids == ids


def test_a_merge_follows_a_file_that_changes_back(follow, steps, sqlite):
    feed = follow("inbox", sqlite, "merge", reading=FILES, files=True)
    for value in ("a", "bb", "a"):
        (steps.inbox / "a.csv").write_text(f"id,v\n1,{value}\n")
        feed.run()

    assert sqlite.rows("SELECT v FROM t") == [("a",)]


def test_a_growing_file_is_followed_by_its_column(follow, steps, target):
    feed = follow("inbox", target, reading=FILES)
    text = "id;at;price\n1;13.03.2024 09:00;1,50\n2;14.03.2024 09:00;2,5\n"
    (steps.inbox / "a.csv").write_text(text)
    feed.run()
    assert not feed.has_work()
    (steps.inbox / "a.csv").write_text(text + "3;14.03.2024 09:00;3\n")
    (steps.inbox / "b.csv").write_text("id,at,price\n4,2024-03-15 09:00,4.5\n")

    counts = feed.run()

    assert (counts.received, counts.files) == (2, 2)
    assert (feed.ids, feed.watermark) == ([1, 2, 3, 4], "2024-03-15 09:00:00")


def test_a_file_target_keeps_a_watermark_too(steps, sqlite):
    sqlite.run("CREATE TABLE s (id int); INSERT INTO s VALUES (1)")
    ends = {"from": {"connection": "lite", "table": "s"}, "to": {"connection": "inbox", "path": "out.csv"}}
    spec = CopySpec.model_validate({**ends, "incremental": {"column": "id"}})
    copy.run(spec, steps.prepare())
    assert not copy.has_work(spec, steps.prepare())
    sqlite.run("INSERT INTO s VALUES (2)")
    copy.run(spec, steps.prepare())

    assert (steps.inbox / "out.csv").read_text().replace('"', "").split() == ["id", "1", "2"]


def test_a_file_that_was_loaded_half_sent_is_named_when_the_rest_comes(follow, steps, sqlite):
    (steps.inbox / "a.csv").write_text("id\n1\n2")
    follow("inbox", sqlite, reading=FILES, files=True).run()
    (steps.inbox / "a.csv").write_text("id\n1\n23\n4\n")

    for choice in (None, "load"):
        with pytest.raises(StepError, match="half-sent"):
            follow("inbox", sqlite, reading=FILES, files=True, changed_files=choice).run()
    feed = follow("inbox", sqlite, "merge", reading=FILES, files=True)
    feed.run()
    assert "middle of a line" in feed.warnings


def test_a_source_with_no_rows_has_no_watermark_to_set(follow, steps, sqlite):
    (steps.inbox / "a.json").write_text("[]")
    with pytest.raises(StepError, match="has no rows"):
        follow("inbox", sqlite, reading={"path": "a.json"}).set_watermark("2024-01-01")
