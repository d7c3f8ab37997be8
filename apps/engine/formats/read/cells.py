"""Classifies a single cell or row, before any column has a type."""

import re
from typing import NamedTuple

from apps.engine.formats.read.value_formats.dates import split_day
from apps.engine.formats.read.value_formats.detect import NULL_WORDS

_FIGURES = re.compile(r"[-+−(]?[$€£¥]? ?[.,]?\d[\d\s.,'’:/T+-]*(?:[eE][+-]?\d+|Z|[AP]M)? ?[)%$€£¥]?", re.I)
_PLACEHOLDERS = re.compile(r"-?inf(?:inity)?|#[A-Z/0]+[!?]", re.IGNORECASE)  # such as #DIV/0!
_MISSING_WORDS = {"", *NULL_WORDS, "nan", "-"}
_LONGEST_VALUE = 100


class Row(NamedTuple):
    line: int
    last_line: int
    cells: tuple[str, ...]  # without surrounding spaces

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date, a time or a boolean, in any format."""
    if len(cell) > _LONGEST_VALUE:
        return False
    return bool(_FIGURES.fullmatch(cell) or cell.lower() in ("true", "false") or split_day(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING_WORDS or bool(_PLACEHOLDERS.fullmatch(cell))


def is_label(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)
