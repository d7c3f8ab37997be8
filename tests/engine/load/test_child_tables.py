import json
import random
from decimal import Decimal

import pytest
from pydantic import ValidationError

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import Reload, UndoRetention
from apps.engine.steps import copy, undo

ITEMS = {"array": "items", "table": "items"}
TAXES = {"array": "items.*.taxes", "table": "taxes"}
BY_TIME = {"incremental": {"column": "at"}}


def make_spec(target="lite", children=(ITEMS,), to=(), reading=(), **options):
    return CopySpec.model_validate(
        {
            "from": {"connection": "inbox", "path": "in.jsonl", **dict(reading)},
            "to": {"connection": target, "table": "orders", "mode": "merge", "key": ["id"], **dict(to)},
            "children": children,
            **options,
        }
    )


def order(number, *skus, **more):
    return {"id": number, "items": [{"sku": sku} for sku in skus], **more}


def list_items(store):
    return [*map(tuple, store.rows("SELECT _parent_id, _position, sku FROM items ORDER BY 1, 2"))]


@pytest.fixture
def load(steps):
    def run(store, *records, job=(), **options):
        lines = (one if isinstance(one, str) else json.dumps(one) for one in records)
        (steps.inbox / "in.jsonl").write_text("\n".join(lines))
        # As it reaches an agent.
        spec = CopySpec.model_validate_json(make_spec(store.name, **options).model_dump_json())
        steps.do(copy, spec, **dict(job))
        counts = steps.job.monitor.counts
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        return counts

    return run


@pytest.fixture(params=["sqlite", "postgres", "maria", "duck"])
def warehouse(request):
    return request.getfixturevalue(request.param)


def test_children_follow_their_parents_in_every_mode(load, warehouse):
    counts = load(warehouse, order("a", "x", "y"), order("b", "z"), order("c", "w"), order("d", "v"))
    assert counts.inserted == 9
    assert len(warehouse.rows("SELECT * FROM orders")[0]) == 1

    counts = load(warehouse, order("a", "y"), order("b"), {"id": "d"})
    assert list_items(warehouse) == [("a", 1, "y"), ("c", 1, "w")]
    assert (counts.inserted, counts.deleted) == (1, 4)

    load(warehouse, order("a", "y", "u"), order("b"), deletes="remove")
    assert list_items(warehouse) == [("a", 1, "y"), ("a", 2, "u")]

    load(warehouse, order("b", "t"), to={"mode": "replace"})
    assert list_items(warehouse) == [("b", 1, "t")]


def test_no_element_is_lost_under_a_nested_key_that_comes_twice(load, sqlite):
    inner = '{"items": [{"sku": "x"}], "items": [{"sku": "y"}]}'
    line = f'{{"id": "a", "cart": {{"open": {inner}, "open": {{"items": [{{"sku": "z"}}]}}}}}}'
    load(sqlite, line, children=[{"array": "cart.open.items", "table": "items"}])
    assert list_items(sqlite) == [("a", 1, "x"), ("a", 2, "y"), ("a", 3, "z")]


def test_a_load_is_a_repeat_only_if_the_children_are_the_same(load, steps, sqlite):
    seen = []
    for sku in "xxy":
        load(sqlite, order(1, sku), to={"mode": "replace"})
        seen.append(steps.result.is_repeat)
    assert seen == [False, True, False]
    assert steps.result.outputs["children"]["items"]["deleted"] == 1


