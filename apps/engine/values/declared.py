"""Parses the type names that a workflow definition can use."""

import re

from apps.engine.columns import Column, Kind

KINDS = {kind.value: kind for kind in Kind if kind is not Kind.OTHER} | {
    "varchar": Kind.TEXT,
    "string": Kind.TEXT,
    "int": Kind.INTEGER,
    "bigint": Kind.INTEGER,
    "numeric": Kind.DECIMAL,
    "double": Kind.FLOAT,
    "bool": Kind.BOOLEAN,
    "datetime": Kind.TIMESTAMP,
}
_DECLARED = re.compile(r"\s*([a-z]+)\s*(?:\(\s*([1-9]\d{0,6})\s*(?:,\s*(\d{1,4})\s*)?\)\s*)?")


def read_declared(name: str, declared: str) -> Column:
    if (found := _DECLARED.fullmatch(declared.lower())) and (kind := KINDS.get(found[1])):
        size, scale = int(found[2] or 0), int(found[3] or 0)
        if not size:
            return Column(name, kind)
        if kind is Kind.TEXT and not found[3]:
            return Column(name, kind, length=size)
        if kind is Kind.DECIMAL and scale <= size:
            return Column(name, kind, precision=size, scale=scale)
    raise ValueError(
        f"`{declared}` is not a type. Use text, text(20), integer, decimal, decimal(12,2), float, boolean, "
        "date, time, timestamp, timestamptz, binary, json or uuid. Inside { }, quote a type that has a comma."
    )
