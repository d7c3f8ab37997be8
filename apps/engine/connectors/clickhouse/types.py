"""Maps between ClickHouse's types and columns, and checks values, which the server would wrap or clamp."""

import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.sql import nested
from apps.engine.connectors.sql.nested import Nested
from apps.engine.errors import StepError
from apps.engine.values.arrays import positions
from apps.engine.values.rules import Problem
from apps.engine.values.typed import to_arrow

# Every ClickHouse time has a zone. This comment on a column says that its source's had none.
NO_ZONE = "no time zone"
MAX_PRECISION = 76
UNSIZED_DECIMAL = "Decimal(38, 9)"
KINDS = {"String": Kind.TEXT, "Bool": Kind.BOOLEAN, "UUID": Kind.UUID, "Date": Kind.DATE, "Date32": Kind.DATE}
TYPE_NAMES = {kind: name for name, kind in KINDS.items()}
# The first day that each type holds, and the first that it does not hold in full.
DAYS = {
    "Date": ("1970-01-01", "2149-06-07"),
    "Date32": ("1900-01-01", "2300-01-01"),
    "DateTime": ("1970-01-01", "2106-02-07"),
    "DateTime64": ("1900-01-01", "2300-01-01"),
}
NANOSECONDS_END = "2262-04-11"
_INTEGER = re.compile(r"(U?)Int(\d+)")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|[(),]""")
_FIELD = re.compile(r"(?:`((?:[^`\\]|\\.)*)`|(\w+))\s+(\w.*)", re.DOTALL)


def quote(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '""') + '"'


def _find_range(native: str) -> range | None:
    if not (found := _INTEGER.fullmatch(native)):
        return None
    size = 2 ** int(found[2])
    return range(size) if found[1] else range(-size // 2, size // 2)


def read_type(name: str, declared: str, comment: str = "") -> Column:
    native, nullable = declared, False
    while wrapped := re.fullmatch(r"(Nullable|LowCardinality)\((.*)\)", native):
        native, nullable = wrapped[2], nullable or wrapped[1] == "Nullable"
    family, sizes = native.partition("(")[0], [int(size) for size in re.findall(r"[( ](\d+)", native)]
    kind = KINDS.get(native, Kind.OTHER)
    details: dict[str, Any] = {}
    if held := _find_range(native):
        bits = next((bits for bits in (16, 32, 64) if held.stop <= 2 ** (bits - 1)), None)
        kind = Kind.INTEGER if bits else Kind.DECIMAL
        details = {"bits": bits} if bits else {"precision": len(str(held.stop)), "scale": 0}
    elif family in ("Float32", "Float64"):
        kind, details = Kind.FLOAT, {"bits": int(family[-2:])}
    elif family == "Decimal":
        kind, details = Kind.DECIMAL, {"precision": sizes[0], "scale": sizes[1]}
    elif family in ("DateTime", "DateTime64"):
        kind = Kind.TIMESTAMP if comment == NO_ZONE else Kind.TIMESTAMPTZ
        details = {"scale": sizes[0] if sizes else 0}
    elif family in ("FixedString", "Enum8", "Enum16"):
        kind = Kind.TEXT
    elif family == "Array":
        details = {"element": read_type("", _parse_type(native)[1][0])}
    return Column(name, kind, nullable, system="clickhouse", native_type=native, **details)


def _parse_type(native: str) -> tuple[str, list[str]]:
    """Return a type's family and its arguments."""
    family, _, rest = native.partition("(")
    arguments, depth, start = [], 0, 0
    for token in _TOKEN.finditer(rest):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0 or (token[0] == "," and not depth):
            arguments.append(rest[start : token.start()].strip())
            start = token.end()
    return family, [*filter(None, arguments)]


def _read_part(native: str) -> Nested | Column:
    return read_shape(native) or read_type("", native)


def read_shape(native: str) -> Nested | None:
    """Return the shape of an array, map or tuple type, or None for any other."""
    family, arguments = _parse_type(native)
    if family in ("Array", "Map"):
        return Nested("list" if family == "Array" else "map", [*map(_read_part, arguments)], nullable=False)
    if family not in ("Tuple", "Nested") or not arguments:
        return None
    if fields := [found for found in map(_FIELD.fullmatch, arguments) if found]:
        names = [found[2] or re.sub(r"\\(.)", r"\1", found[1]) for found in fields]
        row = Nested("struct", [_read_part(found[3]) for found in fields], names, nullable=False)
    else:
        row = Nested("tuple", [*map(_read_part, arguments)], nullable=False)
    return row if family == "Tuple" else Nested("list", [row], nullable=False)


