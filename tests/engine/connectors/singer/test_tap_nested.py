"""A stream's objects as columns, and its arrays as child tables."""

from datetime import UTC, datetime

import pytest

from apps.engine.errors import StepError
from tests.support.taps import FIELDS, record, schema, state


def holding(**properties):
    return {"type": ["null", "object"], "properties": properties}


TEXT, MOMENT = {"type": "string"}, {"type": "string", "format": "date-time"}
NESTED = schema(FIELDS | {"team": holding(since=MOMENT, site=holding(zip=TEXT)), "extra": holding()})


def list_columns(tap):
    return [name for (name,) in tap.target.rows("SELECT name FROM pragma_table_info('t')")]


def test_flattened_fields_have_their_schemas_types_whichever_objects_are_null(tap, postgres):
    def load(*records):
        tap.load(NESTED, *records, state(1), reading={"flatten": True}, to={"new_columns": "add"})

    tap.target = postgres
    load(record(1, team=None, extra={"a": {"b": 1}}, unlisted={"c": {"d": True}}))
    load(record(2, team={"since": "2024-03-10T01:00:00+01:00", "site": {"zip": "01234"}}, unlisted=None))
    load(record(3, team={}, extra={"a": None}))
    load()

    assert tap.rows("*") == [
        (1, None, None, None, 1, True),
        (2, None, datetime(2024, 3, 10, tzinfo=UTC), "01234", None, None),
        (3, None, None, None, None, None),
    ]


def test_only_the_listed_objects_are_opened_and_a_plain_value_is_not_lost(tap):
    sent = record(1, team={"site": {"zip": "1"}}, extra={"a": 1}), record(2, team="none")
    tap.load(NESTED, *sent, reading={"flatten": ["team"]})
    assert list_columns(tap) == ["id", "name", "team__since", "team__site", "extra", "team"]
    assert tap.rows("team__site, extra, team") == [('{"zip": "1"}', '{"a": 1}', None), (None, None, "none")]


def test_flattening_never_empties_an_objects_column_unnoticed(tap):
    sent = NESTED, record(1, team={"site": {"zip": "1"}})
    tap.load(*sent)
    with pytest.raises(StepError, match="has no column for its keys"):
        tap.load(*sent, reading={"flatten": True})


def test_a_schema_that_refers_to_itself_is_opened_to_the_limit(tap):
    endless = schema(FIELDS | {"up": holding(id=TEXT, up={"$ref": "#/properties/up"})})
    tap.load(endless, record(1), reading={"flatten": True})
    assert list_columns(tap)[-1] == "__".join(["up"] * 11)


def test_an_array_is_a_child_table_that_follows_its_parents(tap):
    listed = schema(FIELDS | {"tags": {"type": "array", "items": holding(name=TEXT)}})
    options = {"to": {"key": "id"}, "children": [{"array": "tags", "table": "tags"}]}
    a, b = {"name": "a"}, {"name": "b"}

    tap.load(listed, record(1, tags=[a, b]), record(2, tags=[a]), state(1), **options)
    tap.load(listed, record(1, tags=[b]), state(2), **options)

    assert tap.target.rows("SELECT _parent_id, name FROM tags ORDER BY 1") == [(1, "b"), (2, "a")]
