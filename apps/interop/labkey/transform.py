"""Convert a copy's filters, columns and constants. Values and names only ever become quoted text."""

import re
from typing import Any

from apps.interop.labkey.etl_xml import Findings, XmlElement

COMPARISONS = {"eq": "=", "neq": "<>", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
BLANKS = {"isblank": "IS NULL", "isnonblank": "IS NOT NULL"}
TYPES = {
    **dict.fromkeys(["", "varchar", "char", "longvarchar"], "text"),
    **dict.fromkeys(["integer", "bigint", "smallint", "tinyint"], "integer"),
    **dict.fromkeys(["double", "real"], "float"),
    "guid": "uuid",
    **{name: name for name in ("decimal", "boolean", "date", "time", "timestamp")},
}


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_value(value: str) -> str:
    """Quote a value, split after any $ or colon that could be read as a variable or a parameter."""
    pieces = re.split(r"(?<=\$)(?=[({])|(?<=(?<![:\w]):)(?=\w)", value)
    quoted = " || ".join("'" + piece.replace("'", "''") + "'" for piece in pieces)
    return f"({quoted})" if len(pieces) > 1 else quoted


def take_where(source: XmlElement, findings: Findings) -> str:
    conditions = [_take_condition(one, findings) for one in source.take_list("sourceFilters", "sourceFilter")]
    if conditions:
        findings.notes.append("`where` tells upper from lower case, whatever the database's collation.")
    return " AND ".join(filter(None, conditions))


def _take_condition(part: XmlElement, findings: Findings) -> str:
    name, operator, value = part.take("column"), part.take("operator").lower(), part.take_exactly("value")
    column, shown = quote_name(name), f"`{name} {operator} {value or ''}`"
    if "/" in name:
        findings.problems.append(f"The filter {shown} follows a lookup. Read from a `query` that joins it.")
    elif name and operator in BLANKS:
        return f"{column} {BLANKS[operator]}"
    elif name and value and operator in COMPARISONS:
        return f"{column} {COMPARISONS[operator]} {quote_value(value)}"
    elif name and value and operator == "neqornull":
        return f"{column} IS DISTINCT FROM {quote_value(value)}"
    elif name and value and operator == "in" and all(values := [one.strip() for one in value.split(";")]):
        return f"{column} IN ({', '.join(map(quote_value, values))})"
    else:
        findings.problems.append(f"The filter {shown} was not converted. Add it to `where`.")
    return ""


def take_columns(source: XmlElement, findings: Findings) -> list[str]:
    columns = [one.take_text() for one in source.take_list("sourceColumns", "column")]
    findings.problems += (
        f"The column `{name}` follows a lookup. Read from a `query` that joins it."
        for name in columns
        if "/" in name
    )
    return columns


def take_renames(destination: XmlElement, findings: Findings) -> dict[str, Any]:
    rename: dict[str, str] = {}
    compute: dict[str, str] = {}
    seen = set()
    for column in destination.take_list("columnTransforms", "column"):
        old, new, code = column.take("source"), column.take("target"), column.take("transformClass")
        if code:
            findings.problems.append(
                f"The Java class {code} makes the column `{new or old}` from `{old}`. "
                "Do its work in `compute` or in a `query`."
            )
        elif not old:
            findings.problems.append(f"The column `{new}` has no source. Add it to `rename` or `constants`.")
        elif old.lower() in seen:
            compute[new or old] = quote_name(old)
        else:
            seen.add(old.lower())
            if new and new.lower() != old.lower():
                rename[old] = new
    return {"rename": rename, "compute": compute}


def take_constants(owner: XmlElement, findings: Findings) -> dict[str, tuple[str, str | None, str]]:
    """Return each constant's name, value and type, by its name in lower case."""
    constants = {}
    for column in owner.take_list("constants", "column"):
        name, kind = column.take("name"), column.take("type")
        if kind.lower() not in TYPES:
            findings.problems.append(f"The constant `{name}` has the type {kind}. Give it one in `cast`.")
        constants[name.lower()] = (name, column.take_exactly("value"), TYPES.get(kind.lower(), "text"))
    return constants
