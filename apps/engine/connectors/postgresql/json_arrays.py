"""Converts JSON arrays, which is how lists travel, to the text of PostgreSQL's arrays."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from apps.engine.columns import Kind, fold_name
from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.postgresql import catalog, types
from apps.engine.connectors.postgresql.literals import quote_value
from apps.engine.connectors.sql.nested import DECODER, dump
from apps.engine.values.casts import Cast, Fit, Problem
from apps.engine.values.rules import CastError

# The server's own text starts with a bracket only to give bounds, as in [0:1]={a,b}.
_JSON_ARRAY = re.compile(r"\s*+\[(?![-+\d\s:\[\]]*+=)")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

# Formats a JSON value that is not null, for one type.
Formatter = Callable[[Any], str]


def plan_fit(database: SqlSource, native: str) -> Fit:
    return partial(_convert, _plan(database, native))


def _convert(formatter: Formatter, values: pa.StringArray) -> Cast:
    texts: list[str | None] = values.to_pylist()
    problems = {}
    for row, text in enumerate(texts):
        if not text or not _JSON_ARRAY.match(text):
            continue
        texts[row] = None
        try:
            formatted = formatter(DECODER.decode(text))
        except CastError as misfit:
            problems[row] = misfit.problem
        except (ValueError, RecursionError):
            problems[row] = Problem(
                "invalid_json", "The value starts as a JSON array, but is not valid JSON."
            )
        else:
            if "\\u" in text and _UNSTORABLE.search(formatted):
                reason = "The list holds a NUL or half a character, which PostgreSQL cannot store."
                problems[row] = Problem("nul_character", reason)
            else:
                texts[row] = formatted
    return Cast(pa.array(texts, pa.string()), problems)


def _plan(database: SqlSource, native: str) -> Formatter:
    column = types.read_type("", native)
    if element := column.element:
        separator = ";" if element.native_type == "box" else ","
        return partial(_format_array, _plan(database, element.native_type), separator)
    if column.kind is not Kind.OTHER:
        return {Kind.JSON: dump, Kind.INTEGER: _format_integer}.get(column.kind, _format_plain)
    family, parts = catalog.describe_type(database, native)
    if family == "composite":
        return partial(_format_composite, {name: _plan(database, part) for name, part in parts.items()})
    return _plan(database, parts[""]) if family == "domain" else _format_plain


def _format_plain(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)


def _format_integer(value: Any) -> str:
    text = _format_plain(value)
    return re.sub(r"(?<=\d)\.0*$", "", text) if "." in text else text


def _format_array(formatter: Formatter, separator: str, value: Any) -> str:
    if not isinstance(value, list):
        return _format_plain(value)
    # Where the elements may be lists themselves, an inner list is no further dimension.
    holds_lists = formatter is dump or getattr(formatter, "func", None) is _format_array
    if not holds_lists and any(isinstance(item, list) for item in value):
        if len(set(map(_measure, value))) > 1 or not value[0]:
            reason = "The list holds lists that are empty or differ in length, which an array cannot."
            raise CastError("uneven_list", reason)
        items = (_format_array(formatter, separator, item) for item in value)
    else:
        items = ("NULL" if item is None else quote_value(formatter(item)) for item in value)
    return "{" + separator.join(items) + "}"


def _measure(value: Any) -> tuple[int, ...]:
    """Return the length of each dimension, going by its first item."""
    return (len(value), *_measure(next(iter(value), None))) if isinstance(value, list) else ()


def _format_composite(fields: Mapping[str, Formatter], value: Any) -> str:
    if not isinstance(value, tuple):
        return _format_plain(value)
    folded = {fold_name(name): name for name in fields}
    given = {key if key in fields else folded.get(fold_name(key)): item for key, item in value}
    if None in given or len(given) < len(value):
        raise CastError("unknown_field", "An object in the list has a key that the type has no field for.")
    texts = ("" if given.get(name) is None else quote_value(fields[name](given[name])) for name in fields)
    return f"({','.join(texts)})"
