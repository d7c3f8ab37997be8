"""The base class of the file format writers."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, fold_name
from apps.engine.definition.files import FileTargetOptions, is_gzipped
from apps.engine.errors import StepError
from apps.engine.formats.read.source import SourceFile, open_bytes


@dataclass
class Writer(ABC):
    """Writes one file from start to end: the rows of `old`, if there is one to append to, then the new."""

    path: str
    options: FileTargetOptions
    names: Sequence[str]
    old: SourceFile | None
    check: Callable[[], None]  # raises if the step must stop
    keeps_types = False
    guessed: Collection[str] = ()  # the names whose source states no type
    # Set by `write` in a format where a row of NULLs looks like a stray empty row.
    has_empty_rows = False
    has_stray_rows = False
    digest = ""

    @abstractmethod
    def list_target_columns(self) -> list[Column | None]:
        """Return the target column for each name, or None where the source decides the type."""

    def list_json_arrays(self, columns: Sequence[Column]) -> list[str]:
        """Return the names of the database array columns that should be read as JSON."""
        return []

    def reject_unfit(self, batches: Iterator[Batch], columns: Sequence[Column]) -> Iterator[Batch]:
        """Reject the rows that the file cannot hold exactly."""
        return batches

    @abstractmethod
    def write(self, stream: BinaryIO, batches: Iterator[Batch], columns: Sequence[Column]) -> None: ...

    @abstractmethod
    def write_empty(self, stream: BinaryIO) -> None:
        """Write the old file's columns, without its rows."""

    def match(self, existing: Sequence[str]) -> list[int | None]:
        """Return, for each of the old file's columns, the index of the source column of that name."""
        places = {fold_name(name): index for index, name in enumerate(self.names)}
        known = set(map(fold_name, existing))
        if unknown := [name for name in self.names if fold_name(name) not in known]:
            raise StepError(
                "unknown_column",
                f"{self.path} has no column named {', '.join(unknown)}, so the rows cannot be appended. "
                "Leave such columns out, or write to a new file.",
            )
        return [places.get(fold_name(name)) for name in existing]

    @contextmanager
    def compressing(self, stream: BinaryIO) -> Iterator[BinaryIO]:
        if not is_gzipped(self.path):
            yield stream
            return
        with gzip.GzipFile("", "wb", 6, stream, mtime=0) as compressed:
            yield cast(BinaryIO, compressed)

    @contextmanager
    def appending_to_old(self, stream: BinaryIO, newline: bytes = b"\n") -> Iterator[BinaryIO]:
        """Copy the old file's text, and yield a stream that is at the start of a new line."""
        last = b"\n"
        with self.compressing(stream) as text:
            if self.old:
                with open_bytes(self.old) as old:
                    while chunk := old.read(1 << 20):
                        self.check()
                        text.write(chunk)
                        last = chunk[-1:]
            if last not in b"\r\n":
                text.write(newline)
            yield text


def write_lines(stream: BinaryIO, lines: pa.StringArray, newline: str = "\n") -> None:
    if len(lines):
        whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), newline)
        stream.write(whole[0].as_buffer())
        stream.write(newline.encode())
