"""Excel workbooks. A sheet is laid out like a CSV file, but its numbers and dates are typed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, pairwise, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Reject, fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.body import UNNAMED_VALUE, Body, remove_rows
from apps.engine.formats.read.cells import Row, is_label, is_value
from apps.engine.formats.read.header import HEADER_SAMPLE_ROWS, find_layout
from apps.engine.formats.read.preamble import MAX_PREAMBLE_ROWS, find_late_header, may_have_preamble
from apps.engine.formats.read.source import (
    BATCH_CELLS,
    MAX_COLUMNS,
    CellBatch,
    Log,
    ParsedFile,
    SourceFile,
    open_seekable,
    refuse_wide,
)
from apps.engine.formats.read.value_formats.numbers import shows_fractions
from apps.engine.formats.read.xlsx.book import Book, Worksheet
from apps.engine.formats.read.xlsx.cells import Cells, SheetRow, join_cells

SAMPLE_ROWS = 200


@contextmanager
def open_workbook(file: SourceFile, options: FileOptions, log: Log) -> Iterator[ParsedFile]:
    with open_seekable(file) as stream:
        book = Book(stream, file)
        sheet = _choose_sheet(book, options.sheet, file.path)
        log(f"{file.path}: reading the sheet {sheet.name}.")
        runs, sampled = book.read_cells(sheet.part), list[Cells]()
        lines = _sample_rows(runs, sampled)
        top = list(islice(lines, SAMPLE_ROWS + (options.header_line or 0)))
        # Without the header's own names, a column can begin far down.
        is_unbounded = options.header_line == 0 or options.column_names
        every_run = (np.unique(run.columns).tolist() for run in book.read_cells(sheet.part))
        columns = _find_columns(every_run if is_unbounded else (cells for _, cells in top))
        if len(columns) > MAX_COLUMNS:
            raise refuse_wide(f"Sheet {sheet.name} of {file.path}")
        rows = [_make_row(line, columns) for line in top if line[0] >= (options.header_line or 0)]
        first_line = rows[0].line if rows else 0
        preamble: list[Row] = []
        if options.header_line is None and options.header_rows == 1:
            options = _allow_for_merges(rows[:HEADER_SAMPLE_ROWS], book, sheet, columns.start, options)
        if options.header_line is None and may_have_preamble(rows):
            longer = top + list(islice(lines, MAX_PREAMBLE_ROWS))
            wider = _find_columns(cells for _, cells in longer)[: MAX_COLUMNS + 1]
            if late := find_late_header(all_rows := [_make_row(line, wider) for line in longer], file.path):
                options = options.model_copy(update={"header_line": late})
                rows, columns = all_rows, wider
                preamble = [row for row in rows if row.line < late]
        rows = [row for row in rows if row.line >= (options.header_line or 0)][:SAMPLE_ROWS]
        layout = find_layout(rows, options, file.path, preamble)
        if layout.header and layout.header[0].line > first_line:
            line = layout.header[0].line
            log(f"{file.path}: the header is on line {line}. The lines above are left out.")
        layout = replace(layout, names=(*layout.names, *[""] * (len(columns) - len(layout.names))))
        below = (run.keep_rows(run.lines >= layout.first_line) for run in chain(sampled, runs))
        groups = join_cells(below, max(BATCH_CELLS // max(len(layout.names), 10), 1))
        batches = (_make_batch(group, layout.names, columns.start, file.path) for group in groups)
        yield ParsedFile(
            [name for name in layout.names if name],
            Body(layout, options, file.path, log).clean(batches),
            shows_fractions((cell for row in rows for cell in row.cells), ","),
            has_float_error=True,
            is_slow=True,
        )


def _choose_sheet(book: Book, wanted: str | None, path: str) -> Worksheet:
    if wanted:
        if found := [sheet for sheet in book.worksheets if fold_name(sheet.name) == fold_name(wanted)]:
            return min(found, key=lambda sheet: sheet.name != wanted)
        message = f"{path} has no sheet named {wanted} that holds cells."
        raise StepError("missing_sheet", f"{message} {_advise_sheet(book.worksheets)}")
    shown = [sheet for sheet in book.worksheets if sheet.is_visible]
    if len(shown) == len(book.worksheets) == 1:
        return shown[0]
    if len(filled := [sheet for sheet in shown if book.is_filled(sheet.part)]) > 1:
        message = f"Several sheets of {path} could be meant."
        raise StepError("ambiguous_sheet", f"{message} {_advise_sheet(filled)}")
    if filled:
        return filled[0]
    if hidden := [sheet for sheet in book.worksheets if book.is_filled(sheet.part)]:
        message = f"Only hidden sheets of {path} hold cells."
        raise StepError("ambiguous_sheet", f"{message} {_advise_sheet(hidden)}")
    raise StepError("empty_file", f"{path} is empty. Check that it was written in full.")


def _advise_sheet(worksheets: Sequence[Worksheet]) -> str:
    return f"Set `sheet` to one of: {', '.join(sheet.name for sheet in worksheets)}."


def _sample_rows(runs: Iterator[Cells], sampled: list[Cells]) -> Iterator[SheetRow]:
    """Yield the rows one by one, and keep the cells that they came from."""
    for run in runs:
        sampled.append(run)
        yield from run.list_rows()


def _find_columns(groups: Iterable[Iterable[int]]) -> range:
    """Return the range from the first used column to the last, whatever size the sheet states."""
    used = set(chain.from_iterable(groups))
    return range(min(used, default=0), max(used, default=-1) + 1)


def _make_row(line: SheetRow, columns: range) -> Row:
    number, cells = line
    return Row(number, number, tuple(cells.get(column, "").strip() for column in columns))


def _allow_for_merges(
    rows: Sequence[Row], book: Book, sheet: Worksheet, left: int, options: FileOptions
) -> FileOptions:
    """Return options for a two-row header if headings are merged across the names below them."""
    for upper, lower in pairwise(takewhile(lambda row: not any(map(is_value, row.cells)), rows)):
        if upper.filled < 2:
            continue
        merges = islice(book.find_merges(sheet.part, upper.line), MAX_COLUMNS)
        spans = [span for span in merges if span.start >= left and len(span) > 1]
        named = all(is_label(lower.cell(column - left)) for span in spans for column in span)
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


def _make_batch(cells: Cells, names: Sequence[str], left: int, path: str) -> Batch:
    texts, origins = cells.lay_out(range(left, left + len(names)))
    data, lines = pa.record_batch(texts, names), pa.array(cells.lines, pa.int64())
    batch = CellBatch(data, lines, path, origins=pa.record_batch(origins, names))
    outside = np.flatnonzero((cells.columns < left) | (cells.columns >= left + len(names)))
    stray = outside[~np.asarray(pc.utf8_is_space(cells.texts.take(outside)))]
    if not (ragged := np.unique(cells.rows[stray]).tolist()):
        return batch
    rows = data.select([index for index, name in enumerate(names) if name]).take(ragged).to_pylist()
    rejects = [
        Reject("ragged_row", UNNAMED_VALUE, "", None, path, line, row)
        for row, line in zip(rows, cells.lines[ragged].tolist(), strict=True)
    ]
    return remove_rows(batch, ragged, rejects)
