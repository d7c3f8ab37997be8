"""Formats SQLite's values, and finds the type that holds all those of a column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import splice
from apps.engine.values.casts import cast
from apps.engine.values.typed import from_arrow

TEXT = Column("", system="sqlite")
# The kinds that SQLite stores as such. Their values need no parsing.
STORED = {Kind.INTEGER: int, Kind.FLOAT: float, Kind.BINARY: bytes, Kind.TEXT: str}
ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bytes: pa.binary(), str: pa.string()}


def find_types(values: Sequence[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def format_value(value: Any) -> str | None:
    return "\\x" + value.hex() if isinstance(value, bytes) else None if value is None else str(value)


def format_values(values: Sequence[Any], types: set[type]) -> pa.StringArray:
    """Return values as text. `types` are those that `find_types` finds in them."""
    if len(types) == 1:
        return from_arrow(pa.array(values, ARROW_TYPES[next(iter(types))]))
    if types == {int, float}:
        return _format_numbers(values)
    return _format_singly(values)


def _format_singly(values: Sequence[Any]) -> pa.StringArray:
    return pa.array(list(map(format_value, values)), pa.string())


def _format_numbers(values: Sequence[Any]) -> pa.StringArray:
    """Format integers and floats, as a NUMERIC column mixes them, the way that `format_value` does."""
    numbers = np.array(values, np.float64)
    # Arrow is far quicker, and writes these the same.
    is_plain = (abs(numbers) >= 1e-4) & (abs(numbers) < 1e9) & (numbers != np.floor(numbers))
    others = _format_singly([values[place] for place in np.flatnonzero(~is_plain).tolist()])
    return splice(pa.array(numbers, mask=~is_plain).cast(pa.string()), pa.array(~is_plain), others)


def format_each(values: Sequence[Any]) -> pa.StringArray:
    """Format values so that the text of each is the same whatever its neighbours are."""
    types = find_types(values)
    return _format_numbers(values) if types == {float} else format_values(values, types)


def convert(texts: pa.StringArray, column: Column) -> pa.StringArray:
    """Return the canonical text of values that the column is known to hold."""
    return texts if column.kind in STORED else cast(texts, TEXT, column).values


class TypeFinder:
    def __init__(self, declared: Column) -> None:
        self.declared = declared
        self.types: set[type] = set()
        self.candidates = [] if declared.kind is Kind.OTHER else [declared]
        if declared.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            self.candidates = [replace(declared, scale=6), replace(declared, scale=9)]
        if declared.kind in (Kind.OTHER, Kind.INTEGER, Kind.FLOAT, Kind.DECIMAL):
            self.candidates.append(Column(declared.name, Kind.DECIMAL, declared.nullable, system="sqlite"))
        self.expected = self.candidates[0] if self.candidates else None

    def add(self, values: Sequence[Any]) -> tuple[pa.StringArray, pa.StringArray]:
        """Return the values as text, and as `convert` gives them if the expected type is the one found."""
        types = find_types(values)
        self.types |= types
        texts = format_values(values, types)
        while self.candidates:
            if (held := self._fit(texts, self.candidates[0])) is not None:
                return texts, held
            del self.candidates[0]
        return texts, texts

    def _fit(self, texts: pa.StringArray, column: Column) -> pa.StringArray | None:
        if column.kind in STORED:
            allowed = {STORED[column.kind]}
        else:
            allowed = {int, float, str} if column.native_type else {int, float}
        if not self.types <= allowed:
            return None
        if column.kind in STORED and not column.length:
            return texts
        result = cast(texts, TEXT, replace(column, nullable=True))
        return None if result.problems else result.values

    def conclude(self) -> Column:
        if self.candidates and (self.candidates[0].native_type or len(self.types) > 1):
            return replace(self.candidates[0], is_untyped=not self.types)
        kind = next((kind for kind, stored in STORED.items() if self.types == {stored}), Kind.TEXT)
        return Column(
            self.declared.name, kind, self.declared.nullable, system="sqlite", is_untyped=not self.types
        )
