"""Excel workbooks. A sheet is laid out like a CSV file, but its numbers and dates need no interpreting."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice, pairwise, takewhile
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from apps.engine.columns import fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.files.body import Body
from apps.engine.files.cells import Row, is_label, is_value
from apps.engine.files.header import find_layout
from apps.engine.files.records import dump
from apps.engine.files.source import (
    EXACT,
    FAULTY,
    MAX_ROW_CHARACTERS,
    WRITTEN,
    CellBatch,
    Log,
    Sheet,
    SourceFile,
    check_unpacked_size,
    open_seekable,
)
from apps.engine.files.spellings.numbers import shows_fractions
from apps.engine.files.text import refuse_long_row
from apps.engine.files.workbookparts import MAX_WORKBOOK_BYTES, Extent, measure_sheets, refuse_damaged

SAMPLE_ROWS = 200
BATCH_CELLS = 100_000

Cell = tuple[str | None, int]  # its text and its origin
Line = tuple[int, list[Cell]]
EMPTY: Cell = None, WRITTEN


@contextmanager
def open_workbook(file: SourceFile, options: FileOptions, log: Log) -> Iterator[Sheet]:
    sheet = _load_sheet(file, options)
    log(f"{file.path}: reading the sheet {sheet.name}.")
    lines = _read_lines(sheet, file.path)
    if options.header_line is None and options.header_rows == 1:
        options = _allow_for_merges(_sample(islice(_read_lines(sheet, file.path), 30)), sheet, options)
    lines = (line for line in lines if line[0] >= (options.header_line or 0))
    top = list(islice(lines, SAMPLE_ROWS))
    rows = _sample(top)
    layout = find_layout(rows, options, file.path)
    if layout.header and layout.header[0] is not rows[0]:
        log(f"{file.path}: the header is on line {layout.header[0].line}. The lines above are left out.")
    # Values further down may lie to the right of every name.
    layout = replace(layout, names=[*layout.names, *[""] * (sheet.width - len(layout.names))])
    below = (line for line in chain(top, lines) if line[0] >= layout.first_line)
    batches = Body(layout, options, file.path, log).clean(_make_batches(below, layout.names, file.path))
    hints_decimal_comma = shows_fractions((cell for row in rows for cell in row.cells), ",")
    yield Sheet([name for name in layout.names if name], batches, hints_decimal_comma)


def _load_sheet(file: SourceFile, options: FileOptions) -> CalamineSheet:
    with open_seekable(file) as stream:
        if "extents" not in file.surveys:
            file.surveys["extents"] = measure_sheets(stream, file)
        extents: Mapping[str, Extent] = file.surveys["extents"]
        stream.seek(0)
        try:
            with closing(CalamineWorkbook.from_filelike(stream)) as book:
                shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
                name = _choose_sheet(extents, shown, options.sheet, file.path)
                extents[name].check(f"Sheet {name} of {file.path}")
                check_unpacked_size(extents[name].shared_bytes, file, ceiling=MAX_WORKBOOK_BYTES)
                if cell := extents[name].uncalculated:
                    raise StepError(
                        "uncalculated_formula",
                        f"The formula in cell {cell} of {file.path} was saved without its result. "
                        "Open the workbook in a spreadsheet program, and save it again.",
                    )
                return book.get_sheet_by_name(name, load_merged_cells=True)
        except (CalamineError, KeyError):
            raise refuse_damaged(file.path) from None


def _choose_sheet(extents: Mapping[str, Extent], shown: Sequence[str], wanted: str | None, path: str) -> str:
    if wanted:
        if found := [name for name in extents if fold_name(name) == fold_name(wanted)]:
            return wanted if wanted in found else found[0]
        message = f"{path} has no sheet named {wanted}. Set `sheet` to one of: {', '.join(extents)}."
        raise StepError("missing_sheet", message)
    filled = [name for name in shown if name in extents and extents[name].rows] or shown[:1]
    if len(filled) != 1:
        message = f"Several sheets of {path} could be meant. Set `sheet` to one of: {', '.join(filled)}."
        raise StepError("ambiguous_sheet", message)
    return filled[0]


def _spell(value: Any) -> Cell:
    if type(value) is str:
        return value or None, WRITTEN
    if isinstance(value, float):
        return dump(int(value) if value.is_integer() and abs(value) < 2**53 else Decimal(repr(value))), EXACT
    if isinstance(value, CellError):
        # Lookups that find nothing are routine, and count as missing values do in a CSV file.
        return str(value), WRITTEN if str(value) == "#N/A" else FAULTY
    if isinstance(value, timedelta):
        minutes, rest = divmod(abs(value), timedelta(minutes=1))
        fraction = f".{rest.microseconds:06}".rstrip("0.")
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{rest.seconds:02}{fraction}", EXACT
    if isinstance(value, date | time):
        text = str(value)
        return text.rstrip("0") if "." in text else text, EXACT
    return dump(value), EXACT


def _read_lines(sheet: CalamineSheet, path: str) -> Iterator[Line]:
    """The rows that are not blank, from the first column that holds anything."""
    if not sheet.start:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for number, values in enumerate(rows, 1):
        cells = [_spell(value) for value in values[-sheet.width :]]
        if sum(len(text) for text, _ in cells if text) > MAX_ROW_CHARACTERS:
            raise refuse_long_row(path, number)
        if any(text and text.strip() for text, _ in cells):
            yield number, cells


def _sample(lines: Iterable[Line]) -> list[Row]:
    return [Row(number, number, [(text or "").strip() for text, _ in cells]) for number, cells in lines]


def _allow_for_merges(rows: Sequence[Row], sheet: CalamineSheet, options: FileOptions) -> FileOptions:
    """Headings that are merged across the names below them show that the header takes two rows."""
    left = sheet.start[1] if sheet.start else 0
    for upper, lower in pairwise(takewhile(lambda row: not any(map(is_value, row.cells)), rows)):
        if upper.filled < 2:
            continue
        spans = [
            range(start[1] - left, end[1] - left + 1)
            for start, end in sheet.merged_cell_ranges or ()
            if start[0] + 1 == end[0] + 1 == upper.line and left <= start[1] < end[1]
        ]
        named = all(is_label(lower.cell(index)) for span in spans for index in span)
        stacked = any(not lower.cell(index) for index, cell in enumerate(upper.cells) if cell)
        if spans and named and stacked and lower.line == upper.line + 1:
            return options.model_copy(update={"header_line": upper.line, "header_rows": 2})
        if spans and named:
            raise StepError(
                "ambiguous_header",
                f"Line {upper.line} of sheet {sheet.name} could be a title or part of the header. Set "
                f"`header_line: {lower.line}`, or `header_line: {upper.line}` and `header_rows: 2`.",
            )
        break
    return options


def _make_batches(lines: Iterator[Line], names: Sequence[str], path: str) -> Iterator[CellBatch]:
    while some := list(islice(lines, BATCH_CELLS // max(len(names), 10))):
        columns = list(zip(*(cells + [EMPTY] * (len(names) - len(cells)) for _, cells in some), strict=True))
        texts = [pa.array([text for text, _ in column], pa.string()) for column in columns]
        origins = [pa.array([origin for _, origin in column], pa.int8()) for column in columns]
        numbers = pa.array([number for number, _ in some], pa.int64())
        yield CellBatch(pa.record_batch(texts, names), numbers, path, origins=pa.record_batch(origins, names))
