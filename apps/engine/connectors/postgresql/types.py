"""Maps between PostgreSQL's types and columns."""

import re
from dataclasses import replace
from typing import Any

from apps.engine.columns import Column, Kind

KINDS = {
    "smallint": Kind.INTEGER,
    "integer": Kind.INTEGER,
    "bigint": Kind.INTEGER,
    "numeric": Kind.DECIMAL,
    "real": Kind.FLOAT,
    "double precision": Kind.FLOAT,
    "boolean": Kind.BOOLEAN,
    "text": Kind.TEXT,
    "character varying": Kind.TEXT,
    "character": Kind.TEXT,
    "bpchar": Kind.TEXT,
    "date": Kind.DATE,
    "time without time zone": Kind.TIME,
    "timestamp without time zone": Kind.TIMESTAMP,
    "timestamp with time zone": Kind.TIMESTAMPTZ,
    "bytea": Kind.BINARY,
    "json": Kind.JSON,
    "jsonb": Kind.JSON,
    "uuid": Kind.UUID,
}
BITS = {"smallint": 16, "integer": 32, "real": 32}
TYPE_NAMES = {kind: name for name, kind in KINDS.items()} | {Kind.TEXT: "text", Kind.OTHER: "text"}
MAX_PRECISION = 1000
MAX_LENGTH = 10_485_760

_SIZES = re.compile(r"\((\d+)(?:,(-?\d+))?\)")


def strip_sizes(native_type: str) -> str:
    return _SIZES.sub("", native_type)


def read_type(name: str, native_type: str, *, nullable: bool = True) -> Column:
    """Return the column for a type as `format_type` writes it."""
    bare = strip_sizes(native_type)
    kind = KINDS.get(bare, Kind.OTHER)
    details: dict[str, Any] = {"bits": BITS.get(bare, 64)}
    if native_type.endswith("[]"):
        details["element"] = read_type(name, native_type.removesuffix("[]"))
    elif sizes := _SIZES.search(native_type):
        if kind is Kind.TEXT:
            details["length"] = int(sizes[1])
        elif kind is Kind.DECIMAL:
            details |= {"precision": int(sizes[1]), "scale": int(sizes[2] or 0)}
        elif kind is not Kind.OTHER:
            details["scale"] = int(sizes[1])
    return Column(name, kind, nullable, system="postgresql", native_type=native_type, **details)


def plan_conversion(column: Column, wanted: Column | None) -> tuple[str, Column] | None:
    """Plan a conversion on the server, where a type's own text would not suit the target column.

    Return SQL with {} for the value, and the resulting column.
    """
    if wanted is None:
        return None
    sql, given, held = "{}", column, wanted.element or wanted
    takes_json = wanted.kind is Kind.JSON or (wanted.element and wanted.system != column.system)
    is_amount = held.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT) or held.native_type == "money"
    if column.native_type in ("money", "money[]") and (is_amount or takes_json):
        # The text of money has the marks and the currency of the server's locale.
        native = column.native_type.replace("money", "numeric")
        sql, given = f"{{}}::{native}", read_type(column.name, native, nullable=column.nullable)
    if given.element and takes_json:
        sql, given = f"to_json({sql})", replace(given, kind=Kind.JSON, native_type="json")
    return None if given is column else (sql, given)


def render_type(column: Column) -> str:
    match column.kind:
        case Kind.INTEGER if column.bits <= 32:
            return "smallint" if column.bits <= 16 else "integer"
        case Kind.FLOAT if column.bits == 32:
            return "real"
        case Kind.DECIMAL if column.precision and column.precision <= MAX_PRECISION:
            return f"numeric({column.precision},{column.scale or 0})"
        case Kind.TEXT if column.length and column.length <= MAX_LENGTH:
            return f"varchar({column.length})"
        case Kind.TIME | Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (
            column.scale or 0
        ) > 6 and not column.fits_microseconds:
            # PostgreSQL's own types stop at microseconds.
            return "text"
        case _:
            return TYPE_NAMES[column.kind]
