"""Keeps batches of rows in temporary files."""

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from os import SEEK_END
from shutil import disk_usage
from tempfile import TemporaryFile, gettempdir
from typing import Any, Generic

from typing_extensions import TypeVar

from apps.engine.columns import Batch
from apps.engine.errors import StepError
from apps.engine.formats.read.source import Log, ParsedFile

T = TypeVar("T", default=Batch)

# Past this, or half of the free space, `Spool.keep` has a file parsed again instead.
MAX_KEPT_BYTES = 1_000_000_000


def explain_spool_failure(error: OSError) -> StepError:
    message = f"The rows could not be set aside in the worker's temporary folder: {error.strerror}."
    return StepError("spool_failed", message, transient=True)


class BatchFile(Generic[T]):
    """Keeps batches in an anonymous temporary file."""

    def __init__(self) -> None:
        self.file = TemporaryFile()  # noqa: SIM115
        self.offsets: list[int] = []

    def put(self, batch: T) -> int:
        """Store a batch, and return its number."""
        try:
            self.offsets.append(self.file.seek(0, SEEK_END))
            pickle.dump(batch, self.file, pickle.HIGHEST_PROTOCOL)
            self.file.flush()
        except OSError as error:
            raise explain_spool_failure(error) from None
        return len(self.offsets) - 1

    def get(self, number: int) -> T:
        self.file.seek(self.offsets[number])
        batch: T = pickle.load(self.file)  # safe, since the file has no name and only we write it
        return batch

    def has_room(self) -> bool:
        """Whether the file is within the limit, and smaller than the space that is left beside it."""
        return self.file.tell() <= min(MAX_KEPT_BYTES, disk_usage(gettempdir()).free)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


class Spool:
    """Keeps the rows of files that are slow to parse, for the passes after the first."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        # For each file that was recorded to its end, its sheet and what it logged.
        self._saved: dict[str, tuple[ParsedFile, list[str]]] = {}
        self._kept: dict[str, list[int]] = {}
        self._is_full = False

    def __contains__(self, path: str) -> bool:
        return path in self._saved

    @cached_property
    def _batches(self) -> BatchFile[Any]:
        return self._stack.enter_context(closing(BatchFile()))

    def keep(self, path: str, parse: Callable[[], Iterator[T]]) -> Generator[T, None, None]:
        """Yield what `parse` does. Once that has run to its end it is not run again, if there was room."""
        if path in self._kept:
            yield from map(self._batches.get, self._kept[path])
            return
        numbers = []
        for block in parse():
            if not self._is_full:
                try:
                    numbers.append(self._batches.put(block))
                    self._is_full = not self._batches.has_room()
                except (StepError, OSError):
                    # After a failed write, the file cannot even be read.
                    self._is_full, self._kept, self._saved = True, {}, {}
                if self._is_full and not self._kept:
                    with suppress(OSError):
                        self._batches.close()  # Other rows may need the space.
            yield block
        if not self._is_full:
            self._kept[path] = numbers

    def record(self, path: str, parsed: ParsedFile, messages: list[str]) -> ParsedFile:
        """Return the same parsed file, but keep its batches as they are read, if there is room."""

        def save() -> Iterator[Batch]:
            yield from self.keep(path, lambda: parsed.batches)
            if path in self._kept:
                self._saved[path] = parsed, messages

        return replace(parsed, batches=save())

    @contextmanager
    def replay(self, path: str, log: Log) -> Iterator[ParsedFile]:
        parsed, messages = self._saved[path]
        for message in messages:
            log(message)
        yield replace(parsed, batches=map(self._batches.get, self._kept[path]))
