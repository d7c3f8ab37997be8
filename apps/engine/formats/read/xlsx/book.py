"""A workbook's sheets, and their rows as text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from string import ascii_letters, digits
from typing import BinaryIO, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.errors import StepError
from apps.engine.formats.read.source import (
    BATCH_CHARACTERS,
    MAX_ROW_CHARACTERS,
    Origin,
    SourceFile,
    check_decompressed_size,
)
from apps.engine.formats.read.text import refuse_long_row
from apps.engine.formats.read.xlsx.archive import Archive, refuse_damaged
from apps.engine.formats.read.xlsx.cells import Cells
from apps.engine.formats.read.xlsx.elements import Elements, Indexes, Tag
from apps.engine.formats.read.xlsx.serials import BUILT_IN_FORMATS, FormatKind, read_format
from apps.engine.formats.read.xlsx.values import (
    STORED,
    TRUE,
    Stored,
    drop_empty,
    read_numbers,
    read_strings,
    read_values,
    to_mask,
    unescape,
)

T = TypeVar("T")

MAX_SHEETS = 10_000
MAX_FORMAT_CHARACTERS = 1_000
# Marks a row or a cell that does not state its place, and so follows the one before it.
UNPLACED = -(2**40)


@dataclass(frozen=True)
class Worksheet:
    name: str
    part: str
    is_visible: bool


class Book:
    def __init__(self, stream: BinaryIO, file: SourceFile) -> None:
        self._file = file
        self._archive = Archive(stream, file)
        self._texts = pa.array([], pa.large_string())
        self._text_sizes = np.empty(0, np.intp)
        if "workbook.xml" not in self._archive:
            message = f"{file.path} is a zip archive but no xlsx workbook. It may be .xlsb or .ods."
            raise StepError("unsupported_file", f"{message} Save it as .xlsx or CSV.")
        self.worksheets, self._from_1904, self._awaits_calculation = self._scan(self._read_index)

    def _read_index(self) -> tuple[list[Worksheet], bool, bool]:
        """Return the sheets that can hold cells, whether days count from 1904, and whether to recalculate."""
        links, worksheets = {}, []
        from_1904 = awaits_calculation = False
        count = 0
        for elements in self._archive.read_elements("workbook.xml.rels", depth=1):
            for link in elements.list_children("Relationships", "Relationship"):
                if link.get("Type", "").endswith("/worksheet"):
                    self._check_sheet_count(count := count + 1)
                    links[link.get("Id")] = link.get("Target", "")
        count = 0
        for elements in self._archive.read_elements("workbook.xml", depth=2):
            for tag in elements.tags:
                from_1904 |= tag.name == "workbookPr" and tag.attributes.get("date1904") in TRUE
                awaits_calculation |= tag.attributes.get("fullCalcOnLoad") in TRUE
            for sheet in elements.list_children("sheets", "sheet"):
                self._check_sheet_count(count := count + 1)
                if part := links.pop(next((sheet[key] for key in sheet if key.endswith(":id")), ""), ""):
                    is_visible = sheet.get("state", "visible") == "visible"
                    worksheets.append(Worksheet(unescape(sheet.get("name", "")), part, is_visible))
        return worksheets, from_1904, awaits_calculation

    def _check_sheet_count(self, count: int) -> None:
        if count > MAX_SHEETS:
            message = f"{self._file.path} has more than the limit of {MAX_SHEETS:,} sheets."
            raise StepError("file_too_large", f"{message} Save the one to load as a workbook of its own.")

    def _scan(self, read: Callable[..., T], *parts: str) -> T:
        """Call a method once for all passes over the file."""
        if (key := (read.__name__, *parts)) not in self._file.scans:
            self._file.scans[key] = read(*parts)
        return cast(T, self._file.scans[key])

    def is_filled(self, part: str) -> bool:
        return self._scan(self._has_cells, part)

    def _has_cells(self, part: str) -> bool:
        return any(
            np.isin(elements.parents, elements.find_children(rows, "c")[0]).any()
            for elements, rows in self._read_rows(part)
        )

    def find_merges(self, part: str, line: int) -> Iterator[range]:
        """Yield the columns of each merged cell in one row. A sheet lists its merges after all its rows."""
        merge = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})%d:([A-Z]{1,3})%d["']""" % (line, line))
        tail = b""
        for chunk in self._archive.read_chunks(part):
            for first, last in merge.findall(tail + chunk):
                yield range(_number_column(first.decode()), _number_column(last.decode()) + 1)
            tail = chunk[-100:]

    def read_cells(self, part: str) -> Iterator[Cells]:
        """Yield the cells of the non-blank rows."""
        if "sharedStrings.xml" in self._archive:
            self._archive.measure("sharedStrings.xml", kept=True)
        last_line = total = 0
        for elements, rows in self._read_rows(part):
            try:
                cells, links = self._read_run(elements, rows, last_line, part)
                shared_sizes = self._measure_shared(np.asarray(links.drop_null()))
            except (ValueError, IndexError, OverflowError):
                raise refuse_damaged(self._file.path) from None
            last_line = cells.lines[-1]
            # A shared string is stored once, but takes memory for each cell that uses it.
            cell_sizes = np.array(pc.utf8_length(cells.texts).fill_null(0))
            cell_sizes[to_mask(links.is_valid())] = shared_sizes
            sizes = np.bincount(cells.rows, cell_sizes, len(rows)).astype(np.intp)
            if sizes.max() > MAX_ROW_CHARACTERS:
                raise refuse_long_row(self._file.path, cells.lines[(sizes > MAX_ROW_CHARACTERS).argmax()])
            check_decompressed_size(total := total + int(sizes.sum()), self._file)
            cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_CHARACTERS)) + 1
            for start, stop in pairwise([0, *cuts, len(rows)]):
                some = cells.slice(start, stop)
                own = links.slice(np.searchsorted(cells.rows, start), len(some.rows))
                texts = pc.coalesce(some.texts, self._texts.take(own).cast(pa.string()))
                yield some.with_texts(texts)

    def _read_rows(self, part: str) -> Iterator[tuple[Elements, Indexes]]:
        for elements in self._archive.read_elements(part, depth=2, kept=False):
            if len(rows := elements.find_children(elements.find("sheetData"), "row")[0]):
                yield elements, rows

    def _read_run(
        self, elements: Elements, rows: Indexes, last_line: int, part: str
    ) -> tuple[Cells, pa.Int64Array]:
        """Return the cells without their shared strings, and the index of each cell's shared string."""
        cells, owners = elements.find_children(rows, "c")
        is_first = np.diff(owners, prepend=-1) > 0
        lines = _read_lines(elements, rows)
        unnumbered = is_first & (lines[owners] == UNPLACED)
        lines[owners[unnumbered]] = _read_lines(elements, cells[unnumbered])
        lines = _count_on(np.append(last_line, lines))[1:]
        columns = elements.map(cells, _read_column)
        columns[is_first & (columns == UNPLACED)] = 0
        columns = _count_on(columns)

        kinds = elements.map(cells, self._read_kind)
        values, sources = _read_stored(elements, cells)
        origins = np.full(len(cells), Origin.WRITTEN, np.int8)
        inline, places = elements.find_children(cells, "is")
        inline, places = inline[sources[places] < 0], places[sources[places] < 0]
        formulas = elements.find_children(cells, "f")[1]
        unsaved = np.setdiff1d(formulas[(sources[formulas] < 0) & (kinds[formulas] != Stored.RESULT)], places)
        if len(unsaved):
            cell, line = unsaved[0], lines[owners[unsaved[0]]]
            letters = elements.tags[elements.codes[cells[cell]]].attributes.get("r", "").rstrip(digits)
            raise _refuse_uncalculated(f"cell {letters}{line}" if letters else f"row {line}", self._file.path)
        zeros = formulas[to_mask(pc.equal(_pick(values, sources[formulas]), "0"))]
        if len(zeros) and not self._scan(self._has_results, part):
            kinds[zeros] = Stored.UNCALCULATED
        kinds[sources < 0] = 0

        # The cells of each kind are read together, and `order` says where each cell's text then is.
        parts, order = [read_strings(elements, inline)], np.full(len(cells), -1)
        order[places] = np.arange(len(places))
        links = np.full(len(cells), -1)
        for kind in filter(None, np.flatnonzero(np.bincount(kinds)).tolist()):
            places = np.flatnonzero(kinds == kind)
            texts = values.take(sources[places])
            if kind == Stored.SHARED:
                links[places] = pc.utf8_trim_whitespace(texts).cast(pa.uint32())
                continue
            if kind in FormatKind.__members__.values():
                texts, origins[places] = read_numbers(texts, FormatKind(kind), from_1904=self._from_1904)
            else:
                texts, origins[places] = read_values(texts, kind)
            order[places] = np.arange(len(places)) + sum(map(len, parts))
            parts.append(texts)
        texts = _pick(pa.concat_arrays(parts), order)
        return Cells(lines, owners, columns, texts, origins), pa.array(links, mask=links < 0)

    def _read_kind(self, cell: Tag) -> int:
        if (stored := cell.attributes.get("t", "n")) != "n":
            return STORED.get(stored, Stored.TEXT)
        return self._scan(self._read_styles).get(int(cell.attributes.get("s") or 0), FormatKind.NUMBER)

    def _has_results(self, part: str) -> bool:
        """Whether formulas have real results. Some libraries save 0 for each, and ask for a recalculation."""
        if not self._awaits_calculation:
            return True
        for elements, rows in self._read_rows(part):
            cells = elements.find_children(rows, "c")[0]
            formulas = cells[np.unique(elements.find_children(cells, "f")[1])]
            if pc.equal(_read_stored(elements, formulas)[0], "0").true_count < len(formulas):
                return True
        return False

    def _read_styles(self) -> dict[int, FormatKind]:
        """Return the styles that show a date or a time."""
        if "styles.xml" not in self._archive:
            return {}
        formats = {str(number): shown for number, shown in BUILT_IN_FORMATS.items()}
        used = []
        for elements in self._archive.read_elements("styles.xml", depth=2):
            for custom in elements.list_children("numFmts", "numFmt"):
                code = custom.get("formatCode", "")[:MAX_FORMAT_CHARACTERS]
                formats[custom.get("numFmtId", "")] = read_format(code)
            used += [style.get("numFmtId", "0") for style in elements.list_children("cellXfs", "xf")]
        shown = (formats.get(number, FormatKind.NUMBER) for number in used)
        return {index: one for index, one in enumerate(shown) if one is not FormatKind.NUMBER}

    @cached_property
    def _unread_texts(self) -> Iterator[pa.StringArray]:
        runs = self._archive.read_elements("sharedStrings.xml", depth=1)
        return (read_strings(run, run.find_children(run.find("sst"), "si")[0]) for run in runs)

    def _measure_shared(self, links: Indexes) -> Indexes:
        """Return the lengths of shared strings. Most are listed in order of use, so they are read lazily."""
        if (needed := links.max(initial=-1) + 1) > len(self._texts):
            parts, count = [self._texts], len(self._texts)
            # Reading ahead keeps the copying in proportion.
            while count < max(needed, 1.5 * len(self._texts)):
                if (texts := next(self._unread_texts, None)) is None:
                    break
                parts.append(texts.cast(pa.large_string()))
                count += len(texts)
            self._texts = pa.concat_arrays(parts)
            self._text_sizes = np.concatenate([self._text_sizes, *map(pc.utf8_length, parts[1:])])
        return self._text_sizes[links]


