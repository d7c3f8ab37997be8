"""Selects a table's rows by the fixed values that a copy writes to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from apps.engine.columns import Column, Kind, find_name
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableInfo, quote
from apps.engine.errors import StepError
from apps.engine.values.casts import cast

# Every system compares these with their canonical text.
COMPARABLE = (Kind.TEXT, Kind.INTEGER, Kind.DATE, Kind.UUID)


def find_column(table: TableInfo, name: str) -> Column | None:
    columns = {column.name: column for column in table.columns}
    return columns.get(find_name(name, list(columns)) or "")


def read_value(column: Column, value: str) -> str | None:
    """Return the value as the column stores it, or None if rows cannot be selected by it."""
    if column.kind not in COMPARABLE and column.kind is not Kind.OTHER:
        return None
    held: str | None = cast(pa.array([value]), Column(""), replace(column, nullable=True)).values[0].as_py()
    return held


def read_scope(table: TableInfo, scope: Mapping[str, str]) -> dict[str, str]:
    """Return a definition's `scope`, with names and values as the table stores them."""
    found = {}
    for name, value in scope.items():
        if not (column := find_column(table, name)) or column.name in table.computed:
            raise StepError(
                "missing_column",
                f"`scope` names the column {name}, and {table.name} has none that can be written. "
                "Add the column, and fill it in the rows that are there.",
            )
        if (held := read_value(column, value)) is None:
            raise StepError(
                "bad_scope",
                f"The value of {name} in `scope` does not suit its column, of type {column.native_type}. "
                "A scope's columns hold text, whole numbers, dates or UUIDs.",
            )
        found[column.name] = held
    return found


def match_any(values: Mapping[str, Sequence[str]], prefix: str) -> Condition:
    """Match rows that have a listed value in every column. `prefix` starts the parameters' names."""
    parts: list[str] = []
    bound: dict[str, str] = {}
    for column, listed in values.items():
        names = {f"{prefix}{len(bound) + place}": value for place, value in enumerate(listed)}
        parts.append(f"{quote(column)} IN ({', '.join(f':{name}' for name in names)})")
        bound |= names
    return Condition(" AND ".join(parts), bound) if parts else ALL_ROWS


def match_scope(scope: Mapping[str, str]) -> Condition:
    return match_any({name: [value] for name, value in scope.items()}, "scope")
