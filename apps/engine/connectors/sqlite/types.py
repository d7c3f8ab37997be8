"""Maps between SQLite's declared types and columns.

SQLite enforces no type. It does convert values by a column's affinity, which it reads from the type's name.
"""

import re
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.values.arrays import positions
from apps.engine.values.numbers import NUMBER
from apps.engine.values.rules import Problem
from apps.engine.values.typed import to_python

# Any number with this many digits survives being stored as a float.
FLOAT_DIGITS = 15
TYPE_NAMES = {
    Kind.INTEGER: "INTEGER",
    Kind.FLOAT: "REAL",
    Kind.BOOLEAN: "BOOLEAN",
    Kind.DATE: "DATE",
    Kind.TIME: "TIME",
    Kind.TIMESTAMP: "TIMESTAMP",
    Kind.TIMESTAMPTZ: "TIMESTAMPTZ",
    Kind.BINARY: "BLOB",
    Kind.UUID: "UUID",
    # BLOB in the name stops SQLite from converting anything. A decimal is then stored as a number where that
    # is exact, so that SQL compares it as one, and otherwise as text.
    Kind.DECIMAL: "DECIMAL_BLOB",
    # TEXT in the name stops SQLite from turning a JSON number into a float.
    Kind.JSON: "JSON_TEXT",
}
KINDS = {name: kind for kind, name in TYPE_NAMES.items()} | {
    "BOOL": Kind.BOOLEAN,
    "DATETIME": Kind.TIMESTAMP,
    "TIMESTAMP WITH TIME ZONE": Kind.TIMESTAMPTZ,
    "DECIMAL": Kind.DECIMAL,
    "NUMERIC": Kind.DECIMAL,
    "JSON": Kind.JSON,
}
# In the order in which SQLite looks for them.
AFFINITIES = {"INT": "integer", "CHAR|CLOB|TEXT": "text", "BLOB|^$": "none", "REAL|FLOA|DOUB": "real"}
ALTERED = Problem(
    "altered", "SQLite would turn the value into a different number. Declare the column as TEXT to keep it."
)

_SIZES = re.compile(r"\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\)")


def find_affinity(declared: str) -> str:
    return next((name for mark, name in AFFINITIES.items() if re.search(mark, declared.upper())), "numeric")


def read_type(name: str, declared: str, *, nullable: bool = True) -> Column:
    bare = _SIZES.sub("", declared).upper()
    by_affinity = {"integer": Kind.INTEGER, "text": Kind.TEXT, "real": Kind.FLOAT}
    kind = KINDS.get(bare) or by_affinity.get(find_affinity(declared), Kind.OTHER)
    details: dict[str, Any] = {}
    if sizes := _SIZES.search(declared):
        if kind is Kind.TEXT:
            details = {"length": int(sizes[1])}
        elif kind is Kind.DECIMAL:
            details = {"precision": int(sizes[1]), "scale": int(sizes[2] or 0)}
    return Column(name, kind, nullable, system="sqlite", native_type=declared, **details)


def render_type(column: Column) -> str:
    if column.kind is Kind.DECIMAL and column.precision and 0 <= (column.scale or 0) <= column.precision:
        name = "NUMERIC" if column.precision <= FLOAT_DIGITS else TYPE_NAMES[Kind.DECIMAL]
        return f"{name}({column.precision},{column.scale or 0})"
    if column.kind is Kind.TEXT and column.length:
        return f"VARCHAR({column.length})"
    return TYPE_NAMES.get(column.kind, "TEXT")


def _converts_text(column: Column) -> bool:
    loose = column.kind in (Kind.DECIMAL, Kind.JSON, Kind.OTHER, Kind.TEXT)
    return loose and find_affinity(column.native_type) == "numeric"


def _to_number(text: str) -> int | float:
    number = Decimal(text)
    return int(number) if -(2**63) <= number < 2**63 and number == int(number) else float(text)


def _survives(text: str, kind: Kind) -> bool:
    try:
        stored = _to_number(text)
    except ArithmeticError:
        return False
    return Decimal(repr(stored)) == Decimal(text) if kind is Kind.DECIMAL else repr(stored) == text


def find_altered(values: pa.StringArray, column: Column) -> dict[int, Problem]:
    if not _converts_text(column):
        return {}
    if column.kind is Kind.DECIMAL:
        doubtful = pc.greater(pc.binary_length(values), FLOAT_DIGITS)
    else:
        doubtful = pc.match_substring_regex(values, rf"^[\s\v]*{NUMBER}[\s\v]*$")
    doubtful = doubtful.fill_null(False)
    texts = zip(positions(doubtful), values.filter(doubtful).to_pylist(), strict=True)
    return {index: ALTERED for index, text in texts if not _survives(text, column.kind)}


def to_bindings(values: pa.StringArray, column: Column) -> list[Any]:
    if column.kind is Kind.DECIMAL and find_affinity(column.native_type) != "text":
        # SQLite's own reading of a number is sometimes off in the last bit.
        if not pc.any(pc.greater(pc.binary_length(values), FLOAT_DIGITS)).as_py():
            return to_python(values, Column(column.name, Kind.FLOAT))
        return [
            _to_number(text) if text and _survives(text, column.kind) else text for text in values.to_pylist()
        ]
    if column.kind is Kind.TIMESTAMPTZ:
        # SQLite's date functions do not understand a bare +00.
        values = pc.binary_join_element_wise(values, ":00", "")
    if column.kind is Kind.BOOLEAN:
        return to_python(pc.if_else(pc.equal(values, "t"), "1", "0"), Column(column.name, Kind.INTEGER))
    return to_python(values, column)
