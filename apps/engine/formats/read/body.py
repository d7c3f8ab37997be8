"""Removes the rows of a CSV file or sheet that are not data: blanks, repeated headers, totals and footers."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Reject, fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.cells import is_label, is_value
from apps.engine.formats.read.header import Layout
from apps.engine.values.arrays import matches, positions

UNNAMED_VALUE = "The row has a value in a column that has no name. Name it with `column_names`."
_TOTAL_WORD = r"(?:(?:grand |sub[ -]?)?total(?:s|e|es)?|sum|summe|gesamt(?:summe)?|totaal|totalt|合计|合計)"
_TOTAL = rf"(?i:\s*{_TOTAL_WORD}\s*:?\s*)"
_LOOSE_TOTAL = re.compile(rf"{_TOTAL_WORD}\b.*|.* total:?|average|mean", re.IGNORECASE)
# These also name real rows, even ones that equal the sum of the rest, as in Read 1, Write 2, All 3.
_POSSIBLE_TOTAL = re.compile(r"\(?(?:all(?: \w+)?|overall|combined)\)?:?", re.IGNORECASE)
_NOTE = re.compile(
    r"\(?\d+ (?:rows?|records?)\b|(?:sources?|notes?) ?:|(?:generated|exported|printed|end of)\b|# ",
    re.IGNORECASE,
)


def remove_rows(batch: Batch, indexes: Iterable[int], rejects: Sequence[Reject] = ()) -> Batch:
    kept = [True] * len(batch.lines)
    for index in indexes:
        kept[index] = False
    return replace(batch, rejects=(*batch.rejects, *rejects)).filter(pa.array(kept, pa.bool_()))


def reject_rows(batch: Batch, indexes: Sequence[int], code: str, reason: str, column: str = "") -> Batch:
    if not indexes:
        return batch
    rows, lines = batch.data.take(indexes).to_pylist(), batch.lines.take(indexes).to_pylist()
    rejects = [
        Reject(code, reason, column, row.get(column), batch.file, line, row)
        for row, line in zip(rows, lines, strict=True)
    ]
    return remove_rows(batch, indexes, rejects)


def _cells(batch: Batch, index: int) -> list[str]:
    return [(column[index].as_py() or "").strip() for column in batch.data.columns]


def find_first_cells(batch: Batch) -> pa.StringArray:
    """Return each row's first non-blank cell, or null for a blank row."""
    first = None
    for column in batch.data.columns:
        trimmed = pc.utf8_trim(column, " \t\r\n\xa0\ufeff\x1a")
        trimmed = pc.if_else(pc.equal(trimmed, ""), None, trimmed)
        first = trimmed if first is None else pc.coalesce(first, trimmed)
        if not first.null_count:
            break
    return first


def _fold(cells: Iterable[str]) -> list[str]:
    # In concatenated files, each header may start with its own byte-order mark.
    return [fold_name(cell.lstrip("\ufeff").strip('"')) for cell in cells if cell]


