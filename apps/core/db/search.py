"""Find text in columns whatever its letter case, alike on SQLite and under any locale of PostgreSQL."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, reduce
from operator import or_
from typing import Any

from django.db.models import Field, JSONField, Lookup, Q

MAX_SEARCH_LENGTH = 200
MAX_WORDS = 12
NOTHING = Q(pk__in=[])
ASCII = r"\x01-\x7f"
UPPER_OF_ASCII = rf"[{ASCII}\u0130]"  # In a Turkish locale, the capital of i has a dot.

Label = tuple[Q, str]  # a condition, and the text that rows show where it holds

# Pages add these around what is stored, as in `step:`, and show a message's backticks as a change of font.
OPENERS, CLOSERS = "(\"'`“‘", ")\"'`”’.,:;?!"


def split_words(text: str) -> list[str]:
    """Return the words to search for, without the punctuation around each."""
    words = text.replace("\0", " ").split()
    return list(dict.fromkeys(word.lstrip(OPENERS).rstrip(CLOSERS) or word for word in words))


def fold_case(text: str) -> str:
    """Return the form in which texts are compared outside the database."""
    return unicodedata.normalize("NFC", text).casefold()


def match_text(fields: Iterable[str], text: str) -> Q:
    """Match the rows in which any of the fields holds the text."""
    # macOS stores an accent apart from its letter, and the capital of ß is SS.
    forms = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
    if len(text.upper()) > len(text):
        forms.add(text.upper())
    forms.add(text.replace("\\", "\\\\"))  # as JSON, and many errors, write a Windows path
    return reduce(or_, (Q((f"{field}__holds", form)) for field in fields for form in sorted(forms)), Q())


def find_labelled(choices: Iterable[tuple[Any, Any]], word: str) -> list[Any]:
    """Return the values whose label holds the word."""
    return [value for value, label in choices if fold_case(word) in fold_case(str(label))]


def label_values(field: str, choices: Iterable[tuple[Any, Any]]) -> list[Label]:
    return [(Q((field, value)), str(label)) for value, label in choices]


def match_labels(labels: Iterable[Label], word: str) -> Q:
    return reduce(or_, find_labelled(labels, word), NOTHING)


def render_non_ascii(text: str) -> str:
    """Return PostgreSQL's test for a character outside ASCII, in a form that it expects few rows to pass."""
    return f"({text} <> '' AND ({text} ~ $$[^{ASCII}]$$)::int = 1)"


@Field.register_lookup
class Holds(Lookup):  # type: ignore[type-arg]
    """Like `icontains`, which ignores only the case of ASCII letters on SQLite and in PostgreSQL's C locale.

    Other text becomes a pattern that lists each letter's cases. `TrigramIndex` serves both.
    """

    lookup_name = "holds"
    prepare_rhs = False

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        text = f"({column})::text"
        if self._is_plain():
            test, pattern = "LIKE UPPER(%s)", self._make_like(connection)
        else:
            test, pattern = "~ %s", "".join(_make_class(one) or re.escape(one) for one in self.rhs)
        # Most columns are empty in most rows, and the first test is far cheaper than the second.
        sql, values = f"{text} <> '' AND UPPER({text}) {test}", [*params, *params, pattern]
        # What follows is true of every match, and is there so that an index can serve it.
        if re.fullmatch("[A-Za-z0-9]{2}", self.rhs):  # With what comes after it, it is a trigram.
            in_ascii = f"UPPER({text}) ~ (UPPER(%s) || %s) OR UPPER({text}) LIKE UPPER(%s)"
            sql += f" AND ({in_ascii} OR {render_non_ascii(text)})"
            values += [*params, self.rhs, UPPER_OF_ASCII, *params, f"%{self.rhs}", *params * 2]
        elif any(map(_is_beyond_ascii, self.rhs)):  # In the C locale, only ASCII has trigrams.
            sql += f" AND {render_non_ascii(text)}"
            values += params * 2
        return f"({sql})", values

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        if isinstance(self.lhs.output_field, JSONField):
            column = f"CASE WHEN instr({column}, '\\u') THEN unescape_json({column}) ELSE {column} END"
            params = [*params] * 3
        if self._is_plain():
            return f"{column} LIKE %s ESCAPE '\\'", [*params, self._make_like(connection)]
        pattern = "".join(_make_class(one) or (f"[{one}]" if one in "*?[" else one) for one in self.rhs)
        return f"{column} GLOB %s", [*params, f"*{pattern}*"]

    def _is_plain(self) -> bool:
        return all(one.isascii() or one.lower() == one.upper() for one in self.rhs)

    def _make_like(self, connection: Any) -> str:
        return f"%{connection.ops.prep_for_like_query(self.rhs)}%"


def add_sqlite_functions(connection: Any, **details: Any) -> None:
    if connection.vendor == "sqlite":
        connection.connection.create_function("unescape_json", 1, _unescape_json, deterministic=True)


def _unescape_json(text: str) -> str:
    """Write JSON as PostgreSQL does. Django stores it with every other character than ASCII escaped."""
    try:
        text = json.dumps(json.loads(text), ensure_ascii=False)
    except ValueError:  # a string that was taken out of a document
        return text
    return text.encode(errors="replace").decode()  # It may hold half of a surrogate pair.


def _make_class(character: str) -> str:
    """Return a letter's cases in brackets, or "" if it has none."""
    return "" if character.lower() == character.upper() else f"[{_list_cases()[_fold_letter(character)]}]"


def _is_beyond_ascii(character: str) -> bool:
    """Say whether none of its cases is in ASCII. The capital of the dotless i is."""
    return not any(map(str.isascii, _make_class(character)[1:-1] or character))


def _fold_letter(letter: str) -> str:
    return (letter.upper() if len(letter.upper()) == 1 else letter).lower()[0]


@cache
def _list_cases() -> dict[str, str]:
    """Group the letters that differ only in case. Some have three forms, such as sigma."""
    groups = defaultdict[str, str](str)
    for one in map(chr, range(0x20000)):  # No later plane has cases.
        if one.lower() != one.upper():
            groups[_fold_letter(one)] += one
    return dict(groups)
