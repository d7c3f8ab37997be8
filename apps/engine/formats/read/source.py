"""A source file, its decompressed bytes, and the rows that every format's reader returns."""

import hashlib
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import IntEnum, auto
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import pyarrow as pa

from apps.engine.columns import Batch, Column
from apps.engine.compression import BadGzip, GunzipReader, NotGzip
from apps.engine.definition.files import find_format, is_gzipped
from apps.engine.errors import StepError
from apps.engine.values.rules import Problem

if TYPE_CHECKING:
    from apps.engine.formats.read.json_records import Records

Log = Callable[[str], None]
T = TypeVar("T")

BATCH_CELLS = 100_000
BATCH_CHARACTERS = 2_000_000
MAX_COLUMNS = 2_000
MAX_ROW_CHARACTERS = 8_000_000
# A compressed file may expand to the larger of these two limits.
MAX_DECOMPRESSED_BYTES = 100_000_000
MAX_COMPRESSION_RATIO = 250

# Files up to the first size are fetched once for all passes, as far as they fit in the second.
SMALL_FILE_BYTES, KEPT_BYTES = 256 * 1024, 32_000_000

# If this many bytes decompress from a hundredth of the size, the whole gzip file is measured first.
WATCHED_BYTES = 1_000_000


class Origin(IntEnum):
    """Whether a cell is plain text, a typed value or an error."""

    WRITTEN = auto()  # text as someone wrote it
    EXACT = auto()  # a value whose type the file states
    FORMULA_ERROR = auto()
    UNCALCULATED = auto()
    NO_DATE = auto()
    FAR_DATE = auto()
    NOT_UTF8 = auto()
    REPEATED_KEY = auto()


# Each rejects its row, but only where the step reads the cell's column.
CELL_PROBLEMS = {
    Origin.FORMULA_ERROR: Problem(
        "cell_error", "The cell holds a formula's error. Fix it, or list the error in `null_values`."
    ),
    Origin.UNCALCULATED: Problem(
        "cell_error",
        "The formula was saved without its result. Open the workbook in a spreadsheet program, and save it.",
    ),
    Origin.NO_DATE: Problem(
        "cell_error",
        "The cell is formatted as a date, but its number is no real day from 1900 to 9999. "
        "Enter an earlier date as text, or change the cell's format.",
    ),
    Origin.FAR_DATE: Problem("cell_error", "The date is not within the years 1 to 9999."),
    Origin.NOT_UTF8: Problem("cell_error", "The text is not UTF-8. Write the column as UTF-8, or as bytes."),
    Origin.REPEATED_KEY: Problem("repeated_key", "The record has the same key twice."),
}


@dataclass(frozen=True)
class SourceFile:
    path: str  # relative to the connection's folder
    size: int
    open: Callable[[], BinaryIO]  # called once for each pass over the file
    modified: datetime = field(default_factory=lambda: datetime.now(UTC))
    # Raises if the step must stop. Call it during long work that yields no batches.
    check: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    # The results of scanning the whole file, kept for later passes.
    scans: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    version: str = ""  # such as an ETag, which identifies the content better than size and date do
    # Takes the text of the header, and returns whether the file's empty rows are known to be data.
    has_empty_data: Callable[[str], bool] = field(default=lambda header: False, compare=False, repr=False)
    # Folded names in which letter case counts, since another file has them in two cases.
    case_sensitive: frozenset[str] = frozenset()
    # Yields JSON records that are split already, in place of the file's bytes.
    records: Callable[[], Iterator["Records"]] | None = field(default=None, compare=False, repr=False)

    @property
    def stamp(self) -> str:
        """A text that changes whenever the file changes."""
        return f"{self.size} {self.modified} {self.version}".strip()

    @property
    def compressed(self) -> bool:
        return is_gzipped(self.path)

    @property
    def extension(self) -> str:
        return find_format(self.path)

    def count_allowed_bytes(self, ratio: int) -> int:
        return max(MAX_DECOMPRESSED_BYTES, ratio * self.size)

    def digest(self) -> str:
        """Return the SHA-256 of the file as it is stored."""
        digest = hashlib.sha256()
        with self.open() as stream:
            while chunk := stream.read(1 << 20):
                self.check()
                digest.update(chunk)
        return digest.hexdigest()


@dataclass(frozen=True)
class CellBatch(Batch):
    """Rows from a format in which the number 1.234 and the text "1.234" are different things."""

    origins: pa.RecordBatch = field(kw_only=True)  # one for each cell of `data`

    def filter(self, mask: pa.BooleanArray) -> "CellBatch":
        data, lines, origins = (part.filter(mask) for part in (self.data, self.lines, self.origins))
        return replace(self, data=data, lines=lines, origins=origins)


