import json
import random

import pytest

from apps.core.errors import Invalid
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.files import FileOptions
from apps.engine.definition.placeholders import dump, fill, fill_spec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.errors import StepError
from tests.support.cast import apply
from tests.support.running import run_now

TABLE = {"connection": "a", "table": "t"}
MERGE = {"connection": "b", "table": "t", "mode": "merge", "key": "id"}
LOOP = """
    name: loop
    steps:
      - id: load
        for_each: {as: t, items: [{name: one, key: id}, {name: two, key: [item, id]}]}
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: "{{ t.name }}", mode: merge, key: "{{ t.key }}"}
"""


def write_specs(names):
    """Yield steps that have `names` in each option that takes a list."""
    deletions = {"table": "gone", "column": "at", "key": names}
    incremental = {"column": "at", "deletions": deletions}
    yield (
        CopySpec,
        {"from": TABLE, "to": MERGE | {"key": names}, "columns": names, "incremental": incremental},
    )
    options = dict.fromkeys(("column_names", "null_values", "flatten"), names) | {"http": {"key": names}}
    children = [{"array": "lines", "table": "lines", "columns": names}]
    source = {"connection": "a", "path": "p", **options}
    yield CopySpec, {"from": source, "to": MERGE, "exclude": names, "children": children}
    source = {"connection": "a", "stream": "s", "fields": names, "parent_streams": names}
    yield CopySpec, {"from": source, "to": MERGE}
    sides = {"from": {"connection": "a", "tables": names, "except": names}, "to": {"connection": "b"}}
    yield ReplicateSpec, sides | {"changes": "cursor", "cursor": names, "tables": {"t": {"key": names}}}
    yield SqlSpec, {"connection": "a", "run": "SELECT 1", "writes": names}
    yield DbtSpec, {"project": "p", "select": names, "exclude": names, "writes": names}


@pytest.mark.parametrize("seed", range(3))
def test_a_list_that_is_filled_in_equals_one_that_is_written(seed):
    names = random.Random(seed).sample(["a", "b", "Ü", "c_1", "d"], seed + 1)
    for written, value, meant in (
        ("{{ x }}", names, names),
        ("{{ x }}", json.dumps(names), names),
        (["first", "{{ x }}", "{{ none }}", "p_{{ y }}"], names, ["first", *names, "p_7"]),
    ):
        for (model, given), (_, expected) in zip(write_specs(written), write_specs(meant), strict=True):
            filled = fill_spec(model.model_validate(given), {"x": value, "y": 7, "none": []})
            assert dump(filled) == dump(model.model_validate(expected))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([["a"]], "holds a list"),
        ({"a": 1}, "is a row"),
        ([None], "holds null"),
        ("{email,phone}", "to_json"),  # a PostgreSQL array
        ("['email']", "no JSON array"),
        ("[email]", "no JSON array"),
        (["a"] * 10_001, "over 10,000"),
    ],
)
def test_what_is_no_list_of_names_is_refused(value, cause):
    with pytest.raises(StepError, match=cause):
        fill_spec(SqlSpec(connection="a", run="SELECT 1", writes="{{ x }}"), {"x": value})


@pytest.mark.parametrize(("text", "meant"), [('[-9.90, "NA"]', ("-9.90", "NA")), ("[null]", ("[null]",))])
def test_the_texts_for_null_may_be_numbers_or_have_brackets(text, meant):
    assert fill_spec(FileOptions(null_values="{{ x }}"), {"x": text}).null_values == meant


def test_text_in_a_request_body_stays_text():
    assert fill({"json": ["{{ x }}", "{{ y }}"]}, {"x": '["a"]', "y": "{b}"}) == {"json": ['["a"]', "{b}"]}


def test_each_table_of_a_loop_gets_its_own_key(transactional_db, acme, shop, warehouse):
    assert run_now(apply(acme, LOOP)).status == "success"

    keys = "SELECT name FROM pragma_table_info('{}') WHERE pk ORDER BY pk"
    assert [warehouse.query(keys.format(name)) for name in ("one", "two")] == [
        [("id",)],
        [("item",), ("id",)],
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [("{{ t.key }}", "`table` cannot"), ("a{{ t.key }}", "part of a")]
)
def test_a_list_where_none_can_go_is_refused_on_saving(acme, shop, warehouse, text, cause):
    with pytest.raises(Invalid, match=f"`t.key` is a list, which.*{cause}"):
        apply(acme, LOOP.replace("{{ t.name }}", text))
