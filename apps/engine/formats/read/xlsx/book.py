"""A workbook's sheets, and their rows as text."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from itertools import islice
from string import ascii_letters, digits
from typing import BinaryIO
from xml.etree.ElementTree import Element

from apps.engine.errors import StepError
from apps.engine.formats.read.records import dump
from apps.engine.formats.read.source import (
    MAX_DECOMPRESSED_BYTES,
    MAX_ROW_CHARACTERS,
    Origin,
    SourceFile,
    check_decompressed_size,
)
from apps.engine.formats.read.text import refuse_long_row
from apps.engine.formats.read.xlsx.archive import Archive, refuse_damaged, strip_namespace
from apps.engine.formats.read.xlsx.serials import (
    BUILT_IN_FORMATS,
    FormatKind,
    format_iso,
    format_serial,
    read_format,
)

Cell = tuple[str, Origin]
SheetRow = tuple[int, dict[int, Cell]]  # a row's number, and its cells by their columns, from 0

MAX_SHEETS = 10_000
MAX_FORMAT_CHARACTERS = 1_000
# How Excel escapes a character that XML cannot hold, in UTF-16. A lone surrogate is left as it is.
_ESCAPE = re.compile(r"_x((?i:d[89ab][0-9a-f]{2}__xd[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))_")
_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_TRUE = ("1", "true")
# Looking up a member of an enum is slow enough to show, once for each cell.
_WRITTEN, _EXACT = Origin.WRITTEN, Origin.EXACT
_format_serial = lru_cache(maxsize=10_000)(format_serial)


@dataclass(frozen=True)
class Worksheet:
    name: str
    part: str
    is_visible: bool


class Book:
    def __init__(self, stream: BinaryIO, file: SourceFile) -> None:
        self._file = file
        self._archive = Archive(stream, file)
        self._texts: list[str] = []
        self._from_1904 = self._awaits_calculation = False
        self._has_results = cache(self._find_results)
        self.worksheets: list[Worksheet] = []  # without chart sheets, which have no cells
        if "workbook.xml" not in self._archive:
            message = f"{file.path} is a zip archive but no xlsx workbook. It may be .xlsb or .ods."
            raise StepError("unsupported_file", f"{message} Save it as .xlsx or CSV.")
        self._read_index()

    def _read_index(self) -> None:
        links = {}
        elements = self._archive.read_elements("workbook.xml.rels", depth=1)
        sheet_links = (element for _, element in elements if element.get("Type", "").endswith("/worksheet"))
        for count, element in enumerate(sheet_links, 1):
            self._check_sheet_count(count)
            links[element.get("Id")] = element.get("Target", "")
        count = 0
        for _, element in self._archive.read_elements("workbook.xml", depth=2):
            self._from_1904 |= element.get("date1904") in _TRUE
            self._awaits_calculation |= element.get("fullCalcOnLoad") in _TRUE
            if strip_namespace(element.tag) != "sheet":
                continue
            self._check_sheet_count(count := count + 1)
            link = next((value for key, value in element.items() if key.endswith("}id")), "")
            if part := links.pop(link, ""):
                is_visible = element.get("state", "visible") == "visible"
                self.worksheets.append(Worksheet(_unescape(element.get("name", "")), part, is_visible))

    def _check_sheet_count(self, count: int) -> None:
        if count > MAX_SHEETS:
            message = f"{self._file.path} has more than the limit of {MAX_SHEETS:,} sheets."
            raise StepError("file_too_large", f"{message} Save the one to load as a workbook of its own.")

    def is_filled(self, part: str) -> bool:
        return any(len(cell) for row in self._read_rows(part) for cell in row)

    def find_merges(self, part: str, line: int) -> Iterator[range]:
        """Yield the columns of each merged cell in one row. A sheet lists its merges after all its rows."""
        merge = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})%d:([A-Z]{1,3})%d["']""" % (line, line))
        tail = b""
        for chunk in self._archive.read_chunks(part):
            for first, last in merge.findall(tail + chunk):
                yield range(_number_column(first.decode()), _number_column(last.decode()) + 1)
            tail = chunk[-100:]

    def read_lines(self, part: str) -> Iterator[SheetRow]:
        """Yield the non-blank rows."""
        if "sharedStrings.xml" in self._archive:
            self._archive.measure("sharedStrings.xml", kept=True)
        number = total = 0
        for row in self._read_rows(part):
            try:
                first_cell = row[0].get("r", "") if len(row) else ""
                number = int(row.get("r") or first_cell.lstrip(ascii_letters) or number + 1)
                cells = self._read_cells(row, number, part) if len(row) else {}
            except (ValueError, IndexError):
                raise refuse_damaged(self._file.path) from None
            if not cells:
                continue
            # A shared string is stored once, but takes memory for each cell that uses it.
            texts = [text for text, _ in cells.values()]
            size = sum(map(len, texts))
            if size > MAX_ROW_CHARACTERS:
                raise refuse_long_row(self._file.path, number)
            if (total := total + size) > MAX_DECOMPRESSED_BYTES:
                check_decompressed_size(total, self._file)
            if not all(map(str.isspace, texts)):
                yield number, cells

    def _read_rows(self, part: str) -> Iterator[Element]:
        for parent, row in self._archive.read_elements(part, depth=2, kept=False):
            if parent.tag.endswith("sheetData"):
                yield row

    def _read_cells(self, row: Element, number: int, part: str) -> dict[int, Cell]:
        namespace = row.tag.removesuffix("row")
        value_tag, formula_tag = f"{namespace}v", f"{namespace}f"
        cells: dict[int, Cell] = {}
        column = -1
        for cell in row.findall(f"{namespace}c"):
            place = cell.get("r")
            column = _number_column(place.rstrip(digits)) if place else column + 1
            if not len(cell):
                continue
            kind, value = cell.get("t", "n"), cell.findtext(value_tag)
            if not value and (inline := cell.find(f"{namespace}is")) is not None:
                made = _read_text(inline), _WRITTEN
            elif not value:
                if kind != "str" and cell.find(formula_tag) is not None:
                    raise _refuse_uncalculated(f"cell {place}" if place else f"row {number}", self._file.path)
                continue
            elif value == "0" and cell.find(formula_tag) is not None and not self._has_results(part):
                made = value, Origin.UNCALCULATED
            elif kind == "n":
                shown = self._styles.get(int(style) if (style := cell.get("s")) else 0)
                if not shown and value.isdecimal() and value.isascii() and value[0] != "0":
                    made = value, _EXACT
                else:
                    made = self._read_number(value, shown)
            elif kind == "s":
                made = self._get_text(int(value)), _WRITTEN
            else:
                made = _read_other(value, kind)
            if made[0]:
                cells[column] = made
        return cells

    def _read_number(self, value: str, shown: FormatKind | None) -> Cell:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or "_" in value:
            return value, _WRITTEN
        if shown:
            return _format_serial(number, shown, from_1904=self._from_1904)
        if not number.is_integer():
            text = repr(number)
            return dump(Decimal(text)) if "e" in text else text, _EXACT
        if value.removeprefix("-").isdecimal():
            return str(int(value)), _EXACT
        return dump(int(number) if abs(number) < 2**53 else Decimal(repr(number))), _EXACT

    def _find_results(self, part: str) -> bool:
        """Whether formulas have real results. Some libraries save 0 for each, and ask for a recalculation."""
        return not self._awaits_calculation or any(
            cell.find("{*}f") is not None and cell.findtext("{*}v") != "0"
            for row in self._read_rows(part)
            for cell in row
        )

    @cached_property
    def _styles(self) -> dict[int, FormatKind]:
        """The styles that show a date or a time."""
        if "styles.xml" not in self._archive:
            return {}
        formats = {str(number): shown for number, shown in BUILT_IN_FORMATS.items()}
        used = []
        for parent, element in self._archive.read_elements("styles.xml", depth=2):
            if parent.tag.endswith("numFmts"):
                code = element.get("formatCode", "")[:MAX_FORMAT_CHARACTERS]
                formats[element.get("numFmtId", "")] = read_format(code)
            elif parent.tag.endswith("cellXfs"):
                used.append(element.get("numFmtId", "0"))
        shown = (formats.get(number, FormatKind.NUMBER) for number in used)
        return {index: one for index, one in enumerate(shown) if one is not FormatKind.NUMBER}

    @cached_property
    def _unread_texts(self) -> Iterator[str]:
        items = self._archive.read_elements("sharedStrings.xml", depth=1)
        return (_read_text(item) for _, item in items if item.tag.endswith("si"))

    def _get_text(self, index: int) -> str:
        """Return a shared string. They are mostly listed in order of use, so they are read only as needed."""
        if index >= len(self._texts):
            self._texts.extend(islice(self._unread_texts, index + 100 - len(self._texts)))
        return self._texts[index]


