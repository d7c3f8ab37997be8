"""Splits JSON objects into their members and arrays into their elements, a whole column of them at a time.

A value is cut out of the text and never converted, so a number keeps its digits and a repeated key is seen.
The text must be valid, apart from NaN and Infinity.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.values.arrays import map_distinct, patch, read_bytes
from apps.engine.values.json_marks import (
    BACKSLASH,
    COLON,
    SPACE,
    Bytes,
    Indexes,
    find_marks,
    pack_texts,
    read_texts,
)
from apps.engine.values.json_text import decode, dump, quote_all


class Type(IntEnum):
    NUMBER = 0
    NAN = 1
    NULL = 2
    BOOLEAN = 3
    STRING = 4
    OBJECT = 5
    ARRAY = 6


_BY_FIRST_BYTE = np.full(256, Type.NUMBER, np.uint8)
_BY_FIRST_BYTE[list(b'Nntf"{[')] = (
    Type.NAN,
    Type.NULL,
    *[Type.BOOLEAN] * 2,
    Type.STRING,
    Type.OBJECT,
    Type.ARRAY,
)
# It matches the start of every number that `dump` may write differently.
_ODD_NUMBER = r"-?[\d.]+[eE]|-0(?:$|[^.])|-?0\.0{39}"
# A run of escapes. The limit keeps the cache of them small, and never parts a surrogate pair.
_ONE_ESCAPE = rb"(?:u[dD][89abAB]..\\u....|u....|.)"
_ESCAPES = re.compile(rb"\\%b(?:\\%b){0,50}" % (_ONE_ESCAPE, _ONE_ESCAPE))


@dataclass(frozen=True)
class Items:
    """The members of some objects, or the elements of some arrays, in the order in which they are written."""

    owners: Indexes  # for each item, the index of its object or array
    types: Bytes
    texts: pa.StringArray  # a string's own characters, or any other value's JSON
    keys: Indexes  # each member's index in `names`
    names: Sequence[str] = ("",)  # in the order of their first use. A name may be listed twice.

    @staticmethod
    def make(name: str, texts: pa.StringArray, type: Type) -> "Items":
        """Return a member of one name for each owner."""
        types = np.where(texts.is_valid().to_numpy(zero_copy_only=False), type, Type.NULL).astype(np.uint8)
        return Items(
            np.arange(len(texts)), types, texts.fill_null("null"), np.zeros(len(texts), np.int32), [name]
        )

    def __len__(self) -> int:
        return len(self.owners)

    def are(self, *types: Type) -> NDArray[np.bool_]:
        return np.logical_or.reduce([self.types == one.value for one in types])  # type: ignore[no-any-return]

    def pick(self, chosen: NDArray[np.bool_] | slice) -> "Items":
        texts = self.texts[chosen] if isinstance(chosen, slice) else self.texts.filter(pa.array(chosen))
        return Items(self.owners[chosen], self.types[chosen], texts, self.keys[chosen], self.names)

    def normalize(self) -> "Items":
        """Return the items with each number, object and array as `dump` writes it."""
        texts = patch(self.texts, pa.array(self.are(Type.OBJECT, Type.ARRAY)), normalize_nested)
        is_number = pa.array(self.are(Type.NUMBER))
        numbers = bytes(read_bytes(self.texts.filter(is_number)))
        if any(sign in numbers for sign in (b"e", b"E", b"-0", b"0" * 39)):
            texts = patch(texts, is_number, _normalize_numbers)
        return replace(self, texts=texts)

    def quote(self, chosen: NDArray[np.bool_] | bool = True) -> pa.StringArray:
        """Return the texts, with the chosen ones as JSON."""
        return patch(self.texts, pa.array(self.are(Type.STRING) & chosen), quote_all)


def read_values(texts: pa.StringArray) -> Items:
    """Return each text as one item."""
    data, bounds = read_texts(texts)
    return _read_items(data, bounds[:-1], bounds[1:], np.arange(len(texts)))


def split_objects(texts: pa.StringArray) -> Items:
    data, places, characters, firsts = _find_own_marks(texts)
    colons = np.flatnonzero(characters == COLON)
    middles = places.take(colons)
    items = _read_items(data, middles + 1, places.take(colons + 1), _number_owners(colons, firsts))
    keys, names = _read_keys(data, places.take(colons - 1) + 1, middles)
    return replace(items, keys=keys, names=names)


def split_arrays(texts: pa.StringArray) -> Items:
    data, places, characters, firsts = _find_own_marks(texts)
    before = np.flatnonzero(characters != ord("]"))
    starts, ends = _trim(data, places.take(before) + 1, places.take(before + 1))
    filled = starts < ends
    return _read_items(data, starts[filled], ends[filled], _number_owners(before[filled], firsts))


def mark_repeated_keys(texts: pa.StringArray) -> NDArray[np.bool_]:
    """Mark the texts in which an object, at any depth, has a key twice."""
    data, bounds = read_texts(texts)
    marks = find_marks(data)
    colons = np.flatnonzero(marks.characters == COLON)
    keys, names = _read_keys(data, marks.places.take(colons - 1) + 1, marks.places.take(colons))
    # Among the marks of one depth, a colon's object is the one that was opened last.
    order = np.argsort(marks.depths.astype(np.int16), kind="stable")
    objects = np.empty_like(order)
    objects[order] = np.cumsum(marks.steps.take(order) > 0)
    repeats = colons.take(find_repeats(objects.take(colons), number_names(names).take(keys)))
    return np.isin(np.arange(len(texts)), bounds.searchsorted(marks.places.take(repeats), "right") - 1)


def number_names(names: Iterable[str]) -> Indexes:
    """Return a number for each name, which equal names share."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def find_repeats(owners: Indexes, keys: Indexes) -> Indexes:
    """Return the indexes of the members whose owner has had their key before."""
    pairs = owners.astype(np.int64) << 32 | keys
    order = np.argsort(pairs, kind="stable")
    repeats: Indexes = order[1:][np.diff(pairs.take(order)) == 0]
    return repeats


