"""Reads the XML parts in a workbook's zip archive. Each is measured first, then parsed as a stream."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from apps.engine.errors import StepError
from apps.engine.formats.read.source import SourceFile, check_decompressed_size
from apps.engine.formats.read.xlsx.elements import MAX_ELEMENT_BYTES, Elements, ElementTooLong, split_elements

# Chunks start small and double, since one pass reads only the header.
FIRST_CHUNK_BYTES = 64_000
CHUNK_BYTES = 1_000_000
# Time and memory grow with the number of tags, and empty tags compress to almost nothing.
MAX_TAGS = 1_000_000
MAX_TAGS_PER_BYTE = 40
# The same limits, for the parts that are kept in memory.
MAX_KEPT_TAGS_PER_BYTE = 8
MAX_KEPT_BYTES = 1_000_000_000


def refuse_damaged(path: str) -> StepError:
    message = f"{path} is not an xlsx workbook that can be read. Check that it was copied whole."
    return StepError("damaged_file", f"{message} Set `format` if it is something else.")


class Archive:
    def __init__(self, stream: BinaryIO, file: SourceFile) -> None:
        self.file = file
        with self._reading():
            self._zip = ZipFile(stream)
        check_decompressed_size(sum(part.file_size for part in self._zip.infolist()), file)
        self._parts = {_fold(part.filename): part for part in self._zip.infolist()}
        # For each part that has been measured, its number of tags and its compressed size.
        self._sizes: dict[str, tuple[int, int]] = file.scans.setdefault("workbook parts", {})

    def __contains__(self, name: str) -> bool:
        return _fold(name) in self._parts

    def read_chunks(self, name: str) -> Iterator[bytes]:
        size = FIRST_CHUNK_BYTES
        with self._reading(), self._zip.open(self._parts[_fold(name)]) as part:
            while chunk := part.read(size):
                self.file.check()
                yield chunk
                size = min(2 * size, CHUNK_BYTES)

    def read_elements(self, name: str, *, depth: int, kept: bool = True) -> Iterator[Elements]:
        """Yield a part in runs of whole elements at `depth` below the root."""
        self.measure(name, kept=kept)
        with self._reading():
            yield from split_elements(self.read_chunks(name), depth)

    def measure(self, name: str, *, kept: bool) -> None:
        """Refuse a part that is past a limit, declares entities or fails its checksum."""
        if _fold(name) in self._sizes:
            return
        with self._reading():
            part = self._parts[_fold(name)]
            next(iterparse(io.BytesIO(next(self.read_chunks(name), b"")), ["start"], forbid_dtd=True))
        if kept:
            check_decompressed_size(part.file_size, self.file, ceiling=MAX_KEPT_BYTES)
        tags, limit = 0, self._count_allowed_tags(part, kept=kept)
        for chunk in self.read_chunks(name):
            if (tags := tags + int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("<")))) > limit:
                raise StepError(
                    "file_too_large",
                    f"{self.file.path} expands past the limit of {limit:,} XML tags for a file of its size. "
                    "Open it in a spreadsheet program and save it again, or save the sheet as CSV.",
                )
        self._sizes[_fold(name)] = tags, part.compress_size

    def _count_allowed_tags(self, part: ZipInfo, *, kept: bool) -> int:
        compressed = min(part.compress_size + sum(size for _, size in self._sizes.values()), self.file.size)
        left = max(MAX_TAGS, MAX_TAGS_PER_BYTE * compressed) - sum(tags for tags, _ in self._sizes.values())
        return min(left, max(MAX_TAGS, MAX_KEPT_TAGS_PER_BYTE * self.file.size)) if kept else left

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, DefusedXmlException):
            raise StepError(
                "unsupported_file",
                f"{self.file.path} uses a zip password, a compression method or an XML document type that is "
                "not supported. Open it in a spreadsheet program, and save it again as .xlsx.",
            ) from None
        except ElementTooLong:
            message = f"A row or a text in {self.file.path} is past the limit of"
            raise StepError("row_too_long", f"{message} {MAX_ELEMENT_BYTES:,} bytes of XML.") from None
        except (ParseError, ExpatError, UnicodeError):
            raise StepError(
                "damaged_file",
                f"The XML inside {self.file.path} is not well formed, as when a text holds a control "
                "character. Fix the program that wrote it, or repair it in a spreadsheet program.",
            ) from None
        except (BadZipFile, LookupError, ValueError, zlib.error, EOFError):
            raise refuse_damaged(self.file.path) from None


def _fold(name: str) -> str:
    """Normalize a part's name. Programs disagree on letter case, slashes and where a relative path starts."""
    *folders, base = name.replace("\\", "/").lower().split("/")
    # A chart sheet and a worksheet can both be sheet1.xml.
    return f"{folders[-1]}/{base}" if folders and folders[-1].endswith("sheets") else base