def test_arrays_in_arrays_and_of_plain_values(load, postgres):
    children = [ITEMS, TAXES, {"array": "grid.*", "table": "grid"}, {"array": "ship.tags", "table": "tags"}]
    record = """{"id": 123456789012345678901234567890, "grid": [[1, null], [], [3]],
        "ship": {"by": "sea", "tags": ["007", "b"]},
        "items": [{"size": {"cm": 2}, "_position": 9}, {"taxes": [{"rate": 0.10000000000000000001}]}]}"""
    load(postgres, record.replace("\n", ""), children=children, reading={"flatten": True})
    big = 123456789012345678901234567890
    assert postgres.rows("SELECT * FROM orders") == [(big, [[1, None], [], [3]], "sea")]
    assert postgres.rows("SELECT * FROM items ORDER BY 2") == [(big, 1, 2, 9), (big, 2, None, None)]
    assert postgres.rows("SELECT * FROM taxes") == [(big, 2, 1, Decimal("0.10000000000000000001"))]
    cells = postgres.rows("SELECT _position, _position_2, value FROM grid ORDER BY 1, 2")
    assert cells == [(1, 1, 1), (1, 2, None), (3, 1, 3)]
    assert postgres.rows("SELECT value FROM tags ORDER BY _position") == [("007",), ("b",)]


@pytest.mark.parametrize("flatten", [False, True])
def test_one_element_without_its_array_is_a_row(load, sqlite, flatten):
    values = [{"sku": "x"}, None, {}, "", False, []]
    load(sqlite, *({"id": n, "items": one} for n, one in enumerate(values)), reading={"flatten": flatten})
    assert list_items(sqlite) == [(0, 1, "x")]
    assert sqlite.rows("SELECT * FROM orders") == [(n,) for n in range(6)]


def test_only_the_version_that_the_table_keeps_has_its_children_loaded(load, sqlite):
    load(sqlite, order(1, "new", at=20), order(1, "old", "older", at=10), **BY_TIME)
    load(sqlite, order(1, "late", at=15), order(2, "x", at=21), **BY_TIME)
    assert list_items(sqlite) == [(1, 1, "new"), (2, 1, "x")]


def test_a_rejected_or_filtered_parent_changes_no_child(load, steps, postgres):
    postgres.run("CREATE TABLE orders (id int PRIMARY KEY, n int CHECK (n < 9))")
    load(postgres, order(1, "a", n=1), order(2, "b", n=1))
    records = order(1, n="?"), order(2, n=9), order(3, "c", n=9), order(4, "d", n=1), order(5, "e", n=1)
    counts = load(postgres, *records, max_error_percent=100, where="id <> 4")
    assert list_items(postgres) == [(1, 1, "a"), (2, 1, "b"), (5, 1, "e")]
    assert counts.failed == 3

    postgres.run("ALTER TABLE orders DROP CONSTRAINT orders_n_check")
    reload = Reload(steps.job.claim, steps.rejects.copy)
    load(postgres, job={"reload": reload})
    assert list_items(postgres) == [(1, 1, "a"), (3, 1, "c"), (5, 1, "e")]


def test_a_bad_child_fails_everything_or_is_rejected_and_can_be_loaded_again(load, steps, sqlite):
    sqlite.run("CREATE TABLE items (_parent_id int, _position int, sku text UNIQUE CHECK (sku <> 'bad'))")
    load(sqlite, order(1, "a", "b", n=1))
    records = order(2, n=1), order(1, "b", "bad", "a", n=2)
    with pytest.raises(StepError, match=r"^items: 1 of 3 rows was rejected.* in\.jsonl, line 2"):
        load(sqlite, *records)
    assert (sqlite.rows("SELECT * FROM orders"), steps.job.monitor.counts.loaded) == ([(1, 1)], 0)

    load(sqlite, *records, max_error_percent=50)
    assert list_items(sqlite) == [(1, 1, "b"), (1, 3, "a")]
    [reject] = steps.rejects
    assert (reject.column.partition(".")[0], reject.row["id"]) == ("items", "1")
    assert steps.job.monitor.warnings[0].startswith("items: 1 of 3")

    sqlite.run("DROP TABLE items; CREATE TABLE items AS SELECT 9 _parent_id, 1 _position, 'z' sku")
    load(sqlite, job={"reload": Reload(steps.job.claim, steps.rejects.copy)})
    assert list_items(sqlite) == [(1, 1, "b"), (1, 2, "bad"), (1, 3, "a"), (9, 1, "z")]


