"""A file that a connector has found, its unpacked bytes, and what every format makes of them."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from apps.engine.columns import Batch
from apps.engine.errors import StepError

MAX_COLUMNS = 2_000
MAX_ROW_CHARACTERS = 8_000_000
# A packed file may grow to whichever is larger.
MAX_UNPACKED_BYTES = 100_000_000
MAX_UNPACKED_RATIO = 250


@dataclass(frozen=True)
class SourceFile:
    path: str  # relative to the connection's folder
    size: int
    open: Callable[[], BinaryIO]  # called once for each pass over the file

    @property
    def packed(self) -> bool:
        return self.path.lower().endswith(".gz")

    @property
    def extension(self) -> str:
        return self.path.lower().removesuffix(".gz").rpartition(".")[2]


@dataclass(frozen=True)
class Sheet:
    """One pass over a file: its column names, then its rows as the text that was written."""

    names: Sequence[str]
    batches: Iterator[Batch]
    # Whether the file as a whole suggests that 1.234 might be over a thousand.
    hints_decimal_comma: bool = False


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: BinaryIO, file: SourceFile) -> None:
        self._stream = gzip.GzipFile(fileobj=packed, mode="rb")
        self._path = file.path
        self._limit = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * file.size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            message = f"{self._path} is not a complete gzip file. Check that it was copied whole."
            raise StepError("damaged_file", message) from None
        if self._stream.tell() > self._limit:
            message = f"{self._path} unpacks past the limit of {self._limit:,} bytes. Unpack it first."
            raise StepError("file_too_large", message)
        return count


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[BinaryIO]:
    with file.open() as stream:
        yield io.BufferedReader(_Unpacked(stream, file)) if file.packed else stream
