"""How Towpath quotes the CSV that it writes, and the mark by which it knows that empty rows there are data.

A row of only NULLs is written like the empty rows of people's files, which must be left out. So a file that
holds one has one name of its header in quotes that it does not need. No other program minds that.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.files.dialect import Dialect
from apps.engine.values.arrays import join, patch

_WORD = re.compile(r"\w+", re.ASCII)
_QUOTED_WORD = re.compile(r'"[\w.-]+"')


def quote_fields(values: pa.StringArray, separator: str) -> pa.StringArray:
    # Other separators are quoted too, so that a reader who must work out the separator cannot err.
    marks = rf'["\r\n,;\t|\x{{{ord(separator):x}}}]'
    needed = pc.match_substring_regex(values, rf"{marks}|^$|^[ \x{{feff}}]| $|^\\\.$")
    return patch(values, needed, lambda some: join('"', pc.replace_substring(some, '"', '""'), '"'))


def spell_header(names: Sequence[str], separator: str, *, marked: bool) -> str:
    fields: list[str] = quote_fields(pa.array(names, pa.string()), separator).to_pylist()
    bare = [index for index, name in enumerate(names) if fields[index] == name]
    if marked and bare:
        # A plain word is best, since some programs quote just the names that have spaces.
        chosen = min(bare, key=lambda index: not _WORD.fullmatch(names[index]))
        fields[chosen] = f'"{names[chosen]}"'
    return separator.join(fields)


def is_marked(header: str, below: Sequence[str], dialect: Dialect) -> bool:
    """Whether a header has the mark, above lines that do not just quote everything."""
    if not dialect.quoting or '"' not in header or any(map(_QUOTED_WORD.match, below)):
        return False
    names = next(dialect.split([header], strict=False))
    marked, plain = (spell_header(names, dialect.separator, marked=mark) for mark in (True, False))
    return header.rstrip("\r\n") == marked != plain
