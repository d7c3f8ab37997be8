"""A VECTOR travels as a JSON array. It is read as bytes, since the server's own text rounds its floats."""

import math
from collections.abc import Sequence
from struct import pack, unpack

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.sql import nested
from apps.engine.values.rules import Problem
from apps.engine.values.typed import from_arrow, to_arrow

SHAPE = nested.Nested("list", [Column("", Kind.FLOAT, nullable=False, bits=32)])


def is_vector(column: Column) -> bool:
    return column.native_type.startswith("vector")


def to_json(values: Sequence[bytes | None]) -> pa.StringArray:
    floats = [None if value is None else unpack(f"<{len(value) // 4}f", value) for value in values]
    return nested.to_json(pa.array(floats, pa.list_(pa.float32())), SHAPE, lambda items, _: from_arrow(items))


def render_literals(values: pa.StringArray) -> pa.StringArray:
    literals = [
        None if floats is None else f"x'{pack(f'<{len(floats)}f', *floats).hex()}'"
        for floats in nested.from_json(values, SHAPE, to_arrow).to_pylist()
    ]
    return pa.array(literals, pa.string())


def find_misfits(values: pa.StringArray, size: int) -> dict[int, Problem]:
    problems = nested.find_misfits(values, SHAPE, lambda texts, column: {})
    valid = pc.if_else(pa.array([row in problems for row in range(len(values))], pa.bool_()), None, values)
    misfit = Problem("invalid_vector", f"The column holds from 1 to {size} finite numbers.")
    for row, floats in enumerate(nested.from_json(valid, SHAPE, to_arrow).to_pylist()):
        if valid[row].is_valid and not (floats and len(floats) <= size and all(map(math.isfinite, floats))):
            problems[row] = misfit
    return problems
