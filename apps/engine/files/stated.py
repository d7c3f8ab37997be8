"""Types that a file states for a column or a cell, and that therefore need no guessing."""

from collections.abc import Set
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind
from apps.engine.files.source import EXACT, CellBatch
from apps.engine.values.arrays import keep


def agree(stated: Set[Column | None]) -> Column | None:
    """The column that holds the values of every file, or None if their values must decide."""
    columns = [column for column in stated if column]
    if len(columns) < len(stated) or len({column.kind for column in columns}) != 1:
        return None
    first = columns[0]
    if len(columns) == 1:
        return first
    if first.kind is Kind.DECIMAL:
        return replace(first, precision=None, scale=None)
    scales = [column.scale for column in columns if column.scale is not None]
    return replace(first, bits=max(column.bits for column in columns), scale=max(scales, default=None))


def split_exact(batch: Batch, name: str) -> tuple[pa.StringArray, pa.StringArray]:
    """A column twice: with only its text as written, and with only its typed cells."""
    values = batch.data[name]
    if not isinstance(batch, CellBatch):
        return values, pa.nulls(len(values), pa.string())
    exact = pc.equal(batch.origins[name], EXACT)
    return keep(values, pc.invert(exact)), keep(values, exact)
