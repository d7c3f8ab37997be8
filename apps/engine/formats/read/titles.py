"""Tells titles from a table by their words and shape, where numbers and dates give no evidence."""

import re
from collections.abc import Sequence
from itertools import pairwise

from apps.engine.errors import StepError
from apps.engine.formats.read.cells import Row, is_label, is_value

# How many rows below the presumed header may be the real one.
MAX_HEADER_CANDIDATES = 5
# With fewer rows, numbers can stand below a word by chance.
MIN_PROVING_ROWS = 5
# The patterns below would take hours on a long text.
MAX_NAME_CHARACTERS = 60
MAX_TITLE_CHARACTERS = 300

_COMMENT = re.compile(r'"?(?:#|//|%|!|--|\*|; )')
_DATE = r"\b(?:\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b"
# Patterns that are common in titles and export details, and rare in values.
_TITLE_PATTERNS = (
    re.compile(r"^(?:[#%!*;]+|//|--)(?:\s|$)|^[-=#*]{3}"),
    re.compile(r"\w ?:(?:\s|$)"),
    re.compile(r"[^\W\d] .*\b(?:19|20)\d\d\b"),
    re.compile(_DATE),
    re.compile(r"\b(?:report|export(?:ed)?|generated|printed|confidential)\b|\w list\b", re.IGNORECASE),
)
# Patterns that titles have and headers seldom do: the first in any cell, the second as a whole line.
_DETAIL = re.compile(rf"{_DATE}|^page \d|\w (?:ltd|inc|llc|plc|gmbh)\b", re.IGNORECASE)
_REMARK = re.compile(rf"^\W+ |: \w|{_DATE}")
# These also end many values, such as Main Street and Sales Department.
_THINGS = "street|city|state|region|country|customer|company|department|product"
# Where no numbers or dates stand below a header, only its words can show that it is one.
_USUAL_NAME = re.compile(
    r"(?:(?!by |per )\w+[ _]){0,2}(?:id|key|code|sku|\w*name|title|label|type|category|status|description|"
    r"comments?|notes?|tags?|keywords?|value|amount|price|quantity|date|e-?mail|phone|url|address|role|"
    rf"{_THINGS})",
    re.IGNORECASE,
)
_NAMED_THING = re.compile(rf".* (?:{_THINGS})", re.IGNORECASE)


def is_comment(text: str) -> bool:
    return bool(_COMMENT.match(text))


def find_other_header(header: Row, below: Sequence[Row]) -> Row | None:
    """Return a row that could be the real header, if the presumed header could be a title."""
    gaps = [row for above, row in pairwise([header, *below]) if row.line > above.last_line + 1]
    is_plain = _has_usual_names(header) or all(re.fullmatch(r"[a-z\d_.]*", cell) for cell in header.cells)
    looks_like_title = bool(gaps or header.filled == 1) and not _drop_titles([header], below)
    has_detail = header.filled <= 3 and any(map(_DETAIL.search, header.cells))
    is_worded = has_detail or (looks_like_title and header.filled == 1)
    for at, row in enumerate(below[:MAX_HEADER_CANDIDATES]):
        rest = below[at + 1 :]
        # A first column often has no name, where it holds the labels of the rows.
        is_narrow = any(cell and not header.cell(index) for index, cell in enumerate(row.cells) if index)
        is_set_apart = gaps == [row] and (looks_like_title or (header.filled <= 2 and not at))
        is_title = is_narrow or is_set_apart or is_worded or (not at and _names_values(row, rest))
        is_better = is_clearly_header(row, below) and _rate_names(header) <= 0.5
        if is_better or (is_title and rest and not is_plain):
            width = max((other.filled for other in rest), default=header.filled)
            if sum(map(is_label, row.cells)) >= width and not _resembles_data(row, rest):
                return row
    return None


def is_clearly_header(row: Row, table: Sequence[Row]) -> bool:
    """Whether most of a row's cells are common column names, in a table that is not a list of such names."""
    return _rate_names(row) > 0.5 and all(
        _rate_names(other) <= 0.5 for other in table if other.cells != row.cells
    )


def check_titles(
    above: Sequence[Row], header: Row, below: Sequence[Row], path: str, *, is_proven: bool
) -> None:
    """Make sure that the rows above a header are titles, and not the top of a narrower table.

    `is_proven` says that the header has words above columns of numbers or dates.
    """
    non_titles = _drop_titles(above, [header, *below])
    if _could_be_one_column(above[0], header, below, is_proven=is_proven):
        top = above[0]
    elif non_titles and _could_be_table(non_titles, above, header, below, is_proven=is_proven):
        top = non_titles[0]
    else:
        return
    shape = "one column, whose values hold a separator" if len(top.cells) == 1 else "a table"
    raise StepError(
        "ambiguous_header",
        f"The header of {path} could be line {top.line} or line {header.line}, since the lines above "
        f"{header.line} could be titles or the top of {shape}. Set `header_line`.",
    )


