"""Between DuckDB's types and columns."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import quote
from apps.engine.connectors.duckdb import sandbox
from apps.engine.values.arrays import positions
from apps.engine.values.rules import Problem
from apps.engine.values.typed import to_arrow

MAX_PRECISION = 38
# A decimal must have a size here. A value that this one would round is rejected.
UNSIZED_DECIMAL = "DECIMAL(38,9)"
TYPES: dict[str, tuple[Kind, dict[str, Any]]] = {
    "TINYINT": (Kind.INTEGER, {"bits": 16}),
    "UTINYINT": (Kind.INTEGER, {"bits": 16}),
    "SMALLINT": (Kind.INTEGER, {"bits": 16}),
    "USMALLINT": (Kind.INTEGER, {"bits": 32}),
    "INTEGER": (Kind.INTEGER, {"bits": 32}),
    "UINTEGER": (Kind.INTEGER, {}),
    "BIGINT": (Kind.INTEGER, {}),
    "UBIGINT": (Kind.DECIMAL, {"precision": 20, "scale": 0}),
    "HUGEINT": (Kind.DECIMAL, {"precision": 39, "scale": 0}),
    "UHUGEINT": (Kind.DECIMAL, {"precision": 39, "scale": 0}),
    "FLOAT": (Kind.FLOAT, {"bits": 32}),
    "DOUBLE": (Kind.FLOAT, {}),
    "BOOLEAN": (Kind.BOOLEAN, {}),
    "VARCHAR": (Kind.TEXT, {}),
    "DATE": (Kind.DATE, {}),
    "TIME": (Kind.TIME, {"scale": 6}),
    "TIMESTAMP_S": (Kind.TIMESTAMP, {"scale": 0}),
    "TIMESTAMP_MS": (Kind.TIMESTAMP, {"scale": 3}),
    "TIMESTAMP": (Kind.TIMESTAMP, {"scale": 6}),
    "TIMESTAMP_NS": (Kind.TIMESTAMP, {"scale": 9}),
    "TIMESTAMP WITH TIME ZONE": (Kind.TIMESTAMPTZ, {"scale": 6}),
    "BLOB": (Kind.BINARY, {}),
    "JSON": (Kind.JSON, {}),
    "UUID": (Kind.UUID, {}),
}
SPELLINGS = {kind: name for name, (kind, _) in TYPES.items()} | {Kind.TIMESTAMP: "TIMESTAMP"}
# These hold less than their columns' kinds and sizes say.
NARROW = frozenset(
    ["TINYINT", "UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT", "HUGEINT", "UHUGEINT", "TIMESTAMP_NS"]
)


def read_type(name: str, native: str, *, nullable: bool = True) -> Column:
    kind, details = TYPES.get(native, (Kind.OTHER, {}))
    if sizes := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", native):
        kind, details = Kind.DECIMAL, {"precision": int(sizes[1]), "scale": int(sizes[2])}
    return Column(name, kind, nullable, system="duckdb", native_type=native, **details)


def spell_type(column: Column) -> str:
    if column.system == "duckdb" and read_type("", column.native_type).kind is column.kind:
        return column.native_type or "VARCHAR"
    scale = column.scale or 0
    match column.kind:
        case Kind.INTEGER if column.bits <= 32:
            return "SMALLINT" if column.bits <= 16 else "INTEGER"
        case Kind.FLOAT if column.bits == 32:
            return "FLOAT"
        case Kind.DECIMAL if column.precision is None:
            return UNSIZED_DECIMAL
        case Kind.DECIMAL:
            fits = 0 <= scale <= (column.precision or 0) <= MAX_PRECISION
            return f"DECIMAL({column.precision},{scale})" if fits else "VARCHAR"
        case Kind.TIME | Kind.TIMESTAMP | Kind.TIMESTAMPTZ if scale > 6:
            return "TIMESTAMP_NS" if column.kind is Kind.TIMESTAMP else "VARCHAR"
        case _:
            return SPELLINGS.get(column.kind, "VARCHAR")


def spell_reading(column: Column) -> str:
    """SQL that gives a value which `from_arrow` spells canonically."""
    name = quote(column.name)
    typed = column.kind in (Kind.FLOAT, Kind.BOOLEAN, Kind.BINARY)
    if typed or (column.kind is Kind.DECIMAL and column.native_type not in NARROW):
        return name
    return f"CAST({name} AS VARCHAR)"


def to_wire(values: pa.StringArray, column: Column) -> pa.Array:
    return to_arrow(values, column) if column.kind in (Kind.BINARY, Kind.FLOAT) else values


def find_altered(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    """DuckDB's casts round without a word, so a doubtful value must read back as it was written."""
    if column.kind is not Kind.OTHER and column.native_type not in NARROW:
        return {}
    with sandbox.connect() as connection:
        connection.register("offered", pa.table({"v": values}))
        back = f"CAST(TRY_CAST(v AS {column.native_type}) AS VARCHAR)"
        sql = (
            f"SELECT v IS NOT NULL AND replace({back}, ', ', ',') IS DISTINCT FROM replace(v, ', ', ',') "
            "FROM offered"
        )
        altered = connection.sql(sql).to_arrow_table().column(0).combine_chunks()
    reason = f"The type {column.native_type} cannot hold the value as it is written."
    return dict.fromkeys(positions(altered), Problem("altered", reason))


def find_odd(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    if column.kind not in (Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return {}
    odd = pc.match_substring_regex(values, r"infinity|BC|^\d{5}|^24:").fill_null(False)
    reason = "The value is 24:00, or outside the years 1 to 9999. Read it as text, with a `query`."
    return dict.fromkeys(positions(odd), Problem("out_of_range", reason))
