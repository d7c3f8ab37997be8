"""Finds the values that a column would change, where its type was only guessed from earlier values."""

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import matches, positions
from apps.engine.values.rules import Problem

NUMBERS = (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT)
_CODE = r"\s*(?:[+-]?0\d.*|\+\d+|[+-]?\d+[eE]\d+|[tf])\s*"
_ZONED = r".*\d:\d\d(?:[.,]\d+)? ?(?i:Z|UTC|GMT|[+-][\d:]+)\s*"
# For each kind: a pattern, whether the values that match it are the ones that would change, and how.
_CHANGES: dict[Kind, tuple[str, bool, str]] = {
    **dict.fromkeys(NUMBERS, (_CODE, True, "looks like a code, whose zeros, sign or letter would be lost")),
    **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP), (_ZONED, True, "has a time zone, which would be lost")),
    Kind.TIMESTAMPTZ: (_ZONED, False, "has no time zone, and would be taken for UTC"),
    Kind.BOOLEAN: (r"\s*[\d.]+\s*", True, "is a number, and would become true or false"),
}
CODE = "guessed_type"


def can_change(column: Column) -> bool:
    return column.kind in _CHANGES


def find_changed(values: pa.StringArray, cast_values: pa.StringArray, column: Column) -> dict[int, Problem]:
    """Return a problem for each value whose meaning a cast to the column's inferred type has changed."""
    if cast_values is values or not can_change(column):
        return {}
    pattern, is_bad, change = _CHANGES[column.kind]
    differing = pc.not_equal(values, cast_values).fill_null(False)
    found = matches(values.filter(differing), pattern)
    changed = pc.replace_with_mask(differing, differing, found if is_bad else pc.invert(found))
    reason = f"The value {change}. The column's type, {column.kind}, was guessed from earlier rows."
    return dict.fromkeys(positions(changed), Problem(CODE, reason))
