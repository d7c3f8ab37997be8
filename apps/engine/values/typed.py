"""Converts between canonical text and typed values. The text must already have been cast to the column."""

import json
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import join, map_distinct, patch
from apps.engine.values.nested import is_list, map_leaves, pad_fraction
from apps.engine.values.numbers import format_floats
from apps.engine.values.times import format_times

UNIT_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
MAX_ARROW_PRECISION = 76


def arrow_type(column: Column) -> pa.DataType:
    """Return the Arrow type that holds a column exactly, which is string if no other type does."""
    unit = "ns" if (column.scale or 0) > 6 else "us"
    match column.kind:
        case Kind.INTEGER:
            return {8: pa.int8(), 16: pa.int16(), 32: pa.int32()}.get(column.bits, pa.int64())
        case Kind.FLOAT:
            return pa.float32() if column.bits == 32 else pa.float64()
        case Kind.DECIMAL if column.precision and column.precision <= MAX_ARROW_PRECISION:
            decimal = pa.decimal128 if column.precision <= 38 else pa.decimal256
            return decimal(column.precision, column.scale or 0)
        case Kind.BOOLEAN:
            return pa.bool_()
        case Kind.DATE:
            return pa.date32()
        case Kind.TIME:
            return pa.time64(unit)
        case Kind.TIMESTAMP:
            return pa.timestamp(unit)
        case Kind.TIMESTAMPTZ:
            return pa.timestamp(unit, "UTC")
        case Kind.BINARY:
            return pa.binary()
        case _:
            return pa.string()


def to_arrow(values: pa.StringArray, column: Column) -> pa.Array:
    """Convert text to a typed array. Raises ArrowInvalid, and never rounds, if a value does not fit."""
    wanted = arrow_type(column)
    match column.kind:
        case Kind.BOOLEAN:
            return pc.equal(values, "t")
        case Kind.BINARY:
            return pa.array(to_python(values, column), wanted)
        case Kind.TIME:
            return join("1970-01-01 ", values).cast(pa.timestamp(wanted.unit)).cast(wanted)
        case _:
            return values.cast(wanted)


def to_python(values: pa.StringArray, column: Column) -> list[Any]:
    """Return values for a driver to bind: int, float, bool or bytes, and canonical text for other kinds."""
    match column.kind:
        case Kind.BINARY:
            return [None if text is None else bytes.fromhex(text[2:]) for text in values.to_pylist()]
        case Kind.FLOAT:
            # Through 32 bits, 0.1 would become 0.10000000149011612.
            values = values.cast(pa.float64())
        case Kind.INTEGER | Kind.BOOLEAN:
            values = to_arrow(values, column)
    listed: list[Any] = values.to_pylist()
    return listed


def _is_opaque(type: pa.DataType) -> bool:
    """Whether this is an extension type that is treated like its storage type."""
    return isinstance(type, pa.BaseExtensionType) and type not in (pa.uuid(), pa.json_())


def column_for(field: pa.Field) -> Column:
    """Return the column that describes what `from_arrow` returns for this field."""
    held = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if _is_opaque(held):
        return column_for(field.with_type(held.storage_type))
    details: dict[str, Any] = {}
    if held == pa.uint64():
        kind, details = Kind.DECIMAL, {"precision": 20, "scale": 0}
    elif pa.types.is_integer(held):
        kind, details = Kind.INTEGER, {"bits": held.bit_width * (1 + pa.types.is_unsigned_integer(held))}
    elif pa.types.is_floating(held):
        kind, details = Kind.FLOAT, {"bits": max(held.bit_width, 32)}
    elif pa.types.is_decimal(held):
        kind, details = Kind.DECIMAL, {"precision": held.precision, "scale": held.scale}
    elif pa.types.is_timestamp(held):
        kind, details = Kind.TIMESTAMPTZ if held.tz else Kind.TIMESTAMP, {"scale": UNIT_DIGITS[held.unit]}
    elif pa.types.is_time(held):
        kind, details = Kind.TIME, {"scale": UNIT_DIGITS[held.unit]}
    elif pa.types.is_date(held):
        kind = Kind.DATE
    elif pa.types.is_boolean(held):
        kind = Kind.BOOLEAN
    elif held == pa.uuid():
        kind = Kind.UUID
    elif held in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(held):
        kind = Kind.BINARY
    elif is_list(held):
        kind, details = Kind.JSON, {"element": column_for(pa.field("", held.value_type))}
    elif pa.types.is_nested(held) or held == pa.json_():
        kind = Kind.JSON
    else:
        kind = Kind.TEXT
    return Column(field.name, kind, nullable=field.nullable, **details)


def from_arrow(array: pa.Array) -> pa.StringArray:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _is_opaque(array.type):
        return from_arrow(array.storage)
    match column_for(pa.field("", array.type)).kind:
        case Kind.BOOLEAN:
            return pc.if_else(array, "t", "f")
        case Kind.FLOAT:
            return format_floats(array.cast(pa.float32()) if array.type == pa.float16() else array)
        case Kind.DECIMAL:
            texts = array.cast(pa.string())
            return patch(texts, pc.match_substring(texts, "E"), _expand_exponents)
        case Kind.TIME | Kind.TIMESTAMP:
            return format_times(array)
        case Kind.TIMESTAMPTZ:
            return join(format_times(array), "+00")
        case Kind.BINARY | Kind.UUID:
            return pa.array(
                [None if item is None else _format(item) for item in array.to_pylist()], pa.string()
            )
        case Kind.JSON if pa.types.is_nested(array.type):
            items = map_leaves(_prepare_leaves, array).to_pylist()
            return pa.array([None if item is None else _dump(item) for item in items], pa.string())
        case _ if pa.types.is_duration(array.type):
            return join(array.cast(pa.string()), f" {array.type.unit}")
        case _:
            return array.cast(pa.string())


def _prepare_leaves(values: pa.Array) -> pa.Array:
    """Format the values that Python's own types would truncate, widen or refuse."""
    if values.type == pa.float32():
        return values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_timestamp(values.type) and values.type.tz:
        return join(pad_fraction(format_times(values)), "+00:00")
    if pa.types.is_timestamp(values.type) or pa.types.is_time(values.type):
        return pad_fraction(format_times(values))
    if pa.types.is_date(values.type) or values.type == pa.duration("ns"):
        return from_arrow(values)
    return values


def _expand_exponents(exponents: pa.StringArray) -> pa.StringArray:
    return map_distinct(exponents, lambda text: format(Decimal(text), "f"))


def _format(item: object) -> str:
    return "\\x" + item.hex() if isinstance(item, bytes) else str(item)


def _dump(item: object) -> str:
    """Return JSON with exact decimals, which the standard library's encoder cannot write."""
    if isinstance(item, dict):
        return "{" + ", ".join(f"{_dump(key)}: {_dump(value)}" for key, value in item.items()) + "}"
    if isinstance(item, list | tuple):
        return "[" + ", ".join(map(_dump, item)) + "]"
    if isinstance(item, Decimal):
        return format(item, "f")
    if isinstance(item, float) and not Decimal(item).is_finite():
        return f'"{Decimal(item)}"'
    return json.dumps(item, ensure_ascii=False, default=_format)
