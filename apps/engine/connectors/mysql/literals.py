"""Renders values for an INSERT, and finds those that the server would silently change."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.mysql import vectors
from apps.engine.connectors.mysql.types import FLAG_TYPE, parse_type
from apps.engine.values.arrays import join, matches, positions, read_bytes
from apps.engine.values.casts import Cast, cast
from apps.engine.values.rules import Problem

ESCAPES = {"\\": "\\\\", "'": "''", "\0": "\\0"}
_MEMBER = re.compile(r"'((?:[^']|'')*)'")


def render_literals(values: pa.StringArray, column: Column) -> pa.StringArray:
    if column.native_type == FLAG_TYPE:
        values = _read_flags(values)
    elif vectors.is_vector(column):
        values = vectors.render_literals(values)
    elif column.kind is Kind.BOOLEAN:
        values = pc.if_else(pc.equal(values, "t"), "1", "0")
    elif column.kind is Kind.BINARY:
        values = join("x'", pc.utf8_slice_codeunits(values, 2), "'")
    elif column.kind is Kind.FLOAT:
        # The server reads a double first, and the shortest text of the largest float is above that float.
        floats = values.cast(pa.float32() if column.bits == 32 else pa.float64())
        values = join("'", floats.cast(pa.float64()).cast(pa.string()), "'")
    elif column.kind is Kind.TIMESTAMPTZ:
        values = join("'", pc.replace_substring(values, "+00", ""), "'")
    elif column.kind not in (Kind.INTEGER, Kind.DECIMAL):
        held = bytes(read_bytes(values))
        for letter, escaped in ESCAPES.items():
            if ord(letter) in held:
                values = pc.replace_substring(values, letter, escaped)
        values = join("'", values, "'")
    return values.fill_null("NULL")


def _read_flags(values: pa.StringArray) -> pa.StringArray:
    """Return the number that each value stands for, or NULL. A column of flags has few distinct values."""
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary
    if set(distinct.to_pylist()) <= {"0", "1"}:
        return values
    numbers = cast(distinct, Column(""), Column("", Kind.INTEGER, bits=8)).values
    truths = cast(distinct, Column(""), Column("", Kind.BOOLEAN)).values
    return pc.coalesce(numbers, pc.if_else(pc.equal(truths, "t"), "1", "0")).take(encoded.indices)


def fit_flags(values: pa.StringArray) -> Cast:
    """Write flags as the numbers that are stored, so that all spellings of one compare as equal."""
    return Cast(_read_flags(values), {})


def find_altered(values: pa.StringArray, column: Column, *, mariadb: bool) -> dict[int, Problem]:
    base, size, scale = parse_type(column.native_type)

    def unless(fits: pa.BooleanArray, code: str, reason: str) -> dict[int, Problem]:
        bad = pc.and_not_kleene(values.is_valid(), fits).fill_null(False)
        return dict.fromkeys(positions(bad), Problem(code, reason))

    def check_each(fits: Callable[[str], bool]) -> pa.BooleanArray:
        good = [text for text in values.drop_null().unique().to_pylist() if fits(text)]
        return pc.is_in(values, pa.array(good, pa.string()))

    if column.native_type == FLAG_TYPE:
        reason = "The value is not true, false or a whole number from -128 to 127."
        return unless(_read_flags(values).is_valid(), "invalid_boolean", reason)
    match base:
        case "float" | "double":
            finite = pc.invert(matches(values, "NaN|-?Infinity"))
            problems = unless(finite, "not_finite", "MySQL cannot hold NaN or infinity.")
            if scale is None:
                return problems
            kept = check_each(
                lambda text: (
                    -int(Decimal(text).normalize().as_tuple().exponent) <= scale
                    if Decimal(text).is_finite()
                    else True
                )
            )
            return problems | unless(kept, "lost_digits", f"The column keeps {scale} digits after the point.")
        case "time":
            clock = rf"-?\d{{1,3}}:[0-5]\d(?::[0-5]\d(?:\.\d{{0,{size or 0}}}0*)?)?"
            reason = f"The value is not a time like 13:30:00, with up to {size or 0} digits after the point."
            return unless(matches(values, clock), "invalid_time", reason)
        case "year":
            return unless(matches(values, r"0|\d{4}"), "overflow", "A year needs four digits.")
        case "bit":
            return unless(pc.invert(pc.starts_with(values, "-")), "overflow", "Bits cannot be negative.")
        case "char":
            # Filled to its length, it is the same CHAR value as any other database would give.
            fits = pc.or_(pc.invert(pc.ends_with(values, " ")), pc.equal(pc.utf8_length(values), size))
            return unless(fits, "lost_spaces", "A CHAR column would drop the spaces at the value's end.")
        case "binary":
            fits = pc.equal(pc.binary_length(values), 2 + 2 * (size or 0))
            return unless(fits, "too_short", f"The column would fill the value up to {size} bytes.")
        case "enum" | "set":
            members = [
                text.replace("''", "'").replace("\\\\", "\\") for text in _MEMBER.findall(column.native_type)
            ]

            def is_listed(text: str) -> bool:
                if base == "enum":
                    return text in members
                return text == ",".join(member for member in members if member in text.split(","))

            reason = f"The value is not spelled exactly as the column's {base.upper()} lists it."
            return unless(check_each(is_listed), "not_listed", reason)
        case "vector":
            return vectors.find_misfits(values, size or 0)
        case "json" if not mariadb:
            repeats = "A JSON object repeats a key, and the column would keep only one."
            return unless(check_each(_has_distinct_keys), "repeated_json_key", repeats) | unless(
                check_each(_survives_as_doubles), "lost_digits", "MySQL would round a number in the JSON."
            )
    return {}


def _has_distinct_keys(text: str) -> bool:
    objects: list[list[tuple[str, object]]] = []
    json.loads(text, parse_int=str, object_pairs_hook=objects.append)
    return all(len(dict(pairs)) == len(pairs) for pairs in objects)


def _survives_as_doubles(text: str) -> bool:
    fractions: list[str] = []
    wholes: list[str] = []
    json.loads(text, parse_float=fractions.append, parse_int=wholes.append)
    fractions += [whole for whole in wholes if not -(2**63) <= Decimal(whole) < 2**64]
    return all(Decimal(repr(float(number))) == Decimal(number) for number in fractions)
