"""Checks values of an extension's type, such as vector, by having the server read and print them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING

import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.errors import StepError
from apps.engine.values.casts import Cast, Problem, cast

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

LIST_REFORMATTED = """
    SELECT place - 1, kept FROM unnest(:values::text[]) WITH ORDINALITY given(value, place),
        LATERAL (SELECT value::{type}::text OFFSET 0) printed(kept)
    WHERE replace(kept, ' ', '') <> replace(value, ' ', '')
"""
# Not the digits in a word, or in bytes that are printed as hex.
_NUMBERS = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?(?!\.?\w)")
FLOATS = (Column("", Kind.FLOAT, bits=32), Column("", Kind.FLOAT))


def fit(database: "PostgreSQL", native: str, values: pa.StringArray) -> Cast:
    texts = values.to_pylist()
    problem = Problem("lost_digits", f"The value has a number with more digits than {native} keeps.")
    reformatted = _list_reformatted(database, native, texts, 0)
    return Cast(values, {row: problem for row, kept in reformatted if _is_rounded(texts[row], kept)})


def _list_reformatted(
    database: "PostgreSQL", native: str, texts: list[str | None], first: int
) -> Iterator[tuple[int, str]]:
    """Yield the values that the server prints differently. The load will reject an unreadable one."""
    if not any(texts):
        return
    database.begin_reading()
    try:
        found = database.query(LIST_REFORMATTED.format(type=native), values=texts)
    except StepError as error:
        if error.transient:
            raise
        found = None
    database.execute("ROLLBACK")
    if found is not None:
        yield from ((first + place, kept) for place, kept in found)
    elif half := len(texts) // 2:
        yield from _list_reformatted(database, native, texts[:half], first)
        yield from _list_reformatted(database, native, texts[half:], first + half)


def _is_rounded(given: str, kept: str) -> bool:
    """Return whether a number was rounded. A type may reorder numbers. If it prints others, assume not."""
    before, after = (sorted(map(Decimal, _NUMBERS.findall(text))) for text in (given, kept))
    if len(before) != len(after):
        return False
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    if not changed or any(new and abs(old - new) > abs(old) / 10 for old, new in changed):
        return False
    # 0.10000000149011612 and 0.1 are one 32-bit float, printed in two ways.
    olds = pa.array([str(old) for old, _ in changed])
    shortest = [cast(olds, Column(""), column).values.to_pylist() for column in FLOATS]
    return any(
        new not in [Decimal(text) for text in texts if text]
        for (_, new), *texts in zip(changed, *shortest, strict=True)
    )
