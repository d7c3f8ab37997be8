"""Classifies a single cell or row, before any column has a type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from apps.engine.formats.read.value_formats.dates import split_day
from apps.engine.formats.read.value_formats.detect import NULL_WORDS

_FIGURES = re.compile(r"[-+−(]?[$€£¥]? ?[.,]?\d[\d\s.,'’:/T+-]*(?:[eE][+-]?\d+|Z|[AP]M)? ?[)%$€£¥]?", re.I)
_PLACEHOLDERS = re.compile(r"-?inf(?:inity)?|#[A-Z/0]+[!?]", re.IGNORECASE)  # such as #DIV/0!
_LONGEST_VALUE = 100


@dataclass(frozen=True)
class Row:
    line: int
    last_line: int
    cells: Sequence[str]  # without surrounding spaces

    @cached_property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date, a time or a boolean, in any format."""
    if len(cell) > _LONGEST_VALUE:
        return False
    return bool(_FIGURES.fullmatch(cell) or cell.lower() in ("true", "false") or split_day(cell))


def is_missing(cell: str) -> bool:
    return not cell or cell.lower() in (*NULL_WORDS, "nan", "-") or bool(_PLACEHOLDERS.fullmatch(cell))


def is_label(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)
