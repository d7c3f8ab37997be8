"""Looks over a workbook's XML before it is parsed, since the parser holds a whole sheet as a full grid."""

import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename
from typing import IO, BinaryIO
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from apps.engine.errors import StepError
from apps.engine.files.source import MAX_COLUMNS, SourceFile, check_unpacked_size, refuse_wide

MAX_CELLS = 10_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_INDEX_BYTES = 10_000_000
_CELL = rb"<(?:\w+:)?c\s"
_FILLED = re.compile(_CELL + rb"""(?:[^>]*?\s)??r=["']([A-Za-z]+)(\d{1,10})["'][^>]*+(?<!/)>(?!</)""")
_UNPLACED = re.compile(rb"<(?:\w+:)?c(?![^>]*\sr=)(?:\s[^>]*)?(?<!/)>")
_ROW = re.compile(rb"""<(?:\w+:)?row\b(?:[^>]*?\sr=["'](\d{1,10}))?""")
_SHARED = re.compile(rb"""\st=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d{1,10})""")
_UNCALCULATED = re.compile(
    _CELL + rb'r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>'
)


@dataclass(frozen=True)
class Extent:
    """How far a sheet's values really reach, whatever size it states."""

    rows: int = 0
    columns: int = 0
    uncalculated: str = ""  # a cell whose formula was saved without its result
    shared_bytes: int = 0  # of text that is stored once, but unpacked for each cell that has it

    def check(self, where: str) -> None:
        if self.columns > MAX_COLUMNS:
            raise refuse_wide(where)
        if self.rows * self.columns > MAX_CELLS:
            raise StepError(
                "file_too_large",
                f"{where} reaches row {self.rows:,} and column {self.columns:,}, past the limit of "
                f"{MAX_CELLS:,} cells. Delete any stray cell out there, or save the sheet as CSV.",
            )


def refuse_damaged(path: str) -> StepError:
    return StepError(
        "damaged_file",
        f"{path} is not an xlsx workbook that can be read. Check that it was copied whole and has no "
        "password, or set `format` if it is something else.",
    )


def measure_sheets(stream: BinaryIO, file: SourceFile) -> dict[str, Extent]:
    try:
        with ZipFile(stream) as archive:
            size = sum(part.file_size for part in archive.infolist())
            check_unpacked_size(size, file, ceiling=MAX_WORKBOOK_BYTES)
            # A part that is larger than it states fails its checksum.
            if archive.testzip():
                raise refuse_damaged(file.path)
            lengths = _measure_shared_texts(archive)
            return {name: _measure(archive, part, file, lengths) for name, part in _list_sheets(archive)}
    except (BadZipFile, KeyError, ElementTree.ParseError, zlib.error, EOFError, RuntimeError):
        raise refuse_damaged(file.path) from None


def _list_sheets(archive: ZipFile) -> Iterator[tuple[str, str]]:
    parts = {basename(name.replace("\\", "/")).lower(): name for name in archive.namelist()}

    def parse(name: str) -> ElementTree.Element:
        with archive.open(parts[name]) as part:
            return ElementTree.fromstring(part.read(MAX_INDEX_BYTES))

    targets = {link.get("Id"): link.get("Target", "") for link in parse("workbook.xml.rels")}
    for sheet in parse("workbook.xml").iterfind("{*}sheets/{*}sheet"):
        link = next((value for key, value in sheet.items() if key.endswith("}id")), "")
        if targets.get(link):
            yield sheet.get("name", ""), parts[basename(targets[link]).lower()]


def _measure_shared_texts(archive: ZipFile) -> Sequence[int]:
    lengths = array("q", [0])
    for name in archive.namelist():
        if name.lower().endswith("sharedstrings.xml"):
            with archive.open(name) as part:
                while piece := part.read(1_000_000):
                    piece += _read_to_end_of_tag(part)
                    first, *others = re.split(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>", piece)
                    lengths[-1] += len(first)
                    lengths.extend(map(len, others))
    return lengths


def _read_to_end_of_tag(part: IO[bytes]) -> bytes:
    rest = b""
    while len(rest) < 20 and not rest.endswith(b">") and (byte := part.read(1)):
        rest += byte
    return rest


def _measure(archive: ZipFile, name: str, file: SourceFile, lengths: Sequence[int]) -> Extent:
    rows = columns = shared = row = 0
    uncalculated = ""
    tail = b""
    with archive.open(name) as part:
        while piece := part.read(1_000_000):
            file.check()
            text = tail + piece
            if cells := _FILLED.findall(text):
                rows = max(rows, *(int(number) for _, number in cells))
                columns = max(columns, *map(_number_column, {letters for letters, _ in cells}))
            if _UNPLACED.search(text):
                # A cell that states no place follows the one before it.
                for number in _ROW.findall(piece):
                    row = int(number or row + 1)
                rows = max(rows, row)
                columns = max(columns, *(len(_UNPLACED.findall(line)) for line in text.split(b"row>")))
            shared += sum(
                lengths[index] for index in map(int, _SHARED.findall(piece)) if index < len(lengths)
            )
            if not uncalculated and b"<f" in text and (found := _UNCALCULATED.search(text)):
                uncalculated = found[1].decode()
            tail = piece[-10_000:]
    return Extent(rows, columns, uncalculated, shared)


def _number_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters[:4].upper()[::-1]))
