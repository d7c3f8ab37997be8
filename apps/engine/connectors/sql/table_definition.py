"""Edits a CREATE TABLE statement, for the systems that alter a table by making it again."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import scan
from apps.engine.connectors.tables import Alteration, TableInfo, quote_all

_CLAUSE = r"(?:CONSTRAINT \S+ )?{}(?: ON CONFLICT \w+)?(?: AUTOINCREMENT)?(?= |$)"
NOT_NULL = re.compile(_CLAUSE.format(r"(?<!\S)NOT NULL"))
PRIMARY_KEY = re.compile(_CLAUSE.format(r"(?<!\S)PRIMARY KEY(?: ASC| DESC)?"))
# What may follow a column's type.
AFTER_TYPE = re.compile(
    r"CONSTRAINT|PRIMARY|NOT|NULL|UNIQUE|CHECK|DEFAULT|COLLATE|REFERENCES|GENERATED|AS|USING", re.IGNORECASE
)


class _Word(NamedTuple):
    """A run of tokens with no space between them, or a pair of brackets with all that is inside."""

    gap: str  # the spaces and comments before it
    text: str


def redefine_table(creation: str, dialect: SqlDialect, table: TableInfo, alteration: Alteration) -> str:
    """Return the statement with the new types, NULL rules and key, and all else as it was."""
    head, parts, tail = _split(creation, dialect)
    types = {column.name: column.native_type for column in alteration.retyped}
    for column, words in zip(table.columns, parts, strict=False):
        if column.name in types:
            rules = (place for place, word in enumerate(words) if place and AFTER_TYPE.fullmatch(word.text))
            words[1 : next(rules, len(words))] = [_Word(" ", types[column.name])]
        if column.name in alteration.nullable:
            _remove(words, NOT_NULL)
        if alteration.key is not None:
            _remove(words, PRIMARY_KEY)
    if alteration.key is not None:
        parts = [words for words in parts if not PRIMARY_KEY.match(_outline(words))]
    if alteration.key:
        parts.append([_Word(" ", f"PRIMARY KEY ({quote_all(alteration.key)})")])
    return head + ",".join("".join(gap + text for gap, text in words) for words in parts) + tail


def _split(creation: str, dialect: SqlDialect) -> tuple[str, list[list[_Word]], str]:
    """Return the text before the definitions of columns and constraints, their words, and the text after."""
    parts: list[list[_Word]] = [[]]
    depth = start = opened = end = 0
    for token in scan(creation, dialect):
        text, words = token[0], parts[-1]
        depth += (text == "(") - (text == ")")
        if not start:
            start = end = token.end() if text == "(" else 0
        elif not depth:
            return creation[:start], parts, creation[end:]
        elif text == "(" and depth == 2:
            opened = token.start()
        elif depth == 1:
            gap = creation[end : token.start()]
            if text == ")":
                words.append(_Word(creation[end:opened], creation[opened : token.end()]))
            elif text == ",":
                parts.append([])
            elif words and not gap and token.lastgroup != "word":
                # A doubled quote inside a name, or the brackets of a list's type.
                words[-1] = words[-1]._replace(text=words[-1].text + text)
            else:
                words.append(_Word(gap or " " * bool(words and words[-1].text[-1] in ")\"'`]"), text))
            end = token.end()
    raise ValueError("The statement defines no columns.")


def _outline(words: Sequence[_Word]) -> str:
    """Return the words in upper case, with a mark in the place of each that is no keyword."""
    return " ".join(text.upper() if text.isalpha() else "?" for _, text in words)


def _remove(words: list[_Word], clause: re.Pattern[str]) -> None:
    if found := clause.search(outline := _outline(words)):
        first = outline.count(" ", 0, found.start())
        del words[first : first + len(found[0].split())]