def test_masks_reach_the_key_and_keep_values_out_of_rejected_rows(load, steps, sqlite):
    child = ITEMS | {"mask": {"sku": "hash"}, "cast": {"n": "integer"}, "rename": {"_parent_id": "order_id"}}
    record = {"id": "secret", "items": [{"sku": "secret", "n": 1}, {"sku": "secret", "n": "?"}]}
    load(sqlite, record, children=[child], mask={"id": "hash"}, max_error_percent=50, job={"mask_key": b"k"})
    rows = sqlite.rows("SELECT * FROM items JOIN orders ON id = order_id")
    assert (len(rows), len(steps.rejects)) == (1, 1)
    assert "secret" not in repr([rows, steps.rejects])


def test_a_scope_confines_the_children(load, sqlite):
    for shop, records in (("n", [order(1, "a"), order(2, "b")]), ("s", [order(1, "c")]), ("n", [order(2)])):
        load(sqlite, *records, to={"scope": {"shop": shop}}, deletes="remove")
    assert sqlite.rows("SELECT shop, _parent_id, sku FROM items") == [("s", 1, "c")]


@pytest.mark.parametrize("system", ["sqlite", "postgres"])
def test_a_test_run_and_an_undo_cover_the_children(request, load, steps, system):
    store = request.getfixturevalue(system)
    store.run(
        "CREATE TABLE orders (id int PRIMARY KEY);"
        "CREATE TABLE items (_parent_id int REFERENCES orders, _position int, sku text)"
    )
    keeping = {"keeping": UndoRetention("acme/", 5)}
    load(store, order(1, "a", "b"), job=keeping | {"run_id": 1})
    changed = order(1, "b"), order(2, "c")
    assert load(store, *changed, job={"is_test_run": True}).inserted == 3
    assert list_items(store) == [(1, 1, "a"), (1, 2, "b")]
    load(store, *changed, job=keeping | {"run_id": 2})
    steps.do(undo, UndoSpec(connection=store.name, prefix="acme/", run=2))
    assert (list_items(store), store.rows("SELECT * FROM orders")) == ([(1, 1, "a"), (1, 2, "b")], [(1,)])


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("ON DELETE CASCADE", {"deletes": "remove"}),
        ("DEFERRABLE INITIALLY DEFERRED", {"deletes": "remove"}),
        ("DEFERRABLE INITIALLY DEFERRED", {"to": {"mode": "replace"}}),
    ],
)
def test_parents_can_go_under_a_foreign_key(load, postgres, rule, options):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY);"
        f"CREATE TABLE items (_parent_id int REFERENCES orders {rule}, _position int, sku text)"
    )
    load(postgres, order(1, "a"), order(2, "b"))
    load(postgres, order(2, "c"), **options)
    assert list_items(postgres) == [(2, 1, "c")]


def test_an_array_that_no_record_has(load, steps, sqlite):
    load(sqlite, order(1, "a"), children=[ITEMS | {"array": "itmes", "table": "typo"}], exclude=["items"])
    assert "Did you mean `items`?" in steps.job.monitor.warnings[0]
    assert not sqlite.has_table("typo")
    load(sqlite, order(1, "a"))
    with pytest.raises(StepError, match="has `items` any more"):
        load(sqlite, {"id": 1})
    load(sqlite, {"id": 1}, children=[ITEMS | {"allow_empty": True}])
    assert list_items(sqlite) == []


def test_a_source_with_no_records_empties_the_children_of_a_replace(load, sqlite):
    options = {"to": {"mode": "replace"}, "allow_empty": True, "reading": {"format": "json"}}
    load(sqlite, [order(1, "a")], **options)
    assert load(sqlite, [], **options).deleted == 2
    assert list_items(sqlite) == []


