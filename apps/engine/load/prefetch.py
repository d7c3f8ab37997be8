"""Passes batches from source to target: concurrently, or through a temporary file."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from queue import Empty, Queue

from apps.engine.columns import Batch
from apps.engine.connectors.database import RowRefused
from apps.engine.errors import StepError
from apps.engine.formats.read.spool import BatchFile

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


def spool(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Read a source to its end now, into a temporary file, and return the batches from there."""

    def replay() -> Iterator[Batch | None]:
        with closing(BatchFile()) as spooled:
            for batch in batches:
                spooled.put(batch)
            yield None
            yield from map(spooled.get, range(len(spooled.offsets)))

    # Once started, the generator closes its file even if no batch is ever read.
    replayed = replay()
    next(replayed)
    return filter(None, replayed)
