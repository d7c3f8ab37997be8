"""Writes rows as CSV, TSV, JSON or Excel. Only one batch of rows is in memory at a time."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, tzinfo
from pathlib import Path
from typing import Any

from apps.ui import cells

Batches = Iterable[Iterable[Sequence[Any]]]

CONTENT_TYPES = {
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv; charset=utf-8",
    "json": "application/json",
    "tsv": "text/tab-separated-values; charset=utf-8",
}


def stream_text(
    format: str, header: Sequence[str], batches: Batches, zone: tzinfo, *, mark: bool = False
) -> Iterator[bytes]:
    """Yield the rows as csv, tsv or json. Excel needs the byte order `mark` to read csv and tsv as UTF-8."""
    if format == "json":
        yield from _stream_json(header, batches, zone)
        return
    formatter, delimiter = cells.make_text_formatter(zone), "\t" if format == "tsv" else ","

    def write(rows: Iterable[Sequence[Any]]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(formatter.format_rows(rows))
        return text.getvalue()

    yield write([header]).encode("utf-8-sig" if mark else "utf-8")
    for rows in batches:
        yield write(rows).encode()


def _stream_json(header: Sequence[str], batches: Batches, zone: tzinfo) -> Iterator[bytes]:
    formatter, separator = cells.make_json_formatter(zone), ""
    yield b"["
    for rows in batches:
        if records := [dict(zip(header, row, strict=True)) for row in formatter.format_rows(rows)]:
            yield (separator + json.dumps(records, ensure_ascii=False)[1:-1]).encode()
            separator = ",\n"
    yield b"]\n"


def write_workbook(path: Path, header: Sequence[str], batches: Batches, zone: tzinfo) -> None:
    """Write an Excel file to `path`, with temporary files in the same folder.

    Excel's cells have no time zone, so the header should name it.
    """
    import xlsxwriter  # Only the export worker needs it.

    formatter = cells.make_excel_formatter(zone)
    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        moment, day = (book.add_format({"num_format": f"yyyy-mm-dd{end}"}) for end in (" hh:mm:ss", ""))

        def write_text(row: int, column: int, text: str) -> None:
            if text.startswith("<r>"):  # XlsxWriter would take it for its own markup, and not escape it.
                sheet.write_rich_string(row, column, text[0], text[1], text[2:])
            elif text:
                sheet.write_string(row, column, text)

        # Never `sheet.write`, which makes formulas and links of text.
        writers: dict[type, Any] = {
            str: write_text,
            int: sheet.write_number,
            float: sheet.write_number,
            bool: sheet.write_boolean,
            datetime: lambda row, column, value: sheet.write_datetime(row, column, value, moment),
            date: lambda row, column, value: sheet.write_datetime(row, column, value, day),
        }
        sheet.freeze_panes(1, 0)
        sheet.set_row(0, None, book.add_format({"bold": True}))
        for column, title in enumerate(header):
            sheet.set_column(column, column, max(20, len(title) + 4))
            write_text(0, column, formatter.format_value(title))
        number = 0
        for rows in batches:
            for row in formatter.format_rows(rows):
                number += 1
                for column, value in enumerate(row):
                    if value is not None:
                        writers[type(value)](number, column, value)
        sheet.autofilter(0, 0, number, len(header) - 1)