class Body:
    """Filters the rows below the header of one file."""

    def __init__(self, layout: Layout, options: FileOptions, path: str, log: Callable[[str], None]) -> None:
        self._layout = layout
        self._footer_rows = options.footer_rows
        self._path = path
        self._log = log
        self._headers = [_fold(row.cells) for row in layout.header]
        words = [cell.strip('"') for row in layout.header for cell in row.cells]
        self._header_words = pc.utf8_lower(pa.array(words, pa.string()))
        self._loads_empty_rows = options.empty_rows == "load"
        self._empty_rows = 0
        self._repeats = 0
        self._rows = 0
        self._blank_starts = 0

    def clean(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        # Hold back enough batches to cover the footer and the row above it.
        held: deque[Batch] = deque()
        for batch in map(self._drop_blanks_and_headers, batches):
            if len(batch.lines) or batch.rejects:
                held.append(batch)
            elif batch.skipped:
                yield self._finish(batch)
            while sum(len(b.lines) + len(b.rejects) for b in list(held)[1:]) > (self._footer_rows or 0):
                yield self._finish(held.popleft())
        if self._footer_rows:
            held = deque(self._cut_footer(held, self._footer_rows))
        elif self._footer_rows is None and held and len(held[-1].lines):
            self._check_last_row(held[-1])
        yield from map(self._finish, held)
        if self._empty_rows:
            rows = "1 empty row" if self._empty_rows == 1 else f"{self._empty_rows:,} empty rows"
            self._log(f"{self._path}: skipped {rows}. If such rows are data, set `empty_rows: load`.")
        if self._repeats:
            self._log(f"{self._path}: left out {self._repeats:,} rows that repeat the header.")

    def _drop_blanks_and_headers(self, batch: Batch) -> Batch:
        first = find_first_cells(batch)
        if first.null_count and not self._loads_empty_rows:
            self._empty_rows += first.null_count
            batch, first = (
                replace(batch.filter(first.is_valid()), skipped=first.null_count),
                first.drop_null(),
            )
        suspects = positions(pc.is_in(pc.utf8_lower(pc.ascii_trim(first, '"')), self._header_words))
        if repeats := [index for index in suspects if self._is_header(batch, index)]:
            if len(self._headers[-1]) > 1:
                self._repeats += len(repeats)
                batch = remove_rows(batch, repeats)
            else:
                reason = "The row repeats the header. If it is data, set `header_line: 0` and `skip_rows: 1`."
                batch = reject_rows(batch, repeats, "repeated_header", reason)
        self._rows += len(batch.lines)
        self._blank_starts += batch.data.column(0).null_count
        return batch

    def _is_header(self, batch: Batch, index: int) -> bool:
        cells = _fold(_cells(batch, index))
        if cells not in self._headers and sorted(cells) in map(sorted, self._headers):
            raise StepError(
                "ambiguous_header",
                f"Line {batch.lines[index]} of {self._path} is a header with the columns in another order. "
                "Save the rows from there on as a file of their own.",
            )
        return cells in self._headers

    def _cut_footer(self, held: Sequence[Batch], count: int) -> Iterator[Batch]:
        lines = [line for batch in held for line in batch.lines[-count:].to_pylist()]
        lines += [reject.line for batch in held for reject in batch.rejects]
        if not lines:
            return
        start = sorted(lines)[-count:][0]
        self._log(f"{self._path}: left out the footer, from line {start}.")
        for batch in held:
            rejects = tuple(reject for reject in batch.rejects if (reject.line or 0) < start)
            yield replace(batch, rejects=rejects).filter(pc.less(batch.lines, start))

    def _check_last_row(self, batch: Batch) -> None:
        cells = _cells(batch, len(batch.lines) - 1)
        labels = [cell for cell in cells if is_label(cell)]
        has_values = any(map(is_value, cells))
        if labels and has_values:
            suspect = _is_totals(cells) or ("" in cells and bool(_LOOSE_TOTAL.fullmatch(labels[0])))
        elif labels:
            suspect = len(cells) > 1 and not any(cells[1:]) and bool(_NOTE.match(cells[0]))
        else:
            suspect = (
                has_values and not cells[0] and self._blank_starts <= 1 and self._holds_a_sum(batch, cells)
            )
        if suspect:
            raise StepError(
                "ambiguous_footer",
                f"Line {batch.lines[-1]} of {self._path} looks like totals or a note, not data. "
                "Set `footer_rows: 1` to leave it out, or `footer_rows: 0` to load it.",
            )
        if has_values and labels and all(map(_POSSIBLE_TOTAL.fullmatch, labels)):
            self._log(
                f"{self._path}: the last row, line {batch.lines[-1]}, may be totals, and is read as data. "
                "If it is totals, set `footer_rows: 1`."
            )

    def _holds_a_sum(self, batch: Batch, cells: Sequence[str]) -> bool:
        """Whether a number in the last row is at least as long as all above it, as a total would be."""
        return self._rows > 2 and any(
            is_value(cell) and len(cell) >= (pc.max(pc.utf8_length(column)).as_py() or 0)
            for cell, column in zip(cells, batch.data.columns, strict=True)
        )

    def _finish(self, batch: Batch) -> Batch:
        names = self._layout.names
        if "" in names:
            spare = [column for name, column in zip(names, batch.data.columns, strict=True) if not name]
            stray = {
                index for column in spare for index in positions(pc.match_substring_regex(column, r"\S"))
            }
            batch = reject_rows(batch, sorted(stray), "ragged_row", UNNAMED_VALUE)
            batch = replace(
                batch, data=batch.data.select([index for index, name in enumerate(names) if name])
            )
        if self._footer_rows != 0:
            suspects = positions(matches(find_first_cells(batch), _TOTAL))
            totals = [index for index in suspects if _is_totals(_cells(batch, index))]
            reason = "The row looks like totals. Set `footer_rows: 0` if such rows are data."
            batch = reject_rows(batch, totals, "totals_row", reason)
        return batch


def _is_totals(cells: Sequence[str]) -> bool:
    labels = [cell for cell in cells if is_label(cell)]
    return len(labels) == 1 and bool(re.fullmatch(_TOTAL, labels[0])) and any(map(is_value, cells))
