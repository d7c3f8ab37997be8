"""Arrow's lists, maps and structs."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc


def is_list(type: pa.DataType) -> bool:
    return bool(pa.types.is_nested(type) and hasattr(type, "value_type"))


def _as_plain_list(values: pa.Array) -> pa.Array:
    if not pa.types.is_map(values.type):
        return values
    entries = pa.field("entries", pa.struct([values.type.key_field, values.type.item_field]), nullable=False)
    return values.cast(pa.list_(entries))


def list_children(values: pa.Array) -> list[pa.Array]:
    """Return a struct's fields, or all list or map elements as one array. Other types have no children."""
    if isinstance(values, pa.ExtensionArray):
        return list_children(values.storage)
    if pa.types.is_struct(values.type):
        return list(values.flatten())
    values = _as_plain_list(values)
    return [values.flatten()] if is_list(values.type) else []


def map_leaves(change: Callable[..., pa.Array], *arrays: pa.Array) -> pa.Array:
    """Return the first array with new leaves. `change` gets the matching leaf arrays of all the arrays."""
    values = arrays[0]
    old = list_children(values)
    if not old:
        return change(*arrays)
    others = (list_children(other) for other in arrays[1:])
    new = [map_leaves(change, *children) for children in zip(old, *others, strict=True)]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return values
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    nulls = values.is_null()
    if pa.types.is_struct(values.type):
        return pa.StructArray.from_arrays(new, [field.name for field in values.type], mask=nulls)
    lengths = pc.list_value_length(_as_plain_list(values)).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    if pa.types.is_map(values.type):
        return pa.MapArray.from_arrays(offsets, *new[0].flatten(), mask=nulls)
    return pa.ListArray.from_arrays(offsets, new[0], mask=nulls)


def pad_fraction(times: pa.StringArray) -> pa.StringArray:
    """Pad fractions of a second to six or nine digits, as they are written inside JSON."""
    padded = pc.replace_substring_regex(times, r"(\.\d+)", r"\100000000")
    return pc.replace_substring_regex(padded, r"(\.\d{6})000\d*|(\.\d{9})\d*", r"\1\2")
