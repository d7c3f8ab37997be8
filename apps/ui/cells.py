"""Converts values to spreadsheet cells for every export. Text stays text, and numbers stay numbers."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from types import NoneType
from typing import Any

# A spreadsheet looks past white space for the start of a formula, and some read the wide forms alike.
FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
EXCEL_DIGITS = 15
EXCEL_CELL_LENGTH = 32_767
CUT = "… (cut at Excel's limit)"

Format = Callable[[Any], Any]


def _escape_formula(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def _format_other(value: object) -> str:
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    )


def _keep(value: Any) -> Any:
    return value


class CellFormatter:
    """Formats each value with the function for its type."""

    def __init__(self, formats: dict[type, Format], otherwise: Format) -> None:
        self._formats: dict[type, Format] = {NoneType: _keep, bool: _keep, int: _keep, **formats}
        self._otherwise = otherwise

    def format_value(self, value: Any) -> Any:
        return self._formats.get(type(value), self._otherwise)(value)

    def format_rows(self, rows: Iterable[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
        """Format column by column, since most columns hold one type and many have few distinct values."""
        return zip(*map(self._format_column, zip(*rows, strict=True)), strict=True)

    def _format_column(self, values: Sequence[Any]) -> Iterable[Any]:
        kind, *others = set(map(type, values)) - {NoneType} or {NoneType}
        if others:
            return map(self.format_value, values)
        if (convert := self._formats.get(kind, self._otherwise)) is _keep:
            return values
        if kind in (str, date):  # Equal numbers or timestamps can be written differently.
            return map({value: convert(value) for value in set(values) - {None}}.get, values)
        return [None if value is None else convert(value) for value in values]


def make_text_formatter(zone: tzinfo) -> CellFormatter:
    """Format for CSV and TSV, whose cells have no type. Text that looks like a formula gets an apostrophe."""
    return CellFormatter(
        {
            str: _escape_formula,
            float: _keep,
            Decimal: lambda number: f"{number:f}",
            datetime: lambda moment: moment.astimezone(zone).isoformat(" ", "seconds"),
            date: date.isoformat,
            timedelta: timedelta.total_seconds,
        },
        lambda value: _escape_formula(_format_other(value)),
    )


def make_json_formatter(zone: tzinfo) -> CellFormatter:
    return CellFormatter(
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


def make_excel_formatter(zone: tzinfo) -> CellFormatter:
    """Format for Excel's typed cells. A number that Excel would round becomes text, to keep its digits."""
    return CellFormatter(
        {
            str: _truncate,
            int: lambda number: number if abs(number) < 10**EXCEL_DIGITS else str(number),
            float: lambda number: number if math.isfinite(number) else str(number),
            Decimal: _format_decimal,
            datetime: lambda moment: moment.astimezone(zone).replace(tzinfo=None),
            date: _keep,
            timedelta: timedelta.total_seconds,
        },
        lambda value: _truncate(_format_other(value)),
    )


def _format_decimal(number: Decimal) -> float | str:
    fits = number.is_finite() and Decimal(f"{float(number):.{EXCEL_DIGITS}g}") == number
    return float(number) if fits else f"{number:f}"


def _truncate(text: str) -> str:
    # Excel counts in UTF-16, where some characters take two places.
    if len(text) * 2 <= EXCEL_CELL_LENGTH or len(wide := text.encode("utf-16-le")) <= 2 * EXCEL_CELL_LENGTH:
        return text
    return wide[: 2 * (EXCEL_CELL_LENGTH - len(CUT))].decode("utf-16-le", "ignore") + CUT
