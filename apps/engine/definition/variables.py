"""Fills in a tenant's `$(variables)`, so that one file can serve many tenants."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import yaml

from apps.engine.definition.base import suggest
from apps.engine.definition.document import (
    MAX_PROBLEMS,
    DefinitionError,
    Document,
    Location,
    Problem,
    read_document,
)

# Round brackets, because curly ones would end a `{key: value}`. A doubled $ is no variable.
VARIABLE = re.compile(r"\$(\$?)\(([A-Za-z_]\w*)\)", re.ASCII)
WORD = re.compile(r"(?!(?:null|Null|NULL)\Z)\w[\w./-]*")
SHAPE = "A variables file has `defaults:` with names and values, and `tenants:` with the same for each slug."


@dataclass(frozen=True)
class Variables:
    defaults: dict[str, str]
    tenants: dict[str, dict[str, str]]

    def find(self, slug: str) -> dict[str, str]:
        return {"tenant": slug} | self.defaults | self.tenants.get(slug, {})


def read_variables(text: str, slugs: list[str]) -> Variables:
    document = read_document(text)
    top = _read_mapping(document, document.data, ())
    for key in top.keys() - {"defaults", "tenants"}:
        raise DefinitionError(Problem(document.find_line((key,)), f"`{key}` cannot stand here. {SHAPE}"))
    tenants = {}
    for slug, values in _read_mapping(document, top.get("tenants"), ("tenants",)).items():
        if slug not in slugs:  # A mistyped tenant would silently get the defaults.
            message = f"There is no tenant `{slug}`. {suggest(slug, slugs)}"
            raise DefinitionError(Problem(document.find_line(("tenants", slug)), message))
        tenants[slug] = read_values(document, values, ("tenants", slug))
    return Variables(read_values(document, top.get("defaults"), ("defaults",)), tenants)


def _read_mapping(document: Document, data: Any, location: Location) -> dict[str, Any]:
    if not isinstance(data, dict | None):
        raise DefinitionError(Problem(document.find_line(location), SHAPE))
    return data or {}


def read_values(document: Document, data: Any, location: Location) -> dict[str, str]:
    values = {}
    for name, value in _read_mapping(document, data, location).items():
        line = document.find_line((*location, name))
        if not VARIABLE.fullmatch(f"$({name})"):
            raise DefinitionError(
                Problem(line, f"`{name}` is no variable's name. Use letters, digits and _.")
            )
        if isinstance(value, dict | list | None):
            raise DefinitionError(Problem(line, f'Give `{name}` one text or number, or "" for nothing.'))
        values[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return values


def fill_variables(text: str, values: Mapping[str, str]) -> str:
    """Return the YAML with its variables filled in. Its structure, comments and line numbers are kept."""
    parts, problems, done = [], list[Problem](), 0
    for token, is_key in _find_scalars(text):
        start, end = token.start_mark.index, token.end_mark.index
        written = text[start:end]
        found = list(_find_problems(token, written, is_key, values))
        if len(problems := problems + found) >= MAX_PROBLEMS:
            break
        if not found:
            parts += [text[done:start], _rewrite_scalar(token, written, values)]
            done = end
    if problems:
        raise DefinitionError(*problems)
    return "".join([*parts, text[done:]])


def _find_scalars(text: str) -> Iterator[tuple[Any, bool]]:
    read_document(text)  # for its limits, and its messages for bad YAML
    return (
        (token, isinstance(before, yaml.KeyToken))
        for before, token in pairwise(yaml.scan(text, Loader=yaml.CSafeLoader))
        if isinstance(token, yaml.ScalarToken) and "$" in token.value
    )


def _find_problems(token: Any, written: str, is_key: bool, values: Mapping[str, str]) -> list[Problem]:
    problems = {
        f"${{{name}}}": f"Write the variable as $({name}), with round brackets."
        for name in re.findall(r"\$\{(\w+)\}", token.value)
        if name in values
    }
    for escape, name in VARIABLE.findall(token.value):
        if not escape and is_key:
            problems[f"$({name})"] = f"The variable `{name}` is in a key. Variables fill only values."
        elif not escape and name not in values:
            problems[f"$({name})"] = (
                f"The variable `{name}` has no value. Set it with --vars, or use another. "
                + suggest(name, list(values))
            )
    first = token.start_mark.line + 1
    return [
        Problem(first + written.count("\n", 0, max(written.find(at), 0)), why) for at, why in problems.items()
    ]


def _rewrite_scalar(token: Any, written: str, values: Mapping[str, str]) -> str:
    def fill(text: str) -> str:
        return VARIABLE.sub(lambda found: found[0][1:] if found[1] else values[found[2]], text)

    found = VARIABLE.findall(token.value)
    used = [values[name] for escape, name in found if not escape]
    is_block = token.style in ("|", ">")
    if found == VARIABLE.findall(written) and all(
        WORD.fullmatch(value) or (is_block and value.isprintable() and value[:1].strip()) for value in used
    ):
        return fill(written)
    quoted: str = yaml.safe_dump(fill(token.value), default_style='"', allow_unicode=True, width=2**30)
    return quoted.rstrip("\n") + "\n" * written.count("\n")
