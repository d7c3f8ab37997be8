"""Matches tables by the names and wildcards in a replicate step."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from apps.engine.columns import fold_name
from apps.engine.definition.base import ONE_OR_MANY, Text, validate_with
from apps.engine.definition.placeholders import PLACEHOLDER

MAX_TABLES = 10_000
MAX_PATTERN_LENGTH = 500
_PART = r'\s*("(?:[^"]|"")+"|[^".]*[^".\s])\s*'
# Matches `table` or `schema.table`, with double quotes around a part that needs them.
TABLE_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")


@dataclass(frozen=True)
class NamePattern:
    """A schema's or a table's name, or a wildcard for it. Letter case is ignored."""

    text: str
    wildcard: re.Pattern[str] | None = None

    def matches(self, name: str) -> bool:
        return bool(self.wildcard.fullmatch(name)) if self.wildcard else self.text.lower() == name.lower()


@dataclass(frozen=True)
class TablePattern:
    schema: NamePattern | None
    name: NamePattern

    def matches(self, schema: str, name: str) -> bool:
        """Return whether a table matches. A pattern without a schema matches in any schema."""
        return self.name.matches(name) and (not self.schema or self.schema.matches(schema))

    def matches_case(self, schema: str, name: str) -> bool:
        """Return whether a table that matches also has the letter case of each part that is no wildcard."""
        pairs = ((self.schema, schema), (self.name, name))
        return all(not part or part.wildcard or part.text == actual for part, actual in pairs)


@lru_cache(maxsize=2 * MAX_TABLES)
def parse_pattern(text: str) -> TablePattern:
    """Parse a name or a wildcard. Outside quotes, `*` stands for any text and `?` for one character."""
    if len(text) > MAX_PATTERN_LENGTH:
        raise ValueError(f"A table's name may have {MAX_PATTERN_LENGTH} characters at most.")
    # MySQL's users quote with backticks.
    if "\0" in text or not (found := TABLE_NAME.fullmatch(text if '"' in text else text.replace("`", '"'))):
        raise ValueError(
            f"{text} is not a table name. Write table or schema.table, "
            "with double quotes around a part that holds a dot."
        )
    return TablePattern(_parse_part(found[1]) if found[1] else None, _parse_part(found[2]))


def _parse_part(part: str) -> NamePattern:
    if part[0] == '"':
        return NamePattern(part[1:-1].replace('""', '"'))
    if not set(part) & set("*?"):
        return NamePattern(part)
    first, *rest = (re.escape(piece).replace(r"\?", ".") for piece in part.split("*"))
    # An atomic group takes a piece where it first fits, so many stars cannot make matching slow.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    last = f".*{rest[-1]}" if rest else ""
    return NamePattern(part, re.compile(first + middle + last, re.IGNORECASE | re.DOTALL))


def is_chosen(table: str, chosen: Collection[str]) -> bool:
    """Return whether a target table is among the chosen names, which may leave out its schema or quotes."""
    name = fold_name(table.replace('"', ""))
    return table in chosen or any(
        f".{name}".endswith("." + fold_name(one.replace('"', ""))) for one in chosen
    )


class PatternIndex:
    """Finds the patterns that match a table, without trying each of thousands of names."""

    def __init__(self, texts: list[str] | tuple[str, ...]) -> None:
        self._by_name: dict[str | None, list[str]] = {}
        for text in dict.fromkeys(texts):
            name = parse_pattern(text).name
            self._by_name.setdefault(None if name.wildcard else name.text.lower(), []).append(text)

    def find(self, schema: str, name: str) -> list[str]:
        candidates = (*self._by_name.get(name.lower(), ()), *self._by_name.get(None, ()))
        return [text for text in candidates if parse_pattern(text).matches(schema, name)]


# A placeholder may hold dots and quotes. Its value is checked once it is filled in.
Pattern = Annotated[Text, validate_with(lambda text: parse_pattern(PLACEHOLDER.sub("x", text)))]
Patterns = Annotated[tuple[Pattern, ...], Field(max_length=MAX_TABLES), ONE_OR_MANY]