def merge(*parts: Items) -> Items:
    """Put items in the order of their owners, and then of the parts. Only the names in use are kept."""
    owners = np.concatenate([part.owners for part in parts])
    order = np.argsort(owners, kind="stable")
    names = [name for part in parts for name in part.names]
    shifts = accumulate((len(part.names) for part in parts), initial=0)
    used, keys = encode(np.concatenate([part.keys + next(shifts) for part in parts]).take(order))
    types = np.concatenate([part.types for part in parts]).take(order)
    texts = pa.concat_arrays([part.texts for part in parts]).take(order)
    return Items(owners.take(order), types, texts, keys, [names[key] for key in used])


def encode(numbers: Indexes) -> tuple[list[int], Indexes]:
    """Return the distinct numbers in the order of their first use, and each number's index among them."""
    encoded = pa.array(numbers).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _find_own_marks(texts: pa.StringArray) -> tuple[Bytes, Indexes, Bytes, Indexes]:
    """Return the bytes, the places and characters of the outermost marks, and each text's first mark."""
    data, bounds = read_texts(texts)
    marks = find_marks(data)
    places, characters = marks.places, marks.characters
    if marks.depths.max(initial=0) > 1:
        own = np.flatnonzero(marks.depths + (marks.steps < 0) == 1)
        places, characters = places.take(own), characters.take(own)
    return data, places, characters, places.searchsorted(bounds)


def _number_owners(marks: Indexes, firsts: Indexes) -> Indexes:
    return np.arange(len(firsts) - 1, dtype=np.int32).repeat(np.diff(marks.searchsorted(firsts)))


