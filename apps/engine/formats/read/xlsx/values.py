"""Turns the values that a sheet stores into text."""

import re
from decimal import Decimal
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.formats.read.source import Origin
from apps.engine.formats.read.xlsx.elements import Elements, Indexes
from apps.engine.formats.read.xlsx.serials import FormatKind, format_iso, format_serials
from apps.engine.values.arrays import keep, keep_matching, map_distinct, matches, patch, read_bytes
from apps.engine.values.numbers import NUMBER

# How Excel escapes a character that XML cannot hold, in UTF-16. A lone surrogate is left as it is.
_ESCAPE = re.compile(r"_x((?i:d[89ab][0-9a-f]{2}__xd[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))_")
TRUE = ("1", "true")
# A number with a larger exponent is written with it.
MAX_WRITTEN_EXPONENT = 39


class Stored(IntEnum):
    """What a cell's value is, if it is no number. Numbers go by their `FormatKind`."""

    SHARED = 10
    BOOLEAN = 11
    ERROR = 12
    ISO_DATE = 13
    RESULT = 14  # a formula's text
    TEXT = 15
    UNCALCULATED = 16


STORED = {
    "s": Stored.SHARED,
    "b": Stored.BOOLEAN,
    "e": Stored.ERROR,
    "d": Stored.ISO_DATE,
    "str": Stored.RESULT,
}


def to_mask(values: pa.BooleanArray) -> NDArray[np.bool_]:
    return np.asarray(values.fill_null(False))


def read_values(values: pa.StringArray, kind: int) -> tuple[pa.StringArray, Indexes | Origin]:
    """Return the text and the origin of cells that are all of one kind."""
    match kind:
        case Stored.BOOLEAN:
            is_true = pc.is_in(pc.utf8_trim_whitespace(values), pa.array(TRUE))
            return pc.if_else(is_true, "true", "false"), Origin.EXACT
        case Stored.ERROR:
            # Lookups that find nothing are routine, and count as missing values do in a CSV file.
            return values, np.where(pc.equal(values, "#N/A"), Origin.WRITTEN, Origin.FORMULA_ERROR)
        case Stored.UNCALCULATED:
            return values, Origin.UNCALCULATED
        case Stored.ISO_DATE:
            return format_iso(values)
        case _:
            return _unescape_all(values), Origin.WRITTEN


def read_numbers(
    values: pa.StringArray, shown: FormatKind, *, from_1904: bool
) -> tuple[pa.StringArray, Indexes]:
    try:
        floats = values.cast(pa.float64())
    except pa.ArrowInvalid:
        floats = keep_matching(pc.utf8_trim_whitespace(values), NUMBER).cast(pa.float64())
    is_number = to_mask(pc.is_finite(floats))
    numbers = np.asarray(floats)[is_number]
    origins = np.full(len(values), Origin.WRITTEN)
    if shown is FormatKind.NUMBER:
        origins[is_number] = Origin.EXACT
        return patch(values, pa.array(is_number), lambda some: _format_numbers(some, numbers)), origins
    texts, origins[is_number] = format_serials(numbers, shown, from_1904=from_1904)
    return patch(values, pa.array(is_number), lambda _: texts), origins


def _format_numbers(values: pa.StringArray, numbers: NDArray[np.float64]) -> pa.StringArray:
    """Return each number's shortest text. A whole number keeps every digit, even those that a float lacks."""
    odd = pc.invert(matches(values, r"-?[1-9]\d*|0|-?(?:0|[1-9]\d{0,8})\.\d{0,5}[1-9]"))

    def shorten(some: pa.StringArray) -> pa.StringArray:
        # Adding zero takes the sign off a negative zero.
        texts = pa.array(numbers[to_mask(odd)] + 0.0).cast(pa.string())
        texts = patch(texts, pc.match_substring(texts, "e"), lambda far: map_distinct(far, _write_out))
        return pc.coalesce(map_distinct(keep_matching(some, r"-?0\d+"), lambda text: str(int(text))), texts)

    return patch(values, odd, shorten)


def _write_out(text: str) -> str:
    number = Decimal(text)
    return format(number, "f") if abs(number.adjusted()) <= MAX_WRITTEN_EXPONENT else str(number)


def read_strings(elements: Elements, items: Indexes) -> pa.StringArray:
    """Return the text of plain or rich strings, without the phonetic guide that Japanese text can have."""
    parts, owners = elements.find_children(items, "t")
    runs, run_owners = elements.find_children(items, "r")
    if len(runs):
        styled, places = elements.find_children(runs, "t")
        order = np.argsort(parts := np.concatenate([parts, styled]))
        parts, owners = parts[order], np.concatenate([owners, run_owners[places]])[order]
    is_trimmed = elements.map(parts, lambda tag: tag.attributes.get("xml:space") != "preserve")
    texts = elements.read_texts(parts).fill_null("")
    texts = patch(texts, pa.array(is_trimmed > 0), lambda some: pc.ascii_trim(some, " \t\r\n"))
    if not np.array_equal(owners, np.arange(len(items))):
        offsets = np.searchsorted(owners, np.arange(len(items) + 1))
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets, texts), "")
    return _unescape_all(texts)


def drop_empty(texts: pa.StringArray) -> pa.StringArray:
    return keep(texts, pc.not_equal(texts, ""))


def _unescape_all(texts: pa.StringArray) -> pa.StringArray:
    if b"_x" not in bytes(read_bytes(texts)):
        return texts
    return patch(texts, pc.match_substring(texts, "_x"), lambda some: map_distinct(some, unescape))


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: bytes.fromhex(found[1][:4] + found[1][7:]).decode("utf-16-be"), text)
