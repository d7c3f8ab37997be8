"""Chooses the types of a replica's columns, and the wider ones that changes at the source need."""

import re
from dataclasses import replace

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import SchemaEditor
from apps.engine.connectors.mysql.types import FLAG_TYPE
from apps.engine.values.numbers import SAFE_FLOAT_DIGITS, decimal_digits
from apps.engine.values.texts import is_jsonb
from apps.engine.values.times import second_digits

WHOLE = (Kind.BOOLEAN, Kind.INTEGER)
EXACT = (*WHOLE, Kind.DECIMAL)
# Each holds every value of the one before it. A time with no zone is taken as UTC.
MOMENTS = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
# Types that hold less than their kind and size say, or that pad a value.
_LIMITED = {
    "mysql": re.compile(r"(enum|set|char|binary|timestamp|year|bit|(tiny|medium)?(text|blob))\b"),
    "postgresql": re.compile(r"character\(|bpchar"),
}
_UNSIGNED = re.compile(r"unsigned|^U[A-Z]+$")
_FEWER_BITS = {"tinyint": 8, "utinyint": 8, "mediumint": 24}


def loosen_type(column: Column, target: SchemaEditor) -> Column:
    """Return a source's column without what would refuse a later value: NOT NULL, a length or labels."""
    column = replace(column, nullable=True)
    if column.kind in (Kind.TEXT, Kind.BINARY):
        return Column(column.name, column.kind)
    if column.system != target.system:
        return column
    if column.element and (element := loosen_type(column.element, target)).system != target.system:
        return replace(column, element=element, native_type=f"{target.render_type(element)}[]")
    return column if target.has_fixed_values(column.element or column) else Column(column.name)


def widen_type(held: Column, wanted: Column, source: Column, target: SchemaEditor) -> Column | None:
    """Return a column for the values of both `held` and the source, or None if `held` is one already.

    `held` is the target's column, and `wanted` is the column that a new table would get for `source`.
    """
    if held.native_type == wanted.native_type or (held.system, held.native_type) == (
        source.system,
        source.native_type,
    ):
        return None
    old, new = _normalize(held), _normalize(wanted)
    if _holds(old, new, source):
        return None
    if old.element and new.element:
        if not (element := widen_type(old.element, new.element, new.element, target)):
            return None
        return target.read_type(held.name, f"{target.render_type(element)}[]")
    return replace(_join(old, new, source), name=held.name)


def _normalize(column: Column) -> Column:
    """Give a kind to the two types of MySQL that its catalog leaves without one."""
    if column.system == "mysql" and column.native_type == FLAG_TYPE:
        return replace(column, kind=Kind.INTEGER, bits=8)
    if column.system == "mysql" and re.match(r"time\b", column.native_type):
        return replace(column, kind=Kind.TIME)
    return column


def _find_range(column: Column) -> tuple[int, int]:
    """Return the lowest and the highest value of a boolean or an integer column."""
    if column.kind is Kind.BOOLEAN:
        return 0, 1
    is_unsigned = column.system != "sqlite" and bool(_UNSIGNED.search(column.native_type))
    bits = column.bits // (1 + is_unsigned)
    if column.system != "sqlite":
        bits = _FEWER_BITS.get(re.split(r"\W", column.native_type.lower())[0], bits)
    return (0, 2**bits - 1) if is_unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _count_digits(column: Column) -> tuple[int, int]:
    """Return how many digits an exact number has before and after the point."""
    return (len(str(_find_range(column)[1])), 0) if column.kind in WHOLE else decimal_digits(column)


def _holds(old: Column, new: Column, source: Column) -> bool:
    if old.system == "sqlite" and not old.native_type:
        return True
    if old.system in _LIMITED and _LIMITED[old.system].match(old.native_type):
        return False
    if old.kind is Kind.TEXT or old.kind is new.kind is Kind.BINARY:
        length = (source.length if source.kind is old.kind else None) or new.length
        return old.length is None or (length is not None and length <= old.length)
    if old.kind in WHOLE and new.kind in WHOLE:
        (lowest, highest), (low, high) = _find_range(old), _find_range(new)
        return lowest <= low and high <= highest
    if old.kind is Kind.DECIMAL and new.kind is Kind.FLOAT:
        return old.precision is None
    if old.kind is Kind.DECIMAL and new.kind in EXACT:
        if old.system == "sqlite":
            # SQLite ignores a declared size, and rounds a long number unless the type says BLOB.
            return "BLOB" in old.native_type.upper() or "BLOB" not in new.native_type
        has_sign = not _UNSIGNED.search(old.native_type) or bool(_UNSIGNED.search(new.native_type))
        return has_sign and all(map(int.__ge__, _count_digits(old), _count_digits(new)))
    if old.kind is Kind.FLOAT and new.kind in EXACT:
        return sum(_count_digits(new)) <= SAFE_FLOAT_DIGITS[old.bits]
    if old.kind is new.kind is Kind.FLOAT:
        return new.bits <= old.bits
    if old.kind in MOMENTS and new.kind in MOMENTS[: MOMENTS.index(old.kind) + 1]:
        return new.kind is Kind.DATE or second_digits(new) <= second_digits(old)
    if old.kind is new.kind is Kind.TIME:
        return second_digits(new) <= second_digits(old)
    if old.kind is Kind.JSON:
        # Only PostgreSQL's own json keeps spaces and repeated keys, which jsonb would drop.
        is_lossy = is_jsonb(old) and source.system == old.system and source.native_type == "json"
        return bool(source.element) or (source.kind is Kind.JSON and not is_lossy)
    return old.kind is new.kind is Kind.UUID


def _join(old: Column, new: Column, source: Column) -> Column:
    """Return the narrowest column that holds the values of two others. Text holds any."""
    kinds = {old.kind, new.kind}
    if kinds <= set(WHOLE):
        highest = max(_find_range(old)[1], _find_range(new)[1])
        return Column("", Kind.INTEGER, bits=next(bits for bits in (16, 32, 64) if highest < 2 ** (bits - 1)))
    if kinds <= set(EXACT):
        if None in (one.precision for one in (old, new) if one.kind is Kind.DECIMAL):
            return Column("", Kind.DECIMAL)
        whole, scale = map(max, _count_digits(old), _count_digits(new))
        if source.kind is Kind.DECIMAL and source.precision is None and new.precision:
            # The source has no size, so the system's largest will do, however its digits are divided.
            whole = max(_count_digits(old)[0], new.precision - scale)
        return Column("", Kind.DECIMAL, precision=whole + scale, scale=scale)
    if kinds <= {*EXACT, Kind.FLOAT}:
        if all(
            one.kind is Kind.FLOAT or sum(_count_digits(one)) <= SAFE_FLOAT_DIGITS[64] for one in (old, new)
        ):
            return Column("", Kind.FLOAT)
        # Only these two systems have a decimal that holds every float.
        return Column("", Kind.DECIMAL if old.system in ("postgresql", "sqlite") else Kind.TEXT)
    if kinds <= set(MOMENTS) or kinds == {Kind.TIME}:
        kind = Kind.TIME if Kind.TIME in kinds else max(kinds, key=MOMENTS.index)
        return Column(
            "", kind, scale=max(second_digits(one) for one in (old, new) if one.kind is not Kind.DATE)
        )
    if kinds == {Kind.JSON}:
        return new
    return Column("", Kind.BINARY if kinds == {Kind.BINARY} else Kind.TEXT)
