"""Helpers for Arrow string arrays."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import SPARSE
from apps.engine.without_pandas import hide_pandas_from_arrow

hide_pandas_from_arrow()

NO_TEXT = pa.scalar(None, pa.string())


def matches(values: pa.StringArray, pattern: str) -> pa.BooleanArray:
    """Return which values match the whole pattern. A null stays null."""
    if values.null_count * 2 > len(values):
        # Arrow would match each null as an empty text.
        found = matches(values.drop_null(), pattern)
        return pc.replace_with_mask(pa.nulls(len(values), pa.bool_()), values.is_valid(), found)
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
    if len(new) == len(values):
        return new
    if not 0 < len(new) * SPARSE <= len(values):
        places = np.arange(len(values))
        places[np.asarray(mask)] = np.arange(len(values), len(values) + len(new))
        return pa.concat_arrays([values, new]).take(places)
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


def find_characters(values: pa.StringArray, characters: str) -> str:
    """Return those of the characters that the values may hold. One that is left out is in none of them."""
    held = bytes(read_bytes(values))
    return "".join(one for one in characters if one.encode()[-1] in held and one.encode() in held)


def _read_offsets(values: pa.StringArray) -> np.ndarray:
    """Return where each value starts in `read_bytes`, and where the last ends."""
    offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    return offsets - int(offsets[0])


def _make_texts(offsets: np.ndarray, data: bytes | memoryview) -> pa.StringArray:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def translate(values: pa.StringArray, old: str, new: str) -> pa.StringArray:
    """Replace each of some ASCII characters with another."""
    if not len(values):
        return values
    data = bytes(read_bytes(values)).translate(bytes.maketrans(old.encode(), new.encode()))
    return keep(_make_texts(_read_offsets(values), data), values.is_valid())


def extract(values: pa.StringArray, pattern: re.Pattern[str]) -> list[pa.StringArray]:
    """Return each group's text, which is null where the whole value does not match.

    The pattern must treat all digits alike and have no group within a group. It is then matched only once
    for all the values that differ just in their digits, which is several times faster than Arrow's own.
    """
    if values.null_count == len(values):
        return [values] * pattern.groups
    shapes = translate(values, "123456789", "0" * 9).dictionary_encode()
    # For each shape, where its groups start and end. The last is for nulls.
    bounds = np.zeros((len(shapes.dictionary) + 1, 2 * pattern.groups), np.int32)
    is_matched = np.zeros(len(bounds), np.bool_)
    for index, shape in enumerate(shapes.dictionary.to_pylist()):
        if found := pattern.fullmatch(shape):
            places = (max(place, 0) for group in range(pattern.groups) for place in found.span(group + 1))
            bounds[index], is_matched[index] = [len(shape[:place].encode()) for place in places], True
    codes, offsets = np.asarray(shapes.indices.fill_null(-1)), _read_offsets(values)
    cuts = np.maximum.accumulate(bounds, axis=1).take(codes, axis=0) + offsets[:-1, None]
    pieces = _make_texts(np.append(cuts, offsets[-1]), read_bytes(values))
    firsts, is_null = np.arange(0, cuts.size, 2 * pattern.groups), ~is_matched[codes]
    return [pieces.take(pa.array(firsts + 2 * group, mask=is_null)) for group in range(pattern.groups)]


def positions(mask: pa.BooleanArray) -> list[int]:
    return list(pc.indices_nonzero(mask).to_pylist()) if mask.true_count else []
