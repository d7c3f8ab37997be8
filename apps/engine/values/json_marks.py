"""Finds the punctuation of JSON text: the brackets, commas and colons that are outside its strings.

It works on all the bytes at once, so that no Python object is made for a value. It checks no syntax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from apps.engine.values.arrays import read_bytes
from apps.engine.values.json_text import MAX_NESTING

Bytes = NDArray[np.uint8]
Indexes = NDArray[np.signedinteger[Any]]

QUOTE, BACKSLASH, COMMA, COLON, SPACE = b'"\\,: '
# A square bracket differs from its curly one only in the bit that makes a letter lower case.
_CURLY, _OPENING, _CLOSING = 0x20, ord("{"), ord("}")


@dataclass(frozen=True)
class Marks:
    places: Indexes
    characters: Bytes
    steps: NDArray[np.int8]  # 1 for an opening bracket, -1 for a closing one, and otherwise 0
    depths: Indexes  # how many brackets are open after the mark


def find_marks(data: Bytes) -> Marks:
    curly = data | _CURLY
    is_mark = (curly == _OPENING) | (curly == _CLOSING) | (data == COMMA) | (data == COLON)
    places = np.flatnonzero(is_mark & _mark_unquoted(data))
    characters = data.take(places)
    curly = characters | _CURLY
    steps = (curly == _OPENING).view(np.int8) - (curly == _CLOSING).view(np.int8)
    return Marks(places, characters, steps, np.cumsum(steps, dtype=np.int32))


def _mark_unquoted(data: Bytes) -> NDArray[np.bool_]:
    """Mark the bytes that follow an even number of quotes. A quote that is escaped does not count."""
    quotes = np.zeros(len(data) // 64 * 64 + 64, np.bool_)
    np.equal(data, QUOTE, out=quotes[: len(data)])
    if len(slashes := np.flatnonzero(data == BACKSLASH)):
        # In a run of backslashes, the first, the third and so on each escape the next byte.
        run_starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-2) > 1, slashes, 0))
        quotes[slashes[(slashes - run_starts) % 2 == 0] + 1] = False
    # A running XOR, on 64 bytes at a time: first within each word, and then from word to word.
    words = np.packbits(quotes, bitorder="little").view("<i8")
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << shift
    words[1:] ^= np.bitwise_xor.accumulate(words[:-1] >> 63)
    return np.unpackbits((~words).view(np.uint8), count=len(data), bitorder="little").view(np.bool_)


def pack_texts(texts: Sequence[Any]) -> pa.StringArray:
    """Make an array of buffers that are known to hold UTF-8, in a third of the time that `pa.array` takes."""
    bounds = np.fromiter(accumulate(map(len, texts), initial=0), np.int32, len(texts) + 1)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(bounds), pa.py_buffer(b"".join(texts)))


def read_texts(texts: pa.StringArray) -> tuple[Bytes, Indexes]:
    """Return the bytes of all the texts, and the offsets at which each starts and the last one ends."""
    bounds = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    return np.frombuffer(read_bytes(texts), np.uint8), bounds - bounds[0]


def is_too_deep(text: bytes) -> bool:
    """Whether one text, which need not be valid, is nested past the limit."""
    if text.count(b"{") + text.count(b"[") <= MAX_NESTING:
        return False
    return bool(find_marks(np.frombuffer(text, np.uint8)).depths.max(initial=0) > MAX_NESTING)


def mark_too_deep(texts: pa.StringArray) -> NDArray[np.bool_]:
    """Mark the texts that are nested past the limit. All must be valid."""
    data, bounds = read_texts(texts)
    marked = np.zeros(len(texts), np.bool_)
    openings = np.diff(np.flatnonzero(data | _CURLY == _OPENING).searchsorted(bounds))
    if openings.max(initial=0) > MAX_NESTING:
        marks = find_marks(data)
        marked[bounds.searchsorted(marks.places[marks.depths > MAX_NESTING], "right") - 1] = True
    return marked
