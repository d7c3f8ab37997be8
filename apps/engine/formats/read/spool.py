"""Keeps the rows of files that are slow to parse in a temporary file, for the passes after the first."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from tempfile import TemporaryFile
from typing import BinaryIO

from apps.engine.columns import Batch
from apps.engine.formats.read.source import Log, ParsedFile


class Spool:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        # For each file that was read to its end: its sheet, where its batches start, and what it logged.
        self._saved: dict[str, tuple[ParsedFile, list[int], list[str]]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._saved

    @cached_property
    def _stream(self) -> BinaryIO:
        return self._stack.enter_context(TemporaryFile())

    def record(self, path: str, parsed: ParsedFile, messages: list[str]) -> ParsedFile:
        """Return the same parsed file, but save its batches as they are read."""

        def save() -> Iterator[Batch]:
            starts = []
            for batch in parsed.batches:
                starts.append(self._stream.seek(0, 2))
                pickle.dump(batch, self._stream)
                yield batch
            self._saved[path] = parsed, starts, messages

        return replace(parsed, batches=save())

    @contextmanager
    def replay(self, path: str, log: Log) -> Iterator[ParsedFile]:
        parsed, starts, messages = self._saved[path]
        for message in messages:
            log(message)
        yield replace(parsed, batches=map(self._load, starts))

    def _load(self, start: int) -> Batch:
        self._stream.seek(start)
        batch: Batch = pickle.load(self._stream)  # safe, since the file has no name and only we write it
        return batch
