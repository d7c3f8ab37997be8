"""Helpers for Arrow string arrays."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import SPARSE

NO_TEXT = pa.scalar(None, pa.string())


def matches(values: pa.StringArray, pattern: str) -> pa.BooleanArray:
    """Return which values match the whole pattern. A null stays null."""
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def keep(values: pa.StringArray, mask: pa.BooleanArray) -> pa.StringArray:
    """Replace values with null wherever the mask is not true."""
    return values if mask.true_count == len(mask) else pc.if_else(mask, values, NO_TEXT)


def keep_matching(values: pa.StringArray, pattern: str) -> pa.StringArray:
    return keep(values, matches(values, pattern))


def join(*parts: pa.StringArray | str) -> pa.StringArray:
    return pc.binary_join_element_wise(*parts, "")


def patch(
    values: pa.StringArray, mask: pa.BooleanArray, change: Callable[[pa.StringArray], pa.StringArray]
) -> pa.StringArray:
    """Change only the values under the mask, so that the others cost nothing."""
    if not mask.true_count:
        return values
    if mask.true_count == len(mask):
        return change(values)
    mask = mask.fill_null(False)
    return splice(values, mask, change(values.filter(mask)))


def splice(values: pa.StringArray, mask: pa.BooleanArray, new: pa.StringArray) -> pa.StringArray:
    """Put the new values, in order, where the mask is true. The mask must have no nulls."""
    if not 0 < len(new) * SPARSE <= len(values):
        return pc.replace_with_mask(values, mask, new)
    pieces, start = [], 0
    for index, place in enumerate(positions(mask)):
        pieces += [values.slice(start, place - start), new.slice(index, 1)]
        start = place + 1
    return pa.concat_arrays([*pieces, values.slice(start)])


def map_distinct(values: pa.StringArray, change: Callable[[str], str | None]) -> pa.StringArray:
    """Apply a Python function once for each distinct value."""
    encoded = values.dictionary_encode()
    changed = pa.array([change(text) for text in encoded.dictionary.to_pylist()], pa.string())
    return changed.take(encoded.indices)


def read_bytes(values: pa.StringArray) -> memoryview:
    """Return all the values' bytes without copying. One search of them is far faster than one per value."""
    _, offsets, data = values.buffers()
    if not len(values) or data is None:
        return memoryview(b"")
    bounds = memoryview(offsets)[4 * values.offset : 4 * (values.offset + len(values) + 1)].cast("i")
    return memoryview(data).cast("B")[bounds[0] : bounds[-1]]


def positions(mask: pa.BooleanArray) -> list[int]:
    return list(pc.indices_nonzero(mask).to_pylist()) if mask.true_count else []
