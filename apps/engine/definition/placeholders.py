"""Fills in the `{{ formula }}` placeholders in a step's text."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BeforeValidator, ValidationError

from apps.engine.definition.base import Spec
from apps.engine.definition.formulas import evaluate
from apps.engine.errors import StepError

S = TypeVar("S", bound=Spec)
PLACEHOLDER = re.compile(r"\{\{((?:[^{}]){1,1000})\}\}")
MAX_FILLED_LENGTH = 1_000_000
MAX_FILLED_ITEMS = 10_000
# SQL is never pasted into. Values reach it as bound parameters.
SQL_KEYS = frozenset({"run", "query", "where", "compute"})
TABLE_KEYS = frozenset({"table", "writes", "tables", "except"})
# Under these, the keys are the author's own and mean nothing special.
FREE_KEYS = frozenset(
    {"json", "form", "arguments", "parameters", "headers", "constants", "scope", "rename", "values", "vars"}
)
# Here a placeholder that is the whole text keeps its value's type.
RAW_KEYS = ("", "values")


class MisplacedList(StepError):
    """A placeholder stands for a list or a row, in a place that cannot take one."""


# For a list that takes no bare name in its place, but does take a placeholder.
LIST_OR_PLACEHOLDER = BeforeValidator(
    lambda value: [value] if isinstance(value, str) and PLACEHOLDER.fullmatch(value) else value
)


def dump(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(mode="json", by_alias=True, exclude_unset=True)


def find_formulas(data: Any) -> list[str]:
    found: list[str] = []
    _visit(data, "", lambda text, key, is_listed: found.extend(PLACEHOLDER.findall(text)))
    return found


def fill(data: Any, variables: Mapping[str, Any], *, in_url: bool = False) -> Any:
    return _visit(data, "", lambda text, key, is_listed: _fill_text(text, key, is_listed, variables, in_url))


def check_lists(data: Any, variables: Mapping[str, Any]) -> None:
    """Raise MisplacedList as `fill` would, and pass over the placeholders that fail for another reason."""

    def check(text: str, key: str, is_listed: bool) -> None:
        try:
            _fill_text(text, key, is_listed, variables, False)
        except StepError as error:
            if isinstance(error, MisplacedList):
                raise

    _visit(data, "", check)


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


def _visit(data: Any, key: str, change: Callable[[str, str, bool], Any]) -> Any:
    """Change each text. `change` also gets its key, and whether a list may take its place."""
    # An http step's `query` is a mapping of plain values, not SQL.
    if key == "compute" or (key in SQL_KEYS and isinstance(data, str)):
        return data
    if _is_by_table(key, data):
        return {name: _visit(options, "", change) for name, options in data.items()}
    if isinstance(data, dict):
        is_free = key in FREE_KEYS or key == "query"
        return {name: _visit(value, "values" if is_free else name, change) for name, value in data.items()}
    if isinstance(data, list):
        items: list[Any] = []
        for value in data:
            if not isinstance(value, str) or key in RAW_KEYS or key in FREE_KEYS:
                items.append(_visit(value, key, change))
            elif isinstance(changed := change(value, key, True), list):
                items += changed
                if len(items) > MAX_FILLED_ITEMS:
                    raise StepError(
                        "bad_placeholder", f"`{key}` would list over {MAX_FILLED_ITEMS:,} values."
                    )
            else:
                items.append(changed)
        return items
    # The `key` of `deletions` is the one list that stays a bare text where it was written as one.
    return change(data, key, key == "key") if isinstance(data, str) else data


def _fill_text(text: str, key: str, is_listed: bool, variables: Mapping[str, Any], in_url: bool) -> Any:
    if whole := PLACEHOLDER.fullmatch(text):
        value = evaluate(whole[1], variables)
        if key in RAW_KEYS:
            return value
        if is_listed and (items := _read_list(value, whole[1], key)) is not None:
            return [_format(item, whole[1], key, is_item=True) for item in items]
        return _format(value, whole[1], key)
    length = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal length
        value = _format(evaluate(found[1], variables), found[1], "")
        if (length := length + len(value)) > MAX_FILLED_LENGTH:
            raise _refuse(found[1], f"makes a text of over {MAX_FILLED_LENGTH:,} characters")
        if key in TABLE_KEYS and re.search('[."]', value):
            raise _refuse(found[1], "holds a dot or a quote, which would make it name another schema")
        if key in ("url", "path") and ".." in value.split("/"):
            raise _refuse(found[1], "holds .., which would lead out of its folder")
        return quote(value, safe="") if in_url and key in ("url", "path") else value

    return PLACEHOLDER.sub(replace, text)


def _read_list(value: Any, formula: str, key: str) -> list[Any] | None:
    """Return a list, or the names in a JSON array, which is how a query's row or a parameter holds one."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        items = json.loads(text, parse_int=str, parse_float=str)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    if key == "null_values" and "," not in text:  # such as [null]
        return None
    # Taken as one name it would match nothing, and `exclude` would load what it should keep out.
    advice = 'Write it like ["a", "b"], or convert an array in the query, as with to_json'
    raise _refuse(formula, f"looks like a list for `{key}`, but is no JSON array of names. {advice}")


def _format(value: Any, formula: str, key: str, *, is_item: bool = False) -> str:
    """Return a value as text. `key` is empty if the value is only a part of a text."""
    verb = "holds" if is_item else "is"
    if value is None:
        raise _refuse(formula, f"{verb} null")
    if isinstance(value, list | dict):
        what = "a list" if isinstance(value, list) else "a row"
        place = f"`{key}` cannot take" if key else "cannot be part of a text"
        message = f"The value of `{formula.strip()}` {verb} {what}, which {place}. Name one part of it."
        raise MisplacedList("bad_placeholder", message)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _refuse(formula: str, cause: str) -> StepError:
    return StepError("bad_placeholder", f"The value of `{formula.strip()}` {cause}.")