def _pick(values: pa.StringArray, indexes: Indexes) -> pa.StringArray:
    return values.take(pa.array(indexes, mask=indexes < 0))


def _read_stored(elements: Elements, cells: Indexes) -> tuple[pa.StringArray, Indexes]:
    """Return the values that the cells store, and each cell's index among them, which is -1 without one."""
    found, places = elements.find_children(cells, "v")
    values = drop_empty(elements.read_texts(found))
    sources = np.full(len(cells), -1)
    sources[places] = np.where(values.is_valid(), np.arange(len(values)), -1)
    return values, sources


def _read_lines(elements: Elements, placed: Indexes) -> Indexes:
    """Return the row number that each row or cell states."""

    def read(tag: Tag) -> int:
        return int(tag.attributes.get("r", "").lstrip(ascii_letters) or UNPLACED)

    lines = elements.map(placed, read)
    return np.where(lines == UNPLACED, lines, lines + elements.references[placed])


def _read_column(cell: Tag) -> int:
    return _number_column(place.rstrip(digits)) if (place := cell.attributes.get("r")) else UNPLACED


def _count_on(places: Indexes) -> Indexes:
    """Fill in the places that are not stated. The first is."""
    if not (is_unplaced := places == UNPLACED).any():
        return places
    indexes = np.arange(len(places))
    stated = np.maximum.accumulate(np.where(is_unplaced, 0, indexes))
    return np.asarray(places[stated] + indexes - stated)


def _refuse_uncalculated(where: str, path: str) -> StepError:
    return StepError(
        "uncalculated_formula",
        f"The formula in {where} of {path} was saved without its result. "
        "Open the workbook in a spreadsheet program, and save it again.",
    )


@lru_cache(maxsize=20_000)
def _number_column(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[:4].upper()[::-1])) - 1
