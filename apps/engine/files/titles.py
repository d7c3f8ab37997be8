"""Makes sure that the rows above a header are titles, and not the top of a narrower table."""

import re
from collections.abc import Sequence

from apps.engine.errors import StepError
from apps.engine.files.cells import Row, is_label, is_value

_COMMENT = re.compile(r'"?(?:#|//|%|!|--|\*|; )')
# What titles and export details have, and values seldom do.
_SIGNS = (
    re.compile(r"^(?:[#%!*;]+|//|--)(?:\s|$)|^[-=#*]{3}"),
    re.compile(r"\w ?:(?:\s|$)"),
    re.compile(r"[^\W\d] .*\b(?:19|20)\d\d\b"),
    re.compile(r"\b(?:\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b"),
    re.compile(r"\b(?:report|export(?:ed)?|generated|printed|confidential)\b|\w list\b", re.IGNORECASE),
)
# Where no numbers or dates stand below a header, only its words can show that it is one.
_USUAL_NAME = re.compile(
    r"(?:\w+[ _]){0,2}(?:id|key|code|sku|\w*name|title|label|type|category|status|description|comment|notes?|"
    r"value|amount|price|quantity|date|e-?mail|phone|url|address|street|city|state|region|country|"
    r"customer|company|department|product|role)",
    re.IGNORECASE,
)


def is_comment(text: str) -> bool:
    return bool(_COMMENT.match(text))


def check_titles(
    above: Sequence[Row], header: Row, below: Sequence[Row], path: str, *, is_proven: bool
) -> None:
    """`is_proven` says that the header has words above columns of numbers or dates."""
    doubtful = _drop_titles(above, [header, *below])
    if doubtful and _could_be_table(doubtful, above, header, below, is_proven=is_proven):
        top = doubtful[0]
        shape = "one column, whose values hold a separator" if len(top.cells) == 1 else "a table"
        raise StepError(
            "ambiguous_header",
            f"The header of {path} could be line {top.line} or line {header.line}, since the lines above "
            f"{header.line} could be titles or the top of {shape}. Set `header_line`.",
        )


def _join(row: Row) -> str:
    return " ".join(row.cells).strip()


def _count_words(row: Row) -> int:
    """In its longest cell."""
    return max(len(cell.split()) for cell in row.cells)


def _drop_titles(above: Sequence[Row], table: Sequence[Row]) -> list[Row]:
    """A sign marks a title only if it is rare in the table."""
    texts = list(map(_join, table))
    if 2 * sum(map(is_comment, texts)) < len(texts):
        start = next((at for at, row in enumerate(above) if not is_comment(_join(row))), len(above))
        above = above[start:]
    signs = [sign for sign in _SIGNS if 2 * sum(bool(sign.search(text)) for text in texts) < len(texts)]
    return [row for row in above if not any(sign.search(_join(row)) for sign in signs)]


def _could_be_table(
    doubtful: Sequence[Row], above: Sequence[Row], header: Row, below: Sequence[Row], *, is_proven: bool
) -> bool:
    # With no header above it, the first line is no data.
    rows = [row for row in doubtful if row is not above[0]]
    values = sum(is_value(row.cells[0]) for row in rows)
    if values > 1:
        return True
    names = list(filter(is_label, header.cells))
    words = {cell for row in below if row.cells != header.cells for cell in row.cells if is_label(cell)}
    recurs = any(cell in words for cell in [*names, *(row.cells[0] for row in rows)])
    usual = sum(bool(_USUAL_NAME.fullmatch(name)) for name in names)
    if usual and 2 * usual >= len(names) and (is_proven or not recurs):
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