def test_an_emptied_child_table_stops_an_incremental_load(load, sqlite):
    load(sqlite, order(1, "a", at=1), **BY_TIME)
    sqlite.run("DELETE FROM items")
    with pytest.raises(StepError, match="items: The table is empty"):
        load(sqlite, order(1, "a", at=1), order(2, "b", at=2), **BY_TIME)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": {"mode": "append"}}, "parent's key"),
        ({"to": {"key": []}}, "parent's key"),
        ({"children": [ITEMS, TAXES | {"table": "Items"}]}, "writes Items already"),
        ({"children": [ITEMS | {"array": "items[].taxes"}]}, "Name the array"),
        ({"children": [ITEMS | {"exclude": ["_position"]}]}, "`_position` tells whose"),
        ({"mask": {"items": "hash"}}, "does not reach"),
        ({"mask": {"ship": "hash"}, "children": [ITEMS | {"array": "ship.to"}]}, "`ship` in orders does not"),
        ({"children": [ITEMS | {"mask": {"taxes": "hash"}}, TAXES]}, "`taxes` in items does not reach"),
        ({"children": [TAXES | {"mask": {"rate": "hash"}}]}, "does not reach `items` in orders"),
        ({"children": [ITEMS | {"array": "ship.to", "mask": {"value": "null"}}]}, "reach `ship` in orders"),
    ],
)
def test_definitions_that_could_not_be_right_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        make_spec(**options)


def test_random_merges_leave_the_tables_equal_to_the_newest_good_records(load, sqlite):
    chance, kept, clock = random.Random(19), {}, 0
    options = BY_TIME | {"children": [ITEMS, TAXES], "to": {"new_columns": "add"}, "max_error_percent": 100}

    def make_item():
        item = {"sku": chance.choice("abc"), "box": {"cm": chance.randrange(3)}}
        item["taxes"] = chance.choices(range(9), k=chance.randrange(3))
        return {key: value for key, value in item.items() if chance.random() < 0.7}

    records = [{"id": 0, "at": 0, "n": 0, "items": [{"sku": "a", "box": {"cm": 1}, "taxes": [1]}]}]
    for _ in range(12):
        load(sqlite, *records, reading={"flatten": True}, **options)
        kept |= {one["id"]: one.get("items") or [] for one in records if one["n"] != "bad"}
        items = [(key, at, one) for key in sorted(kept) for at, one in enumerate(kept[key], 1)]
        assert sqlite.rows("SELECT * FROM items ORDER BY 1, 2") == [
            (key, at, one.get("sku"), one.get("box", {}).get("cm")) for key, at, one in items
        ]
        assert sqlite.rows("SELECT * FROM taxes ORDER BY 1, 2, 3") == [
            (key, at, *tax) for key, at, one in items for tax in enumerate(one.get("taxes", ()), 1)
        ]
        records = []
        for _ in range(chance.randrange(1, 5)):
            clock += 1
            arrays = [{}, {"items": None}, *({"items": [make_item() for _ in range(n)]} for n in range(4))]
            record = {"id": chance.randrange(5), "at": clock, "n": chance.choice([1, 2, 3, "bad"])}
            records.append(record | chance.choice(arrays))


def test_a_child_that_is_added_or_comes_back_is_filled_for_earlier_records(load, steps, warehouse):
    old, newer = order(1, "a", at=1), order(2, "b", at=5000)
    options = BY_TIME | {"exclude": ["items"], "to": {"scope": {"shop": "n"}}}
    load(warehouse, old, children=[], **options)
    assert copy.has_work(make_spec(warehouse.name, **options), steps.prepare())
    load(warehouse, old, newer, **options)
    assert (list_items(warehouse), steps.job.monitor.warnings) == ([(1, 1, "a"), (2, 1, "b")], [])
    assert not copy.has_work(make_spec(warehouse.name, **options), steps.prepare())

    changed = order(1, "c", at=9000)
    load(warehouse, changed, newer, children=[], **options)
    load(warehouse, changed, newer, **options)
    assert list_items(warehouse) == [(1, 1, "c"), (2, 1, "b")]


