"""Casts to text, binary, JSON and UUIDs."""

import json
import re
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import keep_matching, matches, read_bytes
from apps.engine.values.json_items import mark_repeated_keys
from apps.engine.values.json_marks import mark_too_deep
from apps.engine.values.json_text import find_invalid
from apps.engine.values.rules import POSTGRESQL, CastError, Rule

UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"

_LOOSE_UUID = re.compile(r"(?:urn:uuid:|\\x|\{)?(\w{8})-?(\w{4})-?(\w{4})-?(\w{4})-?(\w{12})\}?")
_HEX = re.compile(r"\\x[0-9a-f]*")
# Escapes are matched from the left, so that an escaped backslash hides what follows it.
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(\\u0000|\\ud[89a-f]..)|\\.", re.IGNORECASE)


def _accept_texts(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    fine = values.is_valid()
    if target.length is not None:
        fine = pc.less_equal(pc.utf8_length(values), target.length)
    if target.system == POSTGRESQL and b"\0" in bytes(read_bytes(values)):
        fine = pc.and_not(fine, pc.match_substring(values, "\0"))
    return fine


def _to_text(text: str, source: Column, target: Column) -> str:
    if target.length is not None and len(text) > target.length:
        raise CastError("too_long", f"The text is longer than the column's {target.length} characters.")
    if target.system == POSTGRESQL and "\0" in text:
        raise CastError("nul_character", "The text contains a NUL character, which PostgreSQL cannot store.")
    return text


def _accept_binaries(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    fine = matches(values, r"\\x(?:[0-9a-f]{2})*")
    if target.length is None:
        return fine
    return pc.and_(fine, pc.less_equal(pc.binary_length(values), 2 + 2 * target.length))


def _to_binary(text: str, source: Column, target: Column) -> str:
    text = "\\x" + text.replace("-", "") if source.kind is Kind.UUID else text.strip().lower()
    if len(text) % 2 or not _HEX.fullmatch(text):
        raise CastError("invalid_binary", "The value is not bytes, written as \\x and pairs of hex digits.")
    if target.length is not None and len(text) > 2 + 2 * target.length:
        raise CastError("too_long", f"The value is longer than the column's {target.length} bytes.")
    return text


def _to_uuid(text: str, source: Column, target: Column) -> str:
    found = _LOOSE_UUID.fullmatch(text.strip().lower())
    if found and re.fullmatch(UUID, formatted := "-".join(found.groups())):
        return formatted
    raise CastError("invalid_uuid", "The value is not a UUID.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise CastError(
            "repeated_json_key", "A JSON object repeats a key, and the column would keep only one."
        )


# Numbers are left as text, since only the syntax matters here.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)
_JSONB = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=_refuse_constant, object_pairs_hook=_refuse_repeats
)


def is_jsonb(column: Column) -> bool:
    return column.system == POSTGRESQL and column.native_type.lower() != "json"


def _accept_json(values: pa.StringArray, target: Column) -> pa.BooleanArray:
    texts = values.fill_null("")
    is_fine = np.ones(len(texts), np.bool_)
    is_fine[list(find_invalid(texts.view(pa.binary()).to_pylist()))] = False
    texts = texts.filter(pa.array(is_fine))
    is_doubtful = mark_too_deep(texts)
    if is_jsonb(target):
        has_nul = pc.match_substring_regex(texts, r"\\u0000").to_numpy(zero_copy_only=False)
        is_doubtful |= has_nul | mark_repeated_keys(texts)
    is_fine[np.flatnonzero(is_fine)] = ~is_doubtful
    return pa.array(is_fine)


def _to_json(text: str, source: Column, target: Column) -> str:
    if source.kind in (Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.BINARY, Kind.UUID):
        return json.dumps(text)
    try:
        (_JSONB if is_jsonb(target) else _JSON).decode(text)
    except ValueError:
        raise CastError("invalid_json", "The value is not valid JSON.") from None
    except RecursionError:
        raise CastError("invalid_json", "The JSON is nested too deeply.") from None
    if is_jsonb(target) and "\\u" in text and any(_ESCAPE.findall(text)):
        raise CastError("invalid_json", "The JSON holds a NUL or half a character, which jsonb cannot store.")
    return text


RULES = {
    Kind.TEXT: Rule(_accept_texts, _to_text),
    Kind.OTHER: Rule(_accept_texts, _to_text),
    Kind.BINARY: Rule(_accept_binaries, _to_binary),
    Kind.JSON: Rule(_accept_json, _to_json),
    Kind.UUID: Rule(
        lambda values, _: matches(values, UUID),
        _to_uuid,
        lambda values, _: keep_matching(pc.ascii_lower(values), UUID),
    ),
}
