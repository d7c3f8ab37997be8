"""Finds the statements and parameters in SQL, leaving quoted text and comments alone."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

from apps.engine.connectors.sql.date_parameters import place_dates
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.errors import StepError

_COMMON = r"""
    | (?P<quoted> '[^']*(?:'|\Z) | "[^"]*(?:"|\Z) )
    | (?P<word> [\w\x80-\U0010ffff][\w$\x80-\U0010ffff]* )
    | (?P<parameter> (?<![\w\])]):[^\W\d]\w* )
    | (?P<mark> :: | \S )
"""
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_VERBS_AFTER_WITH = {"SELECT", "INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE", "VALUES", "TABLE"}


@dataclass(frozen=True)
class Statement:
    text: str
    line: int
    words: tuple[str, ...]  # in upper case, without those inside brackets

    @property
    def verb(self) -> str:
        # Only a query can be wholly inside brackets, or start with one.
        if self.text.startswith("(") or not self.words:
            return "SELECT"
        if self.words[0] == "WITH":
            return next((word for word in self.words if word in _VERBS_AFTER_WITH), "SELECT")
        return self.words[0]

    @property
    def only_reads(self) -> bool:
        return self.verb in ("SELECT", "VALUES", "TABLE") and "INTO" not in self.words

    @property
    def controls_transaction(self) -> bool:
        if self.verb == "ROLLBACK":
            return "TO" not in self.words
        starts_or_ends = self.verb in ("BEGIN", "START", "COMMIT", "END", "ABORT")
        return starts_or_ends or self.words[:2] == ("PREPARE", "TRANSACTION")


def scan(sql: str, dialect: SqlDialect) -> Iterator[re.Match[str]]:
    pattern = re.compile(dialect.tokens + _COMMON, re.VERBOSE | re.DOTALL)
    position = 0
    while token := pattern.search(sql, position):
        position = token.end()
        if token.lastgroup == "nesting":
            position = _skip_nested_comment(sql, token.start())
        elif token.lastgroup != "comment":
            yield token


def _skip_nested_comment(sql: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise StepError("bad_sql", "A comment in the SQL is never closed. End each /* with */.")


def _nest_blocks(blocks: int, word: str, previous: str) -> int:
    """Return how deep a routine's blocks are after a word. END IF and the like close no BEGIN."""
    if previous == "END;" and word in ("IF", "LOOP", "WHILE", "REPEAT", "CASE", "FOR"):
        return blocks + 1
    return blocks + (word == "BEGIN") - (word == "END" and previous in (";", "BEGIN"))


def split(sql: str, dialect: SqlDialect) -> list[Statement]:
    if "\0" in sql:
        raise StepError("bad_sql", "The SQL holds a NUL character. Remove it.")
    statements = []
    words: list[str] = []
    start: int | None = None
    end = depth = counted = blocks = 0
    line, in_body, previous = 1, False, ""
    # The line break ends a last comment, and the semicolon a last statement.
    for token in scan(sql + "\n;", dialect):
        text = token[0].upper() if token.lastgroup == "word" else token[0]
        if text == ";" and not depth and not in_body:
            if start is not None:
                line, counted = line + sql.count("\n", counted, start), start
                statements.append(Statement(sql[start:end], line, tuple(words)))
            words, start = [], None
            continue
        start, end = token.start() if start is None else start, token.end()
        depth += (text == "(") - (text == ")")
        if depth < 0:
            break
        if token.lastgroup == "word" and not depth:
            words.append(text)
            closes_body = text == "END" and previous in (";", "ATOMIC")
            in_body = (in_body and not closes_body) or (words[0] == "CREATE" and dialect.opens_body(words))
            if dialect.nests_blocks and (in_body or blocks or previous == "END;"):
                blocks = _nest_blocks(blocks, text, previous)
                in_body = blocks > 0
                text = "END;" if closes_body else text
        previous = text
    if start is not None:
        line += sql.count("\n", counted, start)
        raise StepError(
            "bad_sql", f"The statement on line {line} of the SQL has an unmatched quote, bracket or BEGIN."
        )
    return statements


def find_dates(
    sql: str, dialect: SqlDialect, parameters: Mapping[str, Any]
) -> Iterator[tuple[re.Match[str], bool]]:
    """Yield each date or timestamp parameter, and whether it should be a quoted literal."""
    if any(isinstance(value, date) for value in parameters.values()):
        tokens = list(scan(sql, dialect))
        for place, is_literal in place_dates([token[0] for token in tokens], dialect, parameters):
            yield tokens[place], is_literal


def _find_parameters(sql: str, dialect: SqlDialect) -> list[re.Match[str]]:
    return [token for token in scan(sql, dialect) if token.lastgroup == "parameter"]


# A stream sends the same long catalog queries every few seconds.
CACHED_LENGTH = 8000
_recall_parameters = lru_cache(256)(_find_parameters)


def bind(sql: str, dialect: SqlDialect, names: Container[str], render: Callable[[str], str]) -> str:
    """Replace each :name that is in `names` with `render(name)`. `names` may map the names to values."""
    literals = {}
    if isinstance(names, Mapping):
        dates = find_dates(sql, dialect, names)
        literals = {token.start(): f"('{names[token[0][1:]]}')" for token, is_text in dates if is_text}
    pieces, position = [], 0
    for token in (_find_parameters if len(sql) > CACHED_LENGTH else _recall_parameters)(sql, dialect):
        if token[0][1:] in names:
            pieces += [sql[position : token.start()], literals.get(token.start()) or render(token[0][1:])]
            position = token.end()
    return "".join(pieces) + sql[position:]