def _read_items(data: Bytes, starts: Indexes, ends: Indexes, owners: Indexes) -> Items:
    starts, ends = _trim(data, starts, ends)
    types = _BY_FIRST_BYTE.take(data.take(starts))
    is_string = types == Type.STRING.value
    texts = _cut(data, starts + is_string, ends - is_string)
    if is_string.any() and len(slashes := np.flatnonzero(data == BACKSLASH)):
        holders = np.maximum(starts.searchsorted(slashes, "right") - 1, 0)
        is_escaped = np.zeros(len(starts), np.bool_)
        is_escaped[holders[slashes < ends.take(holders)]] = True
        texts = patch(texts, pa.array(is_escaped & is_string), _unescape)
    return Items(owners, types, texts, np.zeros(len(starts), np.int32))


def _trim(data: Bytes, starts: Indexes, ends: Indexes) -> tuple[Indexes, Indexes]:
    """Leave out the spacing around values. Most have none, or one space in front."""
    starts = starts + (data.take(starts) <= SPACE)
    is_spaced = (data.take(starts) <= SPACE) | (data.take(ends - 1) <= SPACE)
    if len(spaced := np.flatnonzero(is_spaced)):
        solid, ends = np.flatnonzero(data > SPACE), ends.copy()
        starts[spaced] = solid.take(solid.searchsorted(starts.take(spaced)))
        ends[spaced] = solid.take(solid.searchsorted(ends.take(spaced)) - 1) + 1
    return starts, ends


def _view_spans(data: Bytes, starts: Indexes, ends: Indexes, validity: pa.Buffer = None) -> pa.StringArray:
    """Return spans of the data, without copying them, as every second value. The others are the gaps."""
    offsets = np.zeros(2 * len(starts) + 1, np.int32)
    offsets[1::2], offsets[2::2] = starts, ends
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data), validity)


def _cut(data: Bytes, starts: Indexes, ends: Indexes) -> pa.StringArray:
    spans = _view_spans(data, starts, ends)
    return pc.take(spans, np.arange(1, len(spans), 2, dtype=np.int32), boundscheck=False)


def _read_keys(data: Bytes, starts: Indexes, ends: Indexes) -> tuple[Indexes, list[str]]:
    gaps_are_null = pa.py_buffer(bytes([0b10101010]) * (len(starts) // 4 + 1))
    keys = _view_spans(data, starts, ends, gaps_are_null).dictionary_encode()
    indexes = np.frombuffer(keys.indices.buffers()[1], np.int32, len(keys))[1::2].copy()
    return indexes, _decode_strings(keys.dictionary)


def _decode_strings(texts: pa.StringArray, quote: str = "") -> list[str]:
    if not len(texts):
        return []
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), f"{quote},{quote}")
    return msgspec.json.decode(f"[{quote}{joined[0].as_py()}{quote}]", type=list[str])


def _unescape(texts: pa.StringArray) -> pa.StringArray:
    return pa.array(_decode_strings(texts, '"'), pa.string())


def _rewrite(text: str) -> str:
    with suppress(ValueError, ArithmeticError):  # A number that is too large for Python stays as it is.
        return dump(decode(text))
    return text


def _normalize_numbers(texts: pa.StringArray) -> pa.StringArray:
    is_odd = pc.match_substring_regex(texts, f"^(?:{_ODD_NUMBER})")
    return patch(texts, is_odd, lambda odd: map_distinct(odd, _rewrite))


def normalize_nested(texts: pa.StringArray) -> pa.StringArray:
    """Return objects and arrays as `dump` writes them."""
    is_odd = pc.match_substring_regex(texts, rf"[\[:,]\s*(?:{_ODD_NUMBER}|NaN|-?Infinity)")
    texts = patch(texts, is_odd, lambda odd: map_distinct(odd, _rewrite))
    return patch(texts, pc.invert(is_odd), _respace)


def _respace(texts: pa.StringArray) -> pa.StringArray:
    """Rewrite the spacing and the escapes of many values at once. No value then holds a line break."""
    spaced = b"\n".join([msgspec.json.format(text, indent=0) for text in texts.view(pa.binary()).to_pylist()])
    return pack_texts(_ESCAPES.sub(lambda found: _rewrite_escapes(found[0]), spaced).split(b"\n"))


@lru_cache(maxsize=4096)
def _rewrite_escapes(escapes: bytes) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(b'"%b"' % escapes))[1:-1]
