"""Checks and converts the values inside the text of arrays, ranges and composites.

Only those values are touched, so text that is badly formed stays so, and the server refuses it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from apps.engine.values.casts import Cast, Fit, Problem
from apps.engine.values.numbers import NUMBER

_QUOTED = r'"(?:[^"\\]|\\.|"")*+"'
_PIECE = re.compile(rf"{_QUOTED}|\\.", re.DOTALL)
_ESCAPE = re.compile(r'\\(.)|"(")', re.DOTALL)


def _unquote(token: str) -> str:
    def read(piece: re.Match[str]) -> str:
        return piece[0][1] if piece[0][0] == "\\" else _ESCAPE.sub(r"\1\2", piece[0][1:-1])

    return _PIECE.sub(read, token) if '"' in token or "\\" in token else token


def quote_value(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


@dataclass(frozen=True)
class Syntax:
    pattern: str  # two groups: what leads up to a value, and the value as it is written
    null: str = ""
    quote: Callable[[str], str] = quote_value


ARRAY = Syntax(rf'([{{,]\s*+)({_QUOTED}|(?:\s*+(?:[^{{}},"\\\s]|\\.))++)', null="NULL")
COMPOSITE = Syntax(rf'([(,])((?:{_QUOTED}|[^,)"\\]|\\.)*+)')
_BOUND = rf'(?:{_QUOTED}|[^,()\[\]"\\]|\\.)*+'
# In a multirange, commas also stand between the ranges.
RANGE = Syntax(rf"([\[(]|,(?={_BOUND}[\])]))({_BOUND})")
FIGURE = Syntax(f"()({NUMBER})", quote=str)


def fit_inside(syntax: Syntax, fits: Sequence[Fit | None], values: pa.StringArray) -> Cast:
    """Apply `fits` to the inner values: one for each field of a composite, or else one for all."""
    texts: list[str | None] = values.to_pylist()
    split = re.compile(syntax.pattern, re.DOTALL).split
    rows = [split(text or "") for text in texts]
    problems: dict[int, Problem] = {}
    for field, fit in enumerate(fits):
        if fit is None:
            continue
        first, step = 2 + 3 * field, 3 * len(fits)
        places = [
            (row, at)
            for row, parts in enumerate(rows)
            for at in range(first, len(parts), step)
            if parts[at] and parts[at].upper() != syntax.null
        ]
        given = [_unquote(rows[row][at]) for row, at in places]
        result = fit(pa.array(given, pa.string()))
        for index, problem in result.problems.items():
            problems.setdefault(places[index][0], problem)
        changed = set()
        for (row, at), old, new in zip(places, given, result.values.to_pylist(), strict=True):
            if new is not None and new != old:
                rows[row][at] = syntax.quote(new)
                changed.add(row)
        for row in changed:
            texts[row] = "".join(rows[row])
    return Cast(pa.array(texts, pa.string()), problems)