@pytest.mark.parametrize("later", [{"to": {"new_columns": "add"}}, {"children": [ITEMS]}])
def test_a_child_column_is_filled_for_earlier_records(load, steps, sqlite, later):
    sqlite.run("CREATE TABLE items (_parent_id int, _position int, sku text)")
    records = [{"id": n, "at": n * 5000, "items": [{"sku": "a", "size": n}]} for n in (1, 2)]
    load(sqlite, *records, **BY_TIME | {"children": [ITEMS | {"exclude": ["size"]}]})
    if "children" in later:
        sqlite.run("ALTER TABLE items ADD size int")
    assert copy.has_work(make_spec(sqlite.name, **BY_TIME | later), steps.prepare())
    load(sqlite, *records, **BY_TIME | later)
    assert sqlite.rows("SELECT _parent_id, size FROM items ORDER BY 1") == [(1, 1), (2, 2)]
    assert "again" in steps.log
    load(sqlite, *records, order(3, "b", at=15000), **BY_TIME | later)
    assert "again" not in steps.log


def test_filling_takes_only_the_versions_that_the_table_holds(load, steps, sqlite):
    options = BY_TIME | {"exclude": ["items"], "where": "id <> 5"}
    load(sqlite, *(order(n, "a", at=n * 5000) for n in range(1, 6)), children=[], **options)
    sqlite.run("UPDATE orders SET at = 7 WHERE id = 2")
    load(sqlite, *(order(n, "a", at=n * 5000) for n in (1, 2, 5, 6)), **options)
    assert list_items(sqlite) == [(1, 1, "a"), (6, 1, "a")]
    assert "items: It is not filled for 3 row(s) of orders" in steps.job.monitor.warnings[0]


def test_a_child_is_filled_from_files_that_were_loaded_and_its_rejects_keep_their_record(load, steps, sqlite):
    options = {"incremental": {"files": True}, "max_error_percent": 50}
    load(sqlite, order(1, "7", "x"), children=[], **options)
    load(sqlite, order(1, "7", "x"), children=[ITEMS | {"cast": {"sku": "integer"}}], **options)
    assert (list_items(sqlite), [one.row["id"] for one in steps.rejects]) == ([(1, 1, 7)], ["1"])


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("more", "whole"),
    [({"has_more": True}, {"has_more": False}), ({"pageInfo": {"hasNextPage": True}}, {"pageInfo": None})],
)
def test_an_array_that_is_only_its_first_page_fails(load, steps, sqlite, flatten, more, whole):
    child = {"array": "lines.data", "table": "items"}
    records = [{"id": n, "lines": {"data": [{"sku": "a"}], **one}} for n, one in enumerate((whole, more))]
    with pytest.raises(StepError, match=r"items: 1 record\(s\) say that `lines.data` has more.* line 2"):
        load(sqlite, *records, children=[child], reading={"flatten": flatten})
    load(sqlite, *records, children=[child | {"allow_partial": True}], reading={"flatten": flatten})
    assert sqlite.rows("SELECT _parent_id, sku FROM items ORDER BY 1") == [(0, "a"), (1, "a")]


def test_a_new_child_table_that_fails_takes_its_parents_with_it(load, maria):
    # In MySQL, creating a table would commit the transaction.
    load(maria, order(1), children=[], exclude=["items"])
    with pytest.raises(StepError, match=r"^items: 1 of 1"):
        load(maria, order(1), order(2, "x"), children=[ITEMS | {"cast": {"sku": "integer"}}])
    assert [*map(tuple, maria.rows("SELECT id FROM orders"))] == [(1,)]


@pytest.mark.parametrize(
    "options", [{"reading": {"flatten": True}}, {"reading": {"flatten": ["ship"]}}, {"exclude": ["ship"]}]
)
def test_a_masked_array_in_an_object_is_nowhere_in_the_clear(load, sqlite, options):
    child = {"array": "ship.to", "table": "items", "mask": {"value": "hash"}}
    load(sqlite, {"id": 1, "ship": {"to": ["secret"]}}, children=[child], job={"mask_key": b"k"}, **options)
    assert "secret" not in repr(sqlite.rows("SELECT * FROM orders") + sqlite.rows("SELECT * FROM items"))
