"""A tap's state, versions and deletions."""

import random

import pytest
from pydantic import ValidationError

from apps.engine.errors import StepError
from apps.engine.steps import copy
from tests.support.taps import FIELDS, activate, record, schema, state

DELETING = schema(FIELDS | {"_sdc_deleted_at": {"type": ["null", "string"], "format": "date-time"}})


def deletion(id):
    return record(id, _sdc_deleted_at="2024-03-10T00:00:00Z")


def test_a_tap_resumes_from_its_last_state_and_rows_that_come_again_are_not_doubled(tap):
    tap.load(schema(), record(1, "a"), state(0), record(2, "b"), state(2), record(3, "after the state"))
    assert (tap.bookmark, tap.result.marks[0].after) == (None, "2")

    counts = tap.load(schema(), record(2, "b"), record(3, "c"), record(4, "old"), record(4, "d"))
    assert (tap.bookmark, counts.inserted, counts.updated, counts.skipped) == (2, 1, 1, 2)
    assert tap.rows() == [(1, "a"), (2, "b"), (3, "c"), (4, "d")]

    tap.load()
    assert (tap.bookmark, tap.result.marks[0].after) == (2, "2")


def test_the_state_comes_back_exact_and_only_a_bookmark_is_shown(tap):
    value = '{"token": "s3cret", "lsn": 123456789012345678901234567890, "at": 0.1000000000000000000001}'
    tap.load(schema(), record(1), f'{{"type": "state", "value": {value}}}', end="")
    assert "s3cret" not in tap.result.marks[0].after + tap.steps.log

    partitions = [{"context": {"repo": n}, "replication_key_value": f"2024-0{n}"} for n in (3, 1, 2)]
    tap.load({"type": "STATE", "value": {"bookmarks": {"users": {"partitions": partitions}}}})
    assert (tap.calls[-1]["state"], tap.result.marks[0].after) == (value, "2024-01 to 2024-03")


def test_neither_rows_nor_state_land_unless_the_whole_load_does(tap):
    tap.load(schema(), record(1), state(1))
    for then, last, problem in [
        (3, record(3), "exit code 3"),
        ("die", record(3), "was killed"),
        (0, record("three"), "1 of 2 rows was rejected"),
        (0, '{"type": "STATE", "value": {"cut', "cannot be read, on line 4"),
    ]:
        with pytest.raises(StepError, match=problem):
            tap.load(schema(), record(2), state(2), last, then=then)
        assert (tap.bookmark, tap.rows("id")) == (1, [(1,)])

    tap.will_send(schema(), record(2), state(2))
    copy.run(tap.make_spec(), tap.prepare(is_test_run=True))
    tap.load()
    assert (tap.bookmark, tap.rows("id")) == (1, [(1,)])


def test_a_replace_is_given_no_state_and_keeps_the_last_record_of_each_key(tap):
    whole = {"incremental": None, "to": {"mode": "replace"}}
    tap.load(schema(), record(1, "a"), record(2, "b"), state(2), **whole)
    counts = tap.load(schema(), record(2, "old"), record(3, "c"), record(2, "new"), state(3), **whole)
    assert (tap.bookmark, counts.skipped, tap.rows()) == (None, 1, [(2, "new"), (3, "c")])

    with pytest.raises(StepError, match="No rows came from users"):
        tap.load(state(3), **whole)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"to": {"mode": "append"}}, "an append would double them"),
        ({"to": {"mode": "replace"}}, "would keep only the newest rows"),
        ({"incremental": {"column": "id"}}, "keeps its own place"),
        ({"incremental": {"state": True, "column": "id"}}, "use `replication_key`"),
        ({"reading": {"stream": None, "table": "t"}}, "needs the `stream`"),
        ({"incremental": {"state": True, "replication_key": "at"}, "mask": {"at": "hash"}}, "is the cursor"),
    ],
)
def test_what_would_lose_or_double_rows_is_refused(tap, options, problem):
    with pytest.raises(ValidationError, match=problem):
        tap.make_spec(**options)


def test_an_append_can_accept_repeats_and_a_merge_needs_a_key(tap):
    with pytest.raises(StepError, match="A merge needs a key"):
        tap.load(schema(key=[]), record(1))
    appending = {"incremental": {"state": True, "allow_repeats": True}, "to": {"mode": "append"}}
    tap.load(schema(), record(1), state(1), **appending)
    tap.load(schema(), record(1), record(2), state(2), **appending)
    assert (tap.bookmark, tap.rows("id")) == (1, [(1,), (1,), (2,)])


def test_only_a_new_version_that_is_activated_deletes_the_rows_that_it_lacks(tap):
    def load(*messages):
        tap.load(schema(), *messages, state(0), deletes="remove")
        return [id for (id,) in tap.rows("id")]

    assert load(activate(1), record(1, version=1), record(2, version=1)) == [1, 2]
    # An incremental stream activates the same version on every run.
    assert load(activate(1), record(3, version=1)) == [1, 2, 3]
    assert load(record(9, version=1), record(2, version=2), record(3, version=2), activate(2)) == [2, 3]
    # This version takes two runs, and the second has only a part of it.
    assert load(record(4, version=3)) == [2, 3, 4]
    assert load(record(5, version=3), activate(3)) == [2, 3, 4, 5]


def test_a_stream_without_a_bookmark_is_read_whole_to_find_its_deletions(tap):
    tap.options = {}
    tap.load(schema(), record(1), record(2), state(1), deletes="remove")
    tap.load(schema(), record(2), state(1), deletes="remove")
    assert (tap.bookmark, tap.rows("id")) == (None, [(2,)])


def test_a_deleted_record_is_kept_marked_or_removed(tap):
    tap.load(DELETING, record(1), record(2), record(3), state(1))
    tap.load(DELETING, deletion(1))
    assert tap.rows("id, _sdc_deleted_at IS NULL") == [(1, 0), (2, 1), (3, 1)]

    assert tap.load(DELETING, deletion(2), deletes="mark").deleted == 1
    assert tap.rows("id, _deleted_at IS NULL") == [(1, 1), (2, 0), (3, 1)]

    tap.load(DELETING, record(2, "back"), deletion(3), deletes="remove")
    assert tap.rows("id, _deleted_at") == [(1, None), (2, None)]


def test_any_order_of_changes_and_deletions_leaves_the_last_of_each(tap, postgres, monkeypatch):
    monkeypatch.setattr("apps.engine.connectors.singer.records.BATCH_ROWS", 5)
    tap.target, chance, expected = postgres, random.Random(7), {}
    options = {"deletes": "remove", "rename": {"id": "number"}, "to": {"scope": {"shop": "acme"}}}
    for turn in range(4):
        messages = []
        for _ in range(60):
            id, name = chance.randrange(25), str(chance.random())
            is_deleted = chance.random() < 0.4
            messages.append(deletion(id) if is_deleted else record(id, name))
            expected[id] = None if is_deleted else name
        tap.load(DELETING, *messages, state(turn), **options)
        loaded = dict(postgres.rows("SELECT number, name FROM t"))
        assert loaded == {id: name for id, name in expected.items() if name}