def _read_other(value: str, kind: str) -> Cell:
    match kind:
        case "b":
            return "true" if value.strip() in _TRUE else "false", _EXACT
        case "e":
            # Lookups that find nothing are routine, and count as missing values do in a CSV file.
            return value, _WRITTEN if value == "#N/A" else Origin.FORMULA_ERROR
        case "d":
            return format_iso(value.strip())
        case _:
            return _unescape(value), _WRITTEN


def _refuse_uncalculated(where: str, path: str) -> StepError:
    return StepError(
        "uncalculated_formula",
        f"The formula in {where} of {path} was saved without its result. "
        "Open the workbook in a spreadsheet program, and save it again.",
    )


def _read_text(item: Element) -> str:
    """Return the text of a plain or rich string, without the phonetic guide that Japanese text can have."""
    tag = item.tag[:-2] + "t"
    if len(item) == 1 and item[0].tag == tag and (text := item[0].text or "") == text.strip():
        return _unescape(text)
    runs = (child if child.tag == tag else child.find(tag) for child in item if not child.tag.endswith("rPh"))
    texts = [
        run.text if run.get(_SPACE) == "preserve" else run.text.strip(" \t\r\n")
        for run in runs
        if run is not None and run.text
    ]
    return _unescape("".join(texts))


def _unescape(text: str) -> str:
    if "_x" not in text:
        return text
    return _ESCAPE.sub(lambda found: bytes.fromhex(found[1][:4] + found[1][7:]).decode("utf-16-be"), text)


@lru_cache(maxsize=20_000)
def _number_column(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[:4].upper()[::-1])) - 1
