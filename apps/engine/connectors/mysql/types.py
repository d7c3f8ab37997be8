"""Maps between MySQL's types and columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pymysql.constants import FIELD_TYPE, FLAG

from apps.engine.columns import Column, Kind

BITS = {"tinyint": 8, "smallint": 16, "mediumint": 32, "int": 32, "bigint": 64, "year": 16}
SHAPES = "geometry point linestring polygon multipoint multilinestring multipolygon geometrycollection"
KINDS = {
    **dict.fromkeys(("char", "varchar", "tinytext", "text", "mediumtext", "longtext"), Kind.TEXT),
    **dict.fromkeys(("enum", "set"), Kind.TEXT),
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"), Kind.BINARY),
    **dict.fromkeys((*SHAPES.split(), "geomcollection"), Kind.BINARY),
    "date": Kind.DATE,
    "datetime": Kind.TIMESTAMP,
    "timestamp": Kind.TIMESTAMPTZ,
    "json": Kind.JSON,
    "vector": Kind.JSON,
    "uuid": Kind.UUID,
}
FIELDS = {
    FIELD_TYPE.TINY: "tinyint",
    FIELD_TYPE.SHORT: "smallint",
    FIELD_TYPE.INT24: "mediumint",
    FIELD_TYPE.LONG: "int",
    FIELD_TYPE.LONGLONG: "bigint",
    FIELD_TYPE.YEAR: "year",
    FIELD_TYPE.FLOAT: "float",
    FIELD_TYPE.DOUBLE: "double",
    FIELD_TYPE.DATE: "date",
    FIELD_TYPE.JSON: "json",
    242: "vector",
    FIELD_TYPE.NULL: "longtext",
    FIELD_TYPE.BIT: "bit({length})",
    FIELD_TYPE.TIME: "time({scale})",
    FIELD_TYPE.DATETIME: "datetime({scale})",
    FIELD_TYPE.TIMESTAMP: "timestamp({scale})",
}
# BOOLEAN is only another name for it, so it holds any small number. As a target it takes true and false too.
FLAG_TYPE = "tinyint(1)"
BINARY_CHARSET = 63
# A server may insist on a primary key, even in a temporary table. A table that has none gets this one.
ROW_ID = "towpath_row_id"
ROW_ID_KEY = f"{ROW_ID} bigint NOT NULL AUTO_INCREMENT PRIMARY KEY"
MAX_PRECISION, MAX_SCALE = 65, 30
MAX_NAME = 64
# InnoDB indexes 3,072 bytes and a row has room for 65,535, at four to a character.
KEY_BYTES, ROW_CHARACTERS = 3072, 12_000
# Short columns must all fit in half a page, while long ones can move out of it.
SHORT_CHARACTERS, PAGE_CHARACTERS = 64, 1_000

_TYPE = re.compile(r"(\w*)(?:\((\d+)(?:,(\d+))?\))?")
_PORTABLE = re.compile(r"((tiny|small|medium|big)?int|bit|year|time)(\(\d+\))?( unsigned)?")


def parse_type(native_type: str) -> tuple[str, int | None, int | None]:
    found = _TYPE.match(native_type)
    assert found
    return found[1], int(found[2]) if found[2] else None, int(found[3]) if found[3] else None


def read_type(name: str, native_type: str, *, nullable: bool = True) -> Column:
    """Return the column for a type as information_schema writes it."""
    base, size, scale = parse_type(native_type)
    column = Column(name, KINDS.get(base, Kind.OTHER), nullable, system="mysql", native_type=native_type)
    unsigned = "unsigned" in native_type
    if native_type == FLAG_TYPE:
        return column
    if (base == "bigint" and unsigned) or (base, size) == ("bit", 64):
        return replace(column, kind=Kind.DECIMAL, precision=20, scale=0)
    if base in BITS:
        return replace(column, kind=Kind.INTEGER, bits=BITS[base] * (1 + unsigned))
    if base == "bit":
        return replace(column, kind=Kind.BOOLEAN if size == 1 else Kind.INTEGER)
    if base == "decimal":
        return replace(column, kind=Kind.DECIMAL, precision=size, scale=scale or 0)
    if base in ("float", "double"):
        return replace(column, kind=Kind.FLOAT, bits=32 if base == "float" else 64)
    if base in ("time", "datetime", "timestamp"):
        return replace(column, scale=size or 0)
    return replace(column, length=size)


def read_field(field: Any) -> Column:
    """Return the column for a field of a query's result."""
    unsigned = field.flags & FLAG.UNSIGNED
    if field.type_code in (FIELD_TYPE.DECIMAL, FIELD_TYPE.NEWDECIMAL):
        digits = field.length - bool(field.scale) - (not unsigned)
        native = f"decimal({max(digits, field.scale, 1)},{field.scale})"
    elif field.type_code in FIELDS:
        native = FIELDS[field.type_code].format(length=field.length, scale=min(field.scale, 6))
        native += " unsigned" if unsigned and native.endswith("int") else ""
    else:
        native = "longblob" if field.charsetnr == BINARY_CHARSET else "longtext"
    return read_type(field.name, native)


def render_type(column: Column, *, mariadb: bool) -> str:
    if column.system == "mysql" and _PORTABLE.fullmatch(column.native_type):
        return column.native_type
    is_coarse = (column.scale or 0) <= 6 or column.fits_microseconds
    match column.kind:
        case Kind.INTEGER:
            return "smallint" if column.bits <= 16 else "int" if column.bits <= 32 else "bigint"
        case Kind.FLOAT:
            return "float" if column.bits == 32 else "double"
        case Kind.DECIMAL if column.precision is None:
            return f"decimal({MAX_PRECISION},{MAX_SCALE if column.scale is None else min(column.scale, 30)})"
        case Kind.DECIMAL if column.precision and column.precision <= MAX_PRECISION:
            if 0 <= (scale := column.scale or 0) <= min(MAX_SCALE, column.precision):
                return f"decimal({column.precision},{scale})"
        case Kind.BOOLEAN:
            return FLAG_TYPE
        case Kind.DATE:
            return "date"
        case Kind.TIME if is_coarse:
            return "time(6)"
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if is_coarse:
            # TIMESTAMP holds only the years 1970 to 2038.
            return "datetime(6)"
        case Kind.UUID:
            return "char(36)"
        case Kind.BINARY:
            return "longblob"
        case Kind.JSON if mariadb:
            # MySQL's own JSON would round numbers.
            return "json"
        case Kind.TEXT if column.length and column.length <= ROW_CHARACTERS:
            return f"varchar({column.length})"
    return "longtext"


def render_types(columns: Sequence[Column], key: Sequence[str], *, mariadb: bool) -> dict[str, str]:
    """Return each column's type, such that the key can be indexed and a row fits."""
    rendered = {column.name: render_type(column, mariadb=mariadb) for column in columns}
    lengths = {name: parse_type(text)[1] or 0 for name, text in rendered.items() if "varchar" in text}
    short = sum(length for length in lengths.values() if length < SHORT_CHARACTERS)
    if sum(lengths.values()) > ROW_CHARACTERS or short > PAGE_CHARACTERS:
        rendered |= {name: "longtext" for name in lengths if name not in key}
    wide = [name for name in key if name in lengths or rendered[name] in ("longtext", "longblob", "json")]
    for name in wide:
        room = (KEY_BYTES - 144 * (len(key) - len(wide))) // len(wide)
        is_binary = rendered[name] == "longblob"
        length = min(lengths.get(name, room), room // 4)
        rendered[name] = f"varbinary({room})" if is_binary else f"varchar({length})"
    return rendered
