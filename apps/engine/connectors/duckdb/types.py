"""Maps between DuckDB's types and columns."""

import re
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.duckdb import sandbox
from apps.engine.connectors.sql import nested
from apps.engine.connectors.sql.nested import Nested
from apps.engine.connectors.tables import quote
from apps.engine.values.arrays import keep, patch, positions
from apps.engine.values.casts import Cast
from apps.engine.values.rules import Problem
from apps.engine.values.typed import from_arrow, to_arrow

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
TYPE_NAMES = {kind: name for name, (kind, _) in TYPES.items()} | {Kind.TIMESTAMP: "TIMESTAMP"}
# These hold less than their columns' kinds and sizes say.
NARROW = frozenset(
    ["TINYINT", "UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT", "HUGEINT", "UHUGEINT", "TIMESTAMP_NS"]
)
_IS_KEPT = "replace(CAST(typed AS VARCHAR), ', ', ',') IS NOT DISTINCT FROM replace(given, ', ', ',')"


def read_type(name: str, native: str, *, nullable: bool = True) -> Column:
    kind, details = TYPES.get(native, (Kind.OTHER, {}))
    if sizes := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", native):
        kind, details = Kind.DECIMAL, {"precision": int(sizes[1]), "scale": int(sizes[2])}
    elif native.endswith("]"):
        details = {"element": read_type("", native.rpartition("[")[0])}
    return Column(name, kind, nullable, system="duckdb", native_type=native, **details)


@lru_cache(maxsize=256)
def read_shape(native: str) -> Nested | None:
    """Return the shape of a list, map or struct type, or None for any other."""
    if not native.endswith("]") and not native.startswith(("STRUCT(", "TUPLE(", "MAP(")):
        return None
    with sandbox.connect() as connection:
        try:
            shape = _read_part(connection.sqltype(native))
        except duckdb.Error:
            return None  # it names a type that only its own file knows
    return shape if isinstance(shape, Nested) else None


def _read_part(declared: Any) -> Nested | Column:
    match declared.id:
        case "list" | "array":
            parts = dict(declared.children)
            return Nested("list", [_read_part(parts["child"])], size=parts.get("size"))
        case "map" | "struct" | "tuple" if declared.children:
            names = [name for name, _ in declared.children if name and declared.id == "struct"]
            form: Any = "map" if declared.id == "map" else "struct" if names else "tuple"
            return Nested(form, [_read_part(part) for _, part in declared.children], names)
    return read_type("", str(declared))


def as_read(column: Column) -> Column:
    return replace(column, kind=Kind.JSON) if read_shape(column.native_type) else column


def render_type(column: Column) -> str:
    if column.system == "duckdb" and as_read(read_type("", column.native_type)).kind is as_read(column).kind:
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
        case Kind.TIMESTAMP if scale > 6:
            return "TIMESTAMP_NS"
        case Kind.TIME | Kind.TIMESTAMPTZ if scale > 6 and not column.fits_microseconds:
            return "VARCHAR"
        case _:
            return TYPE_NAMES.get(column.kind, "VARCHAR")


def _find_shape(column: Column) -> Nested | Column:
    return (column.kind is Kind.JSON and read_shape(column.native_type)) or column


def render_read(column: Column) -> str:
    """Return SQL for a value that `to_text` can format canonically."""
    return _render(f"source.{quote(column.name)}", _find_shape(column))


def _render(value: str, shape: Nested | Column, depth: int = 0) -> str:
    if isinstance(shape, Column):
        typed = shape.kind in (Kind.FLOAT, Kind.BOOLEAN, Kind.BINARY)
        if typed or (shape.kind is Kind.DECIMAL and shape.native_type not in NARROW):
            return value
        return f"CAST({value} AS VARCHAR)"
    if shape.form in ("list", "map"):
        item = f"towpath_item_{depth}"
        part = shape.parts[0] if shape.form == "list" else Nested("struct", shape.parts)
        items = value if shape.form == "list" else f"map_entries({value})"
        return f"list_transform({items}, lambda {item}: {_render(item, part, depth + 1)})"
    fields = (
        f"f{place} := {_render(f'struct_extract_at({value}, {place})', part, depth)}"
        for place, part in enumerate(shape.parts, 1)
    )
    return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({', '.join(fields)}) END"


def to_text(values: pa.Array, column: Column) -> pa.StringArray:
    if isinstance(shape := _find_shape(column), Nested):
        return nested.to_json(values, shape, lambda leaves, _: from_arrow(leaves))
    return from_arrow(values)


def to_wire(values: pa.StringArray, column: Column) -> pa.Array:
    if shape := read_shape(column.native_type):
        return nested.from_json(values, shape, to_wire)
    return to_arrow(values, column) if column.kind in (Kind.BINARY, Kind.FLOAT) else values


def fit_nested(values: pa.StringArray, column: Column, shape: Nested) -> Cast:
    """Check nested values. Each may be JSON, or DuckDB's own text, which is converted to JSON."""
    if problems := nested.find_misfits(values, shape, find_altered):
        failed = pc.is_in(number_rows(0, len(values)), pa.array(list(problems), pa.int64()))
        own = patch(keep(values, failed), failed, partial(_read_own_text, column=column))
        problems = {row: problem for row, problem in problems.items() if not own[row].is_valid}
        problems |= nested.find_misfits(own, shape, find_altered)
        values = pc.if_else(failed, own, values)
    return Cast(values, problems)


def _read_own_text(values: pa.StringArray, column: Column) -> pa.StringArray:
    """Convert DuckDB's own text to JSON, or to null where DuckDB would print the value another way."""
    column = as_read(replace(column, name="typed"))
    return to_text(_evaluate(values, column, f"CASE WHEN {_IS_KEPT} THEN {render_read(column)} END"), column)


def find_altered(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    """Find values that do not read back as they were written, since DuckDB's casts round silently."""
    is_doubtful = column.kind is Kind.OTHER or column.native_type in NARROW
    if not is_doubtful or read_shape(column.native_type):
        return {}
    reason = f"The type {column.native_type} cannot hold the value as it is written."
    return dict.fromkeys(
        positions(_evaluate(values, column, f"NOT ({_IS_KEPT})")), Problem("altered", reason)
    )


def _evaluate(values: pa.StringArray, column: Column, sql: str) -> pa.Array:
    """Evaluate SQL for each text, `given`, and what DuckDB casts it to, `typed`."""
    with sandbox.connect() as connection:
        connection.register("offered", pa.table({"given": values}))
        cast = f"SELECT given, TRY_CAST(given AS {column.native_type}) AS typed FROM offered"
        return (
            connection.sql(f"SELECT {sql} FROM ({cast}) AS source")
            .to_arrow_table()
            .column(0)
            .combine_chunks()
        )


def find_invalid(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    if column.kind not in (Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return {}
    odd = pc.match_substring_regex(values, r"infinity|BC|^\d{5}|^24:").fill_null(False)
    reason = "The value is 24:00, or outside the years 1 to 9999. Read it as text, with a `query`."
    return dict.fromkeys(positions(odd), Problem("out_of_range", reason))