@dataclass(frozen=True)
class ParsedFile:
    """One pass over a file: its column names, then its rows as the text that was written."""

    names: Sequence[str]
    batches: Iterator[Batch]
    # Whether the file as a whole suggests that 1.234 might be over a thousand.
    suggests_decimal_comma: bool = False
    # The columns whose types the file states.
    columns: Mapping[str, Column] = field(default_factory=dict)
    # The columns that the file marks as text, in a format that has numbers but no dates.
    quoted: Collection[str] = ()
    # The columns that hold only nulls, and the folded names of the objects that were flattened.
    blank: Collection[str] = ()
    objects: Collection[str] = ()
    # Whether a column that the file never mentions is NULL, and not missing.
    sparse: bool = False
    # Whether the file explicitly holds an empty list, and so was not just truncated.
    is_empty_list: bool = False
    # Whether its numbers are a spreadsheet's floats, whose digits past the fifteenth are rounding noise.
    has_float_error: bool = False
    # The detected separator, if a column name holds another one that could be detected in a later file.
    close_separator: str = ""
    # Replaces `batches` where reading fewer columns is cheaper. It may return extra columns.
    read_only: Callable[[Sequence[str]], Iterator[Batch]] | None = None
    # The same for time columns. It skips batches that hold only whole microseconds from 1678 to 2261.
    read_unusual_times: Callable[[Sequence[str]], Iterator[Batch]] | None = None
    # Whether parsing it again would cost far more than keeping its rows on disk.
    is_slow: bool = False


def keep_small(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Return the files, of which the small ones stay in memory once they are read."""
    room = KEPT_BYTES

    def keep(file: SourceFile) -> SourceFile:
        nonlocal room
        if file.size > min(SMALL_FILE_BYTES, room):
            return file
        room -= file.size
        content = None

        def reopen() -> BinaryIO:
            nonlocal content
            if content is None:
                with file.open() as stream:
                    content = stream.read(file.size + 1)
            if len(content) != file.size:
                raise refuse_changed(file.path)
            return io.BytesIO(content)

        return replace(file, open=reopen)

    return list(map(keep, files))


def refuse_wide(path: str) -> StepError:
    return StepError("too_many_columns", f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")


def refuse_changed(path: str) -> StepError:
    message = f"{path} changed while it was being read. Run again when it is complete."
    return StepError("file_changed", message, transient=True)


def group_rows(rows: Iterable[T], width: int, measure: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield rows in lists of about one batch each. `measure` returns a row's length in characters."""
    held: list[T] = []
    size = 0
    for row in rows:
        held.append(row)
        size += measure(row)
        if size > BATCH_CHARACTERS or len(held) * max(width, 10) >= BATCH_CELLS:
            yield held
            held, size = [], 0
    if held:
        yield held


def check_decompressed_size(
    size: int, file: SourceFile, *, ratio: int = MAX_COMPRESSION_RATIO, ceiling: int | None = None
) -> None:
    limit = file.count_allowed_bytes(ratio)
    if size > (limit := min(limit, ceiling or limit)):
        message = f"{file.path} expands past the limit of {limit:,} bytes. Supply it as plain CSV or JSON."
        raise StepError("file_too_large", message)


def _gunzip(compressed: BinaryIO, file: SourceFile) -> BinaryIO:
    watched = 0, 0  # the decompressed and the compressed position at the last check

    def check_ratio(size: int) -> None:
        nonlocal watched
        if size > MAX_DECOMPRESSED_BYTES:
            # Use the ratio of the part read so far, so that a large file is refused as early as a small one.
            check_decompressed_size(size, replace(file, size=compressed.tell()))
        if size - watched[0] < WATCHED_BYTES:
            return
        if compressed.tell() - watched[1] < WATCHED_BYTES / 100 and "measured" not in file.scans:
            # Decompressing the whole file reaches the limit far sooner than parsing its rows would.
            file.scans["measured"] = True
            with open_bytes(file) as stream:
                while stream.read(WATCHED_BYTES):
                    file.check()
        watched = size, compressed.tell()

    return io.BufferedReader(GunzipReader(compressed, check_ratio))


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[BinaryIO]:
    try:
        with file.open() as stream:
            yield _gunzip(stream, file) if file.compressed else stream
    except NotGzip:
        message = f"{file.path} is not compressed with gzip, although its name says so."
        raise StepError("unknown_format", f"{message} Take .gz off the name, or compress it.") from None
    except BadGzip:
        message = f"{file.path} is not a complete gzip file. Check that it was copied whole."
        raise StepError("damaged_file", message) from None


@contextmanager
def open_seekable(file: SourceFile) -> Iterator[BinaryIO]:
    with open_bytes(file) as stream:
        if not file.compressed:
            yield stream
            return
        with TemporaryFile() as decompressed:
            copyfileobj(stream, decompressed)
            decompressed.seek(0)
            yield decompressed
