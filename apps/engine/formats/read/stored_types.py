"""Types that a file states for a column or a cell, and that therefore need no guessing."""

from collections.abc import Set
from dataclasses import replace
from decimal import ROUND_HALF_UP, Context

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind
from apps.engine.formats.read.source import CellBatch, Origin
from apps.engine.values.arrays import keep, map_distinct, matches, patch

_SPREADSHEET_DIGITS = Context(prec=15, rounding=ROUND_HALF_UP)
_EXACT = pa.scalar(Origin.EXACT, pa.int8())


def merge_stated_types(stated: Set[Column | None]) -> Column | None:
    """Return a column type that holds every file's values, or None if it must be inferred from them."""
    columns = [column for column in stated if column]
    if len(columns) < len(stated) or len({column.kind for column in columns}) != 1:
        return None
    first = columns[0]
    if len({replace(column, native_type="") for column in columns}) == 1:
        return first
    if first.kind is Kind.DECIMAL:
        return replace(first, precision=None, scale=None)
    scales = [column.scale for column in columns if column.scale is not None]
    bits = max(column.bits for column in columns)
    return replace(first, bits=bits, scale=max(scales, default=None), element=None)


def has_nanoseconds(column: Column) -> bool:
    return column.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and (column.scale or 0) > 6


def narrow_time(column: Column, values: pa.StringArray) -> Column | None:
    """Return a microsecond column adjusted to hold these values too, or None if one of them is finer."""
    if pc.match_substring_regex(values, r"\.\d{7}").true_count:
        return None
    if column.kind is Kind.TIME or values.null_count == len(values):
        return column
    # Types that count nanoseconds hold only these years.
    is_near = pc.min(values).as_py() >= "1678" and pc.max(values).as_py() < "2262"
    return column if is_near else replace(column, scale=6)


def split_exact(batch: Batch, name: str) -> tuple[pa.StringArray, pa.StringArray]:
    """Split a column into two arrays: its plain text cells and its typed cells."""
    values = batch.data[name]
    if not isinstance(batch, CellBatch):
        return values, pa.nulls(len(values), pa.string())
    exact = pc.equal(batch.origins[name], _EXACT)
    if not exact.true_count:
        return values, pa.nulls(len(values), pa.string())
    if pc.and_(exact, values.is_valid()).true_count == len(values) - values.null_count:
        return pa.nulls(len(values), pa.string()), values
    return keep(values, pc.invert(exact)), keep(values, exact)


def drop_float_error(cells: pa.StringArray) -> pa.StringArray:
    """Round 0.30000000000000004 to 0.3, as a spreadsheet does. A whole number may be an id, and is kept."""

    def show(text: str) -> str:
        return format(_SPREADSHEET_DIGITS.create_decimal(text).normalize(), "f")

    long = pc.greater(pc.binary_length(cells), _SPREADSHEET_DIGITS.prec + 1)
    if not long.true_count:
        return cells
    return patch(cells, pc.and_(long, matches(cells, r"-?\d+\.\d+")), lambda some: map_distinct(some, show))
