"""Makes Arrow's lists, maps and structs from JSON."""

import json
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Any

import pyarrow as pa

from apps.engine.files.records import Members, dump
from apps.engine.values.nested import is_list
from apps.engine.values.rules import Problem

# An array, or else what is wrong with some of its values, by their places.
Made = tuple[pa.Array, dict[int, Problem]]
MakeLeaves = Callable[[pa.StringArray, pa.Field], Made]

WRONG_SHAPE = Problem("invalid_json", "The value does not have the shape of the file's nested column.")
_decode = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=Members).decode
_UNREADABLE = object()


def make_nested(texts: pa.StringArray, field: pa.Field, make_leaves: MakeLeaves) -> Made:
    return _make([_parse(text) for text in texts.to_pylist()], field, make_leaves)


def _parse(text: str | None) -> Any:
    try:
        return None if text is None else _decode(text)
    except (ValueError, RecursionError):
        return _UNREADABLE


def _make(items: Sequence[Any], field: pa.Field, make_leaves: MakeLeaves) -> Made:
    if problems := {at: WRONG_SHAPE for at, item in enumerate(items) if not _has_shape(item, field)}:
        return None, problems
    if pa.types.is_struct(field.type):
        return _make_structs(items, field, make_leaves)
    if pa.types.is_map(field.type) or is_list(field.type):
        return _make_lists(items, field, make_leaves)
    is_json = field.type == pa.json_()
    texts = [item if item is None or (type(item) is str and not is_json) else dump(item) for item in items]
    return make_leaves(pa.array(texts, pa.string()), field)


def _has_shape(item: Any, field: pa.Field) -> bool:
    if item is None:
        return bool(field.nullable)
    if pa.types.is_struct(field.type):
        keys = [key for key, _ in item] if type(item) is Members else None
        return keys is not None and len(set(keys) & {child.name for child in field.type}) == len(keys)
    if pa.types.is_map(field.type):
        return isinstance(item, list) and all(type(pair) in (list, tuple) and len(pair) == 2 for pair in item)
    if is_list(field.type):
        return type(item) is list and len(item) == getattr(field.type, "list_size", len(item))
    return bool(field.type == pa.json_() or not isinstance(item, list))


def _make_structs(items: Sequence[Any], field: pa.Field, make_leaves: MakeLeaves) -> Made:
    rows = [at for at, item in enumerate(items) if item is not None]
    records = [dict(items[at]) for at in rows]
    made = [_make([record.get(child.name) for record in records], child, make_leaves) for child in field.type]
    if problems := {rows[at]: problem for _, found in made for at, problem in found.items()}:
        return None, problems
    structs = pa.StructArray.from_arrays([array for array, _ in made], fields=list(field.type))
    places = dict(zip(rows, range(len(rows)), strict=True))
    return structs.take(pa.array(map(places.get, range(len(items))), pa.int64())), {}


def _make_lists(items: Sequence[Any], field: pa.Field, make_leaves: MakeLeaves) -> Made:
    elements = [element for item in items for element in item or ()]
    is_map = pa.types.is_map(field.type)
    if is_map:
        sides = enumerate((field.type.key_field, field.type.item_field))
        made = [_make([pair[side] for pair in elements], child, make_leaves) for side, child in sides]
    else:
        made = [_make(elements, field.type.value_field, make_leaves)]
    if any(found for _, found in made):
        rows = [at for at, item in enumerate(items) for _ in item or ()]
        return None, {rows[at]: problem for _, found in made for at, problem in found.items()}
    offsets = pa.array(accumulate((len(item or ()) for item in items), initial=0), pa.int32())
    nulls = pa.array([item is None for item in items], pa.bool_())
    lists = pa.MapArray if is_map else pa.ListArray
    return lists.from_arrays(offsets, *(array for array, _ in made), mask=nulls).cast(field.type), {}
