"""Builds the lists, maps and structs of a Parquet column from JSON."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.sql.nested import Nested, find_misfits, from_json
from apps.engine.values.nested import is_list
from apps.engine.values.rules import Problem
from apps.engine.values.typed import column_for

# An array, or else the problems of its values by row index.
Converted = tuple[pa.Array, dict[int, Problem]]


def make_nested(
    texts: pa.StringArray,
    field: pa.Field,
    make_leaves: Callable[[pa.StringArray, Column, pa.Field], Converted],
) -> Converted:
    leaves: dict[str, pa.Field] = {}

    def describe(part: pa.Field) -> Nested | Column:
        held, nullable = part.type, part.nullable
        if pa.types.is_struct(held):
            return Nested("struct", list(map(describe, held)), [one.name for one in held], nullable=nullable)
        if pa.types.is_map(held):
            return Nested("map", [describe(held.key_field), describe(held.item_field)], nullable=nullable)
        if is_list(held):
            size = getattr(held, "list_size", None)
            return Nested("list", [describe(held.value_field)], size=size, nullable=nullable)
        leaves[name := str(len(leaves))] = part
        return replace(column_for(part), name=name)

    def make(values: pa.StringArray, column: Column) -> Converted:
        # Under a NULL struct, even a required field has no value.
        return make_leaves(values, column, leaves[column.name].with_nullable(True))

    shape = describe(field)
    assert isinstance(shape, Nested)
    if problems := find_misfits(texts, shape, lambda values, column: make(values, column)[1]):
        return None, problems
    built = from_json(texts, shape, lambda values, column: make(values, column)[0])
    try:
        return built.cast(field.type), {}
    except pa.ArrowInvalid:
        # Only this slower way fills in the required fields of a NULL struct.
        return pa.array(built.to_pylist(), field.type), {}
