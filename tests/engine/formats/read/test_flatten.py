import json
from decimal import Decimal

import pytest

from apps.engine.errors import StepError

ORDER = {"id": 1, "customer": {"name": "Ada", "address": {"city": "Bath"}}, "tags": ["a"]}


@pytest.fixture
def load(steps, sqlite):
    def run(*records, name="in.jsonl", **reading):
        (steps.inbox / name).write_text("\n".join(map(json.dumps, records)))
        steps.copy("inbox", sqlite, **{"path": name, "flatten": True, **reading})
        with sqlite.connect() as connection:
            found = connection.execute("SELECT * FROM t ORDER BY id")
            return [dict(zip((one[0] for one in found.description), row, strict=True)) for row in found]

    return run


@pytest.mark.parametrize(
    ("flatten", "expected"),
    [
        (False, {"customer": json.dumps(ORDER["customer"])}),
        (True, {"customer__name": "Ada", "customer__address__city": "Bath"}),
        ("Customer", {"customer__name": "Ada", "customer__address": '{"city": "Bath"}'}),
        (["customer.address"], {"customer__name": "Ada", "customer__address__city": "Bath"}),
    ],
)
def test_the_chosen_objects_become_columns(load, flatten, expected):
    assert load(ORDER, flatten=flatten) == [{"id": 1, **expected, "tags": '["a"]'}]


def test_a_document_is_flattened_too(load):
    assert load({"data": [ORDER]}, name="in.json")[0]["customer__address__city"] == "Bath"


def test_nested_numbers_keep_every_digit(steps, postgres):
    text = '{"a": {"big": 123456789012345678901234567890, "price": 0.10000000000000000001, "zip": "007"}}'
    (steps.inbox / "in.jsonl").write_text(text)
    steps.copy("inbox", postgres, path="in.jsonl", flatten=True)
    assert postgres.rows("SELECT a__big, a__price, a__zip FROM t") == [
        (123456789012345678901234567890, Decimal("0.10000000000000000001"), "007")
    ]


def test_a_null_or_empty_object_makes_no_column_but_a_plain_value_does(load):
    rows = load({"id": 1, "a": {"x": 1}, "b": {"x": 2}}, {"id": 2, "a": None, "b": "b2"}, {"id": 3, "a": {}})
    assert rows == [
        {"id": 1, "a__x": 1, "b__x": 2, "b": None},
        {"id": 2, "a__x": None, "b__x": None, "b": "b2"},
        {"id": 3, "a__x": None, "b__x": None, "b": None},
    ]


def test_a_later_load_whose_objects_are_all_null_clears_their_columns(load, steps):
    load(ORDER, mode="merge", key=["id"])
    [row] = load(ORDER | {"customer": None}, mode="merge", key=["id"])
    assert row == {"id": 1, "customer__name": None, "customer__address__city": None, "tags": '["a"]'}
    assert not steps.job.monitor.warnings
    with pytest.raises(StepError, match="Earlier runs loaded tags"):
        load({"id": 1, "customer": None}, mode="merge", key=["id"])


def test_an_object_that_was_loaded_whole_is_not_emptied_for_columns_that_the_table_lacks(load):
    load(ORDER, flatten=False, mode="merge", key=["id"])
    with pytest.raises(StepError, match="no column for its keys"):
        load(ORDER, mode="merge", key=["id"])


def test_a_name_that_the_target_would_shorten_is_refused(steps, postgres):
    (steps.inbox / "in.jsonl").write_text(json.dumps({"a" * 40: {"b" * 40: 1}}))
    with pytest.raises(StepError, match="longer than"):
        steps.copy("inbox", postgres, path="in.jsonl", flatten=True)


@pytest.mark.parametrize("name", ["customer", "customer.address", "customer__address"])
def test_excluding_an_object_leaves_out_all_its_columns(load, name):
    [row] = load(ORDER, options={"exclude": [name]})
    assert list(row) == ["id", *["customer__name"] * (name != "customer"), "tags"]


def test_objects_past_the_tenth_level_stay_json(load):
    deep = 1
    for _ in range(12):
        deep = {"a": deep}
    assert load({"id": 1, **deep}) == [{"id": 1, "__".join("a" * 11): '{"a": 1}'}]


@pytest.mark.parametrize(
    ("records", "reading", "message"),
    [
        ([{"a__b": 1}, {"a": {"b": 2}}], {}, "both `a__b` and `a.b`"),
        ([{"by_day": {f"d{n}": 1}} for n in range(2001)], {}, "Under `flatten`, list only"),
        ([ORDER], {"format": "csv"}, "only to JSON"),
    ],
)
def test_what_cannot_be_flattened_is_explained(load, records, reading, message):
    with pytest.raises(StepError, match=message):
        load(*records, **reading)


@pytest.mark.parametrize("masked", ["customer", "customer.address"])
def test_a_mask_on_an_object_covers_its_columns(load, masked):
    expanded_later = {"id": 2, "customer": {"address": "a1"}}
    [row, _] = load(ORDER, expanded_later, options={"mask": {masked: "null"}})
    assert row["customer__address__city"] is None
    assert row["customer__name"] == (None if masked == "customer" else "Ada")
