"""Checks JSON text, and converts one value at a time between text and Python, without losing a digit."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.values.arrays import join, read_bytes

MAX_NESTING = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class JsonObject(list[tuple[str, Any]]):
    """A JSON object. A dict would silently drop one of two members with the same key."""


class Verbatim(str):
    """JSON that `dump` leaves as it is."""


decode = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=JsonObject).decode
_quote = json.JSONEncoder(ensure_ascii=False).encode
# It checks all the syntax, and builds no value.
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_PLACE = re.compile(r"\(byte (\d+)\)")


def dump(value: Any) -> str:
    """Return the canonical text of a value."""
    if type(value) is int:
        return str(value)
    if isinstance(value, JsonObject):
        return "{" + ", ".join(f"{_quote(key)}: {dump(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dump, value)) + "]"
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, Decimal):
        return format(value, "f") if value.is_finite() and abs(value.adjusted()) < 40 else str(value)
    return _quote(value)


def find_invalid(texts: Iterable[bytes]) -> Iterator[int]:
    """Yield the index of each text that is not one value of strict JSON. Half a surrogate pair is not."""
    for index, text in enumerate(texts):
        try:
            _skip(text)
        except (msgspec.DecodeError, RecursionError):
            yield index


def find_syntax_error(text: bytes) -> int | None:
    """Return the offset of the first error, which is the text's length if it only ends too soon."""
    try:
        _skip(text)
    except msgspec.DecodeError as error:
        return int(place[1]) if (place := _PLACE.search(str(error))) else len(text)
    return None


def is_python_json(text: str) -> bool:
    """Whether text is JSON as Python writes it, which allows NaN and Infinity."""
    try:
        dump(decode(text)).encode()  # Half a surrogate pair cannot be encoded.
    except (ValueError, ArithmeticError, RecursionError):
        return False
    return True


def quote_all(values: pa.StringArray) -> pa.StringArray:
    """Return texts as JSON strings."""
    held = np.frombuffer(read_bytes(values), np.uint8)
    for character in np.unique(held[(held < ord(" ")) | (held == ord('"')) | (held == ord("\\"))])[::-1]:
        # The backslash has the highest code, so it is escaped before the others bring more of them.
        values = pc.replace_substring(values, chr(character), _quote(chr(character))[1:-1])
    return join('"', values, '"')
