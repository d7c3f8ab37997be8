"""Fills in the `{{ formula }}` placeholders in a step's text."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from apps.engine.definition.base import Spec
from apps.engine.definition.formulas import evaluate
from apps.engine.errors import StepError

S = TypeVar("S", bound=Spec)
PLACEHOLDER = re.compile(r"\{\{((?:[^{}]){1,1000})\}\}")
MAX_FILLED_LENGTH = 1_000_000
# SQL is never pasted into. Values reach it as bound parameters.
SQL_KEYS = frozenset({"run", "query", "where", "compute"})
TABLE_KEYS = frozenset({"table", "writes", "tables", "except"})
# Under these, the keys are the author's own and mean nothing special.
FREE_KEYS = frozenset(
    {"json", "form", "arguments", "parameters", "headers", "constants", "scope", "rename", "values", "vars"}
)


def dump(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(mode="json", by_alias=True, exclude_unset=True)


def find_formulas(data: Any) -> list[str]:
    found: list[str] = []
    _visit(data, "", lambda text, key: found.extend(PLACEHOLDER.findall(text)))
    return found


def fill(data: Any, variables: Mapping[str, Any], *, in_url: bool = False) -> Any:
    return _visit(data, "", lambda text, key: _fill_text(text, key, variables, in_url))


def fill_spec(spec: S, variables: Mapping[str, Any], *, in_url: bool = False) -> S:
    data = dump(spec)
    if not find_formulas(data):
        return spec
    try:
        return type(spec).model_validate(fill(data, variables, in_url=in_url))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the step"
        cause = first["msg"].removeprefix("Value error, ")
        message = f"With its placeholders filled in, {key} is not valid: {cause}"
        raise StepError("bad_placeholder", message) from None


def list_bound_names(data: Any) -> Iterator[str]:
    """Yield whatever looks like a `:name` parameter in the SQL of a part of a step."""
    if isinstance(data, dict):
        for key, value in data.items():
            if _is_by_table(key, value):
                yield from (name for options in value.values() for name in list_bound_names(options))
            elif key == "children" and isinstance(value, list):
                yield from (name for child in value for name in list_bound_names(child))
            elif key in SQL_KEYS and value:
                yield from re.findall(r"(?<![:\w]):(\w+)", str(value))
            else:
                yield from list_bound_names(value)


def _is_by_table(key: str, value: Any) -> bool:
    """Return whether this is a replicate step's options by table. A table may be named like a key."""
    return key == "tables" and isinstance(value, dict)


def _visit(data: Any, key: str, change: Callable[[str, str], Any]) -> Any:
    # An http step's `query` is a mapping of plain values, not SQL.
    if key == "compute" or (key in SQL_KEYS and isinstance(data, str)):
        return data
    if _is_by_table(key, data):
        return {name: _visit(options, "", change) for name, options in data.items()}
    if isinstance(data, dict):
        is_free = key in FREE_KEYS or key == "query"
        return {name: _visit(value, "values" if is_free else name, change) for name, value in data.items()}
    if isinstance(data, list):
        return [_visit(value, key, change) for value in data]
    return change(data, key) if isinstance(data, str) else data


def _fill_text(text: str, key: str, variables: Mapping[str, Any], in_url: bool) -> Any:
    if whole := PLACEHOLDER.fullmatch(text):
        value = evaluate(whole[1], variables)
        return value if key in ("", "values") else _format(value, whole[1])
    length = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal length
        value = _format(evaluate(found[1], variables), found[1])
        if (length := length + len(value)) > MAX_FILLED_LENGTH:
            raise _refuse(found[1], f"makes a text of over {MAX_FILLED_LENGTH:,} characters")
        if key in TABLE_KEYS and re.search('[."]', value):
            raise _refuse(found[1], "holds a dot or a quote, which would make it name another schema")
        if key in ("url", "path") and ".." in value.split("/"):
            raise _refuse(found[1], "holds .., which would lead out of its folder")
        return quote(value, safe="") if in_url and key in ("url", "path") else value

    return PLACEHOLDER.sub(replace, text)


def _format(value: Any, formula: str) -> str:
    if value is None or isinstance(value, list | dict):
        raise _refuse(formula, "is null" if value is None else "is a list or a row. Name one part of it")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _refuse(formula: str, cause: str) -> StepError:
    return StepError("bad_placeholder", f"The value of `{formula.strip()}` {cause}.")
