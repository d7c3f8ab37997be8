"""Passes batches from source to target: concurrently, or through a temporary file."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from os import SEEK_END
from pickle import HIGHEST_PROTOCOL, dump, load
from queue import Empty, Queue
from tempfile import TemporaryFile

from apps.engine.columns import Batch
from apps.engine.connectors.database import RowRefused
from apps.engine.errors import StepError

BATCHES_AHEAD = 2


def read_ahead(
    batches: Generator[Batch, None, None], cancel: Callable[[], None]
) -> Generator[Batch, None, None]:
    """Produce batches in another thread while the target works. Closing the generator ends the thread."""
    ready: Queue[Batch | BaseException | None] = Queue(BATCHES_AHEAD)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for batch in batches:
                ready.put(batch)
                if abandoned.is_set():
                    batches.close()
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, name="towpath-reader", daemon=True)
    thread.start()
    finished = False
    try:
        while isinstance(item := ready.get(), Batch):
            yield item
        finished = True
        if isinstance(item, RowRefused):
            # Raised unchanged, the source's error would look like the target refusing a row.
            raise StepError(item.code, item.message)
        if item is not None:
            raise item
    finally:
        abandoned.set()
        while thread.is_alive():
            if not finished:
                cancel()
            with suppress(Empty):
                ready.get_nowait()
            thread.join(0.02)


class PrefetchQueue:
    """Keeps batches in an anonymous temporary file."""

    def __init__(self) -> None:
        self.file = TemporaryFile()  # noqa: SIM115
        self.offsets: list[int] = []

    def put(self, batch: Batch) -> None:
        try:
            self.offsets.append(self.file.seek(0, SEEK_END))
            dump(batch, self.file, HIGHEST_PROTOCOL)
            self.file.flush()
        except OSError as error:
            message = f"The rows could not be set aside in the worker's temporary folder: {error.strerror}."
            raise StepError("spool_failed", message, transient=True) from None

    def get(self, number: int) -> Batch:
        self.file.seek(self.offsets[number])
        batch: Batch = load(self.file)
        return batch

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


def spool(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Read a source to its end now, into a temporary file, and return the batches from there."""

    def replay() -> Iterator[Batch | None]:
        with closing(PrefetchQueue()) as spooled:
            for batch in batches:
                spooled.put(batch)
            yield None
            yield from map(spooled.get, range(len(spooled.offsets)))

    # Once started, the generator closes its file even if no batch is ever read.
    replayed = replay()
    next(replayed)
    return filter(None, replayed)
