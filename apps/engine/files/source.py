"""A file that a connector has found, its unpacked bytes, and what every format makes of them."""

import gzip
import hashlib
import io
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa

from apps.engine.columns import Batch, Column
from apps.engine.definition.files import find_format, is_packed
from apps.engine.errors import StepError

Log = Callable[[str], None]

MAX_COLUMNS = 2_000
MAX_ROW_CHARACTERS = 8_000_000
# A packed file may grow to whichever is larger.
MAX_UNPACKED_BYTES = 100_000_000
MAX_UNPACKED_RATIO = 250

# A cell's origin: text as someone wrote it, a value whose type the file states, or a formula's error.
WRITTEN, EXACT, FAULTY = range(3)


@dataclass(frozen=True)
class SourceFile:
    path: str  # relative to the connection's folder
    size: int
    open: Callable[[], BinaryIO]  # called once for each pass over the file
    modified: datetime = field(default_factory=lambda: datetime.now(UTC))
    # Raises if the step must stop. Work that yields no batches for a long time calls it.
    check: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    # What a format found out by reading the whole file, kept for its later passes.
    surveys: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    version: str = ""  # where the store tells contents apart better than size and date do

    @property
    def stamp(self) -> str:
        """It changes when the file does."""
        return f"{self.size} {self.modified} {self.version}".strip()

    @property
    def packed(self) -> bool:
        return is_packed(self.path)

    @property
    def extension(self) -> str:
        return find_format(self.path)

    def digest(self) -> str:
        """The SHA-256 of the file as it is stored."""
        digest = hashlib.sha256()
        with self.open() as stream:
            while piece := stream.read(1 << 20):
                self.check()
                digest.update(piece)
        return digest.hexdigest()


@dataclass(frozen=True)
class CellBatch(Batch):
    """Rows from a format in which the number 1.234 and the text "1.234" are different things."""

    origins: pa.RecordBatch = field(kw_only=True)  # one for each cell of `data`

    def filter(self, mask: pa.BooleanArray) -> "CellBatch":
        data, lines, origins = (part.filter(mask) for part in (self.data, self.lines, self.origins))
        return replace(self, data=data, lines=lines, origins=origins)


@dataclass(frozen=True)
class Sheet:
    """One pass over a file: its column names, then its rows as the text that was written."""

    names: Sequence[str]
    batches: Iterator[Batch]
    # Whether the file as a whole suggests that 1.234 might be over a thousand.
    hints_decimal_comma: bool = False
    # The columns whose types the file states.
    columns: Mapping[str, Column] = field(default_factory=dict)
    # The columns that the file marks as text, in a format that has numbers but no dates.
    quoted: Collection[str] = ()
    # Whether a column that the file never mentions is NULL, and not missing.
    sparse: bool = False
    # Whether the file says in so many words that there are no rows, and so was not just cut short.
    is_empty_list: bool = False


def refuse_wide(path: str) -> StepError:
    return StepError("too_many_columns", f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")


def check_unpacked_size(size: int, file: SourceFile, *, ceiling: int | None = None) -> None:
    limit = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * file.size)
    if size > (limit := min(limit, ceiling or limit)):
        message = f"{file.path} unpacks past the limit of {limit:,} bytes. Supply it unpacked, or in parts."
        raise StepError("file_too_large", message)


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: BinaryIO, file: SourceFile) -> None:
        self._stream = gzip.GzipFile(fileobj=packed, mode="rb")
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            message = f"{self._file.path} is not a complete gzip file. Check that it was copied whole."
            raise StepError("damaged_file", message) from None
        check_unpacked_size(self._stream.tell(), self._file)
        return count


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[BinaryIO]:
    with file.open() as stream:
        yield io.BufferedReader(_Unpacked(stream, file)) if file.packed else stream


@contextmanager
def open_seekable(file: SourceFile) -> Iterator[BinaryIO]:
    with open_bytes(file) as stream:
        if not file.packed:
            yield stream
            return
        with TemporaryFile() as unpacked:
            copyfileobj(stream, unpacked)
            unpacked.seek(0)
            yield unpacked
