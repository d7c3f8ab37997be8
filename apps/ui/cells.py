"""The one door through which values become spreadsheet cells. Text stays text, and numbers stay numbers."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any

# A spreadsheet looks past white space for the start of a formula, and some read the wide forms alike.
FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
EXCEL_DIGITS = 15
EXCEL_CELL_LENGTH = 32_767
CUT = "… (cut at Excel's limit)"

Spell = Callable[[Any], Any]


def _defuse(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def _spell_other(value: object) -> str:
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    )


def _keep(value: Any) -> Any:
    return value


class Speller:
    """Spells each value by its type."""

    def __init__(self, spellings: dict[type, Spell], otherwise: Spell) -> None:
        self._spellings: dict[type, Spell] = {type(None): _keep, bool: _keep, int: _keep, **spellings}
        self._otherwise = otherwise

    def spell(self, value: Any) -> Any:
        return self._spellings.get(type(value), self._otherwise)(value)

    def spell_rows(self, rows: Iterable[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
        """It goes by column, since most hold one type, and many only a few different values."""
        return zip(*map(self._spell_column, zip(*rows, strict=True)), strict=True)

    def _spell_column(self, values: Sequence[Any]) -> Iterable[Any]:
        kind, *others = set(map(type, values))
        if others:
            return map(self.spell, values)
        spell = self._spellings.get(kind, self._otherwise)
        if kind in (str, date):  # Equal numbers or moments can differ in how they are written.
            return map({value: spell(value) for value in set(values)}.__getitem__, values)
        return values if spell is _keep else map(spell, values)


def make_text_speller(zone: tzinfo) -> Speller:
    """For CSV and TSV, whose cells have no type: what would be read as a formula gets an apostrophe."""
    return Speller(
        {
            str: _defuse,
            float: _keep,
            Decimal: lambda number: f"{number:f}",
            datetime: lambda moment: moment.astimezone(zone).isoformat(" ", "seconds"),
            date: date.isoformat,
            timedelta: timedelta.total_seconds,
        },
        lambda value: _defuse(_spell_other(value)),
    )


def make_json_speller(zone: tzinfo) -> Speller:
    return Speller(
        {
            str: _keep,
            dict: _keep,
            list: _keep,
            float: lambda number: number if math.isfinite(number) else str(number),
            datetime: lambda moment: moment.astimezone(zone).isoformat(),
            timedelta: timedelta.total_seconds,
        },
        str,
    )


def make_excel_speller(zone: tzinfo) -> Speller:
    """For typed cells. A number that Excel would round becomes text, and so keeps its digits."""
    return Speller(
        {
            str: _fit,
            int: lambda number: number if abs(number) < 10**EXCEL_DIGITS else str(number),
            float: lambda number: number if math.isfinite(number) else str(number),
            Decimal: _spell_decimal,
            datetime: lambda moment: moment.astimezone(zone).replace(tzinfo=None),
            date: _keep,
            timedelta: timedelta.total_seconds,
        },
        lambda value: _fit(_spell_other(value)),
    )


def _spell_decimal(number: Decimal) -> float | str:
    fits = number.is_finite() and Decimal(f"{float(number):.{EXCEL_DIGITS}g}") == number
    return float(number) if fits else f"{number:f}"


def _fit(text: str) -> str:
    # Excel counts in UTF-16, where some characters take two places.
    if len(text) * 2 <= EXCEL_CELL_LENGTH or len(wide := text.encode("utf-16-le")) <= 2 * EXCEL_CELL_LENGTH:
        return text
    return wide[: 2 * (EXCEL_CELL_LENGTH - len(CUT))].decode("utf-16-le", "ignore") + CUT