def as_read(column: Column) -> Column:
    family, arguments = _parse_type(column.native_type)
    if family == "SimpleAggregateFunction":
        return as_read(read_type(column.name, arguments[1]))
    is_nested = not column.nullable and read_shape(column.native_type)
    return replace(column, kind=Kind.JSON) if is_nested else column


def _keeps_shape(column: Column) -> bool:
    """Return whether a new column gets the source's own nested type."""
    shape = (
        read_shape(column.native_type) if (column.system, column.kind) == ("clickhouse", Kind.JSON) else None
    )
    can_load = shape and all(leaf.kind is not Kind.OTHER for leaf in shape.list_leaves())
    return bool(can_load) and not column.native_type.startswith("Nested")


def render_type(column: Column) -> str:
    if _keeps_shape(column):
        return column.native_type
    scale = column.scale or 0
    match column.kind:
        case Kind.INTEGER:
            return f"Int{next((bits for bits in (16, 32) if column.bits <= bits), 64)}"
        case Kind.FLOAT:
            return f"Float{column.bits}"
        case Kind.DECIMAL if column.precision is None:
            return UNSIZED_DECIMAL
        case Kind.DECIMAL if 0 <= scale <= (column.precision or 0) <= MAX_PRECISION:
            return f"Decimal({column.precision}, {scale})"
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return f"DateTime64({9 if scale > 6 else 6}, 'UTC')"
        case _:
            return TYPE_NAMES.get(column.kind, "String")


def declare(column: Column, *, nullable: bool) -> str:
    rendered = (
        f"Nullable({render_type(column)})" if nullable and not _keeps_shape(column) else render_type(column)
    )
    comment = f" COMMENT '{NO_ZONE}'" if column.kind is Kind.TIMESTAMP else ""
    return f"{quote(column.name)} {rendered}{comment}"


def find_altered(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    native = column.native_type
    family, reason = native.partition("(")[0], f"The value does not fit the type {native}."
    if shape := read_shape(native):
        return nested.find_misfits(
            values, shape, lambda texts, leaf: find_altered(texts, replace(leaf, name=column.name))
        )
    if column.kind is Kind.OTHER:
        raise StepError(
            "unsupported_type",
            f"Column {column.name} has the type {native}, whose values cannot be checked before ClickHouse "
            "takes them. Load a String column and derive this one from it, or name it in `exclude`.",
        )
    if family in DAYS:
        first, end = DAYS[family]
        end = NANOSECONDS_END if (column.scale or 0) > 6 else end
        bad = pc.or_(pc.less(values, first), pc.greater_equal(values, end))
        reason = f"The type {native} holds only days from {first} and before {end}."
    elif (held := _find_range(native)) and native not in ("Int16", "Int32", "Int64"):
        bad = pa.array([text is not None and int(text) not in held for text in values.to_pylist()], "bool")
    elif family == "FixedString":
        # A shorter value would be padded with NUL characters.
        bad = pc.not_equal(pc.binary_length(values), int(native[len(family) + 1 : -1]))
    elif family.startswith("Enum"):
        labels = [re.sub(r"\\(['\\])", r"\1", text) for text in re.findall(r"'((?:[^'\\]|\\.)*)'", native)]
        bad = pc.and_not(values.is_valid(), pc.is_in(values, pa.array(labels)))
    else:
        return {}
    return dict.fromkeys(positions(bad.fill_null(False)), Problem("out_of_range", reason))


def to_wire(values: pa.StringArray, column: Column) -> pa.Array:
    """Convert values to Arrow types wherever the server's parsing is inexact or depends on its time zone."""
    if shape := read_shape(column.native_type):
        return nested.from_json(values, shape, to_wire)
    if column.kind is Kind.DECIMAL and _INTEGER.fullmatch(column.native_type):
        return values
    typed = to_arrow(values, column)
    return typed.cast(pa.timestamp(typed.type.unit, "UTC")) if column.kind is Kind.TIMESTAMP else typed