def _is_usual_name(cell: str) -> bool:
    return len(cell) <= MAX_NAME_CHARACTERS and bool(_USUAL_NAME.fullmatch(cell))


def _has_usual_names(row: Row) -> bool:
    names = list(filter(is_label, row.cells))
    return 2 * sum(map(_is_usual_name, names)) >= max(len(names), 1)


def _rate_names(row: Row) -> float:
    """Return the share of a row's cells that are common column names, and unlikely to be values."""
    names = [cell for cell in row.cells if _is_usual_name(cell) and not _NAMED_THING.fullmatch(cell)]
    return len(names) / max(row.filled, 1)


def _names_values(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has a capitalized word above a column of only numbers or dates."""
    indexes = [index for index, cell in enumerate(row.cells) if cell.istitle() and is_label(cell)]
    columns = ([other.cell(index) for other in below] for index in indexes)
    return any(any(column) and all(map(is_value, filter(None, column))) for column in columns)


def _resembles_data(row: Row, below: Sequence[Row]) -> bool:
    """Whether a word of the row recurs below, or a pattern such as that of A-17 or ann@example.com does."""

    def find_patterns(row: Row) -> set[str]:
        words = filter(is_label, row.cells)
        return {re.sub(r"[^\W_]+", "x", word) if re.search(r"[\d@]", word) else word for word in words}

    patterns = find_patterns(row) - {"x"}
    return any(patterns & find_patterns(other) for other in below if other.cells != row.cells)


def _could_be_one_column(top: Row, header: Row, below: Sequence[Row], *, is_proven: bool) -> bool:
    """Whether the first line, even if it reads like a title, could be the header of a single column."""
    if len(top.cells) > 1 or _REMARK.search(top.cells[0]) or _has_usual_names(header):
        return False
    if _rate_names(top) or any("@" in cell for cell in header.cells):
        return True
    if is_proven and len(below) >= MIN_PROVING_ROWS:
        return False
    is_uneven = any(len(row.cells) != len(header.cells) for row in below)
    is_unproven = len(below) == 1 and bool(_drop_titles([top], [header, *below]))
    return is_uneven or is_unproven or is_value(header.cells[0]) or _resembles_data(header, below)


def _join(row: Row) -> str:
    return " ".join(row.cells).strip()[:MAX_TITLE_CHARACTERS]


def _count_words(row: Row) -> int:
    """Return the most words that any cell of the row has."""
    return max(len(cell.split()) for cell in row.cells)


def _drop_titles(above: Sequence[Row], table: Sequence[Row]) -> list[Row]:
    """Return the rows that do not look like titles. A pattern counts only if it is rare in the table."""
    texts = list(map(_join, table))
    if 2 * sum(map(is_comment, texts)) < len(texts):
        start = next((at for at, row in enumerate(above) if not is_comment(_join(row))), len(above))
        above = above[start:]
    rare = [one for one in _TITLE_PATTERNS if 2 * sum(bool(one.search(text)) for text in texts) < len(texts)]
    return [row for row in above if not any(pattern.search(_join(row)) for pattern in rare)]


def _could_be_table(
    non_titles: Sequence[Row], above: Sequence[Row], header: Row, below: Sequence[Row], *, is_proven: bool
) -> bool:
    # The first line cannot be data, since it has no header above it.
    rows = [row for row in non_titles if row is not above[0]]
    values = sum(is_value(row.cells[0]) for row in rows)
    if values > 1:
        return True
    names = list(filter(is_label, header.cells))
    words = {cell for row in below if row.cells != header.cells for cell in row.cells if is_label(cell)}
    recurs = any(cell in words for cell in [*names, *(row.cells[0] for row in rows)])
    if _has_usual_names(header) and (is_proven or not recurs):
        return False
    is_set_apart = header.line > above[-1].last_line + 1
    is_uneven = any(len(row.cells) != len(header.cells) for row in below[:-1])
    if is_proven:
        is_alike = recurs or bool(values) or any(row.filled >= header.filled for row in rows)
        return bool(rows) and not is_set_apart and (is_alike or is_uneven or len(below) == 1)
    if recurs or is_uneven or (rows and not below):
        return True
    if rows:
        longest = max(map(_count_words, [header, *below]))
        return not is_set_apart or min(map(_count_words, rows)) < longest + 2
    # Only the first line is in doubt. It is a title if it is unlike the name of a single column.
    is_short = len(above[0].cells) < 3 and _count_words(above[0]) < 3
    return is_short and len(above) == 1 and not is_set_apart
