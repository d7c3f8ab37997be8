"""Maps a dialect's types and a driver's values to columns, and formats those values as text."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from apps.engine.columns import Column, Kind

SYSTEM = "sqlalchemy"
# The first that fits counts. Oracle's NUMBER is both a Numeric and an Integer.
DECLARED: Sequence[tuple[Any, Kind]] = (
    (sa.Boolean, Kind.BOOLEAN),
    (sa.Float, Kind.FLOAT),
    (sa.Numeric, Kind.DECIMAL),
    (sa.Integer, Kind.INTEGER),
    (sa.LargeBinary | sa.BINARY | sa.VARBINARY, Kind.BINARY),
    (sa.DateTime, Kind.TIMESTAMP),
    (sa.Date, Kind.DATE),
    (sa.Time, Kind.TIME),
    (sa.Uuid, Kind.UUID),
    (sa.JSON, Kind.JSON),
    (sa.String, Kind.TEXT),
)
GIVEN: Sequence[tuple[Any, Kind]] = (
    (bool, Kind.BOOLEAN),
    (int, Kind.INTEGER),
    (float, Kind.FLOAT),
    (Decimal, Kind.DECIMAL),
    (datetime, Kind.TIMESTAMP),
    (date, Kind.DATE),
    (time, Kind.TIME),
    (UUID, Kind.UUID),
    (bytes | bytearray | memoryview, Kind.BINARY),
)


def read_declared(declared: Any) -> Column | None:
    """Return an unnamed column for a declared type, or None where only the values can tell."""
    kind = next((kind for family, kind in DECLARED if isinstance(declared, family)), None)
    column = Column("", kind or Kind.TEXT, system=SYSTEM)
    if kind is Kind.INTEGER and getattr(declared, "unsigned", False):
        return replace(column, kind=Kind.DECIMAL, precision=38, scale=0)
    if kind is Kind.DECIMAL and declared.precision and declared.scale is not None:
        return replace(column, precision=declared.precision, scale=declared.scale)
    if kind is Kind.TIMESTAMP and declared.timezone:
        column = replace(column, kind=Kind.TIMESTAMPTZ)
    if kind in (Kind.TIME, Kind.TIMESTAMP):
        return replace(column, scale=6)
    return column if kind else None


def infer(values: Sequence[Any]) -> Column:
    present = [value for value in values if value is not None]
    kinds = {next((kind for family, kind in GIVEN if isinstance(one, family)), Kind.TEXT) for one in present}
    if kinds == {Kind.INTEGER, Kind.DECIMAL} or (kinds == {Kind.INTEGER} and max(map(abs, present)) >= 2**63):
        kinds = {Kind.DECIMAL}
    kind = kinds.pop() if len(kinds) == 1 else Kind.TEXT
    if kind in (Kind.TIME, Kind.TIMESTAMP):
        if any(value.tzinfo for value in present):
            kind = Kind.TIMESTAMPTZ if kind is Kind.TIMESTAMP else Kind.TEXT
        return Column("", kind, scale=6, system=SYSTEM)
    return Column("", kind, system=SYSTEM, is_untyped=not present)


def format_value(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case bool():
            return "t" if value else "f"
        case Decimal():
            return format(value, "f")
        case bytes() | bytearray() | memoryview():
            return "\\x" + value.hex()
        case timedelta():
            minutes, seconds = divmod(abs(value) // timedelta(seconds=1), 60)
            fraction = f".{abs(value).microseconds:06}".rstrip("0").rstrip(".")
            return f"{'-' * (value.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{fraction}"
        case list() | dict():
            return json.dumps(value, ensure_ascii=False, default=format_value)
    return str(value)
