"""Keeps one side of a comparison on disk, and reads back the rows that have an outcome."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from apps.engine.columns import Batch
from apps.engine.compare.hashes import Hashes, HashFile
from apps.engine.compare.matching import Outcome
from apps.engine.compare.normalize import RowFormat
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.formats.read.spool import BatchFile
from apps.engine.monitor import Monitor


class Side:
    """The rows of the source or of the target. Only their outcomes, a byte for each row, stay in memory."""

    def __init__(self, row_format: RowFormat, monitor: Monitor) -> None:
        self.format, self.monitor = row_format, monitor
        self.hashes, self._rows = HashFile(), BatchFile()
        self._starts = [0]  # the position of each batch's first row, then the number of rows
        self.outcomes: NDArray[np.uint8] = np.zeros(0, np.uint8)

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, rows: pa.RecordBatch, kept: Batch) -> Hashes:
        """Hash rows, and store what is needed of them later. Return their records."""
        positions = np.arange(len(self), len(self) + len(rows), dtype=np.uint64)
        records = self.format.hash(self.format.normalize(rows.columns), positions)
        self.hashes.add(records)
        self._rows.put(kept)
        self._starts.append(len(self) + len(rows))
        return records

    def count(self, *outcomes: Outcome) -> int:
        return sum(int(np.count_nonzero(self.outcomes == outcome.value)) for outcome in outcomes)

    def find(self, *outcomes: Outcome) -> Iterator[tuple[Batch, Hashes]]:
        """Yield the rows that have one of these outcomes, and their positions."""
        is_wanted = np.isin(np.arange(len(Outcome)), outcomes)
        for number, start in enumerate(self._starts[:-1]):
            self.monitor.check()
            chosen = is_wanted[self.outcomes[start : self._starts[number + 1]]]
            if len(places := np.flatnonzero(chosen)):
                batch = self._rows.get(number)
                batch = batch if chosen.all() else take_rows(batch, places)
                yield batch, (places + start).astype(np.uint64)

    def read(self, *outcomes: Outcome) -> Iterator[Batch]:
        return (batch for batch, _ in self.gather(*outcomes))

    def gather(self, *outcomes: Outcome) -> Iterator[tuple[Batch, Hashes]]:
        """Do what `find` does, but in full batches, since each costs a statement or more."""
        batches: list[Batch] = []
        positions: list[Hashes] = []
        rows = size = 0
        for batch, places in self.find(*outcomes):
            rows, size = rows + len(places), size + batch.data.nbytes
            if batches and (rows > BATCH_ROWS or size > BATCH_BYTES or not _is_alike(batch, batches[0])):
                yield join_batches(batches), np.concatenate(positions)
                batches, positions, rows, size = [], [], len(places), batch.data.nbytes
            batches.append(batch)
            positions.append(places)
        if batches:
            yield join_batches(batches), np.concatenate(positions)

    def close(self) -> None:
        self.hashes.close()
        self._rows.close()


def _is_alike(one: Batch, other: Batch) -> bool:
    return one.file == other.file and one.source_rows.schema == other.source_rows.schema


def take_rows(batch: Batch, places: NDArray[np.intp]) -> Batch:
    original = None if batch.original is None else batch.original.take(places)
    return replace(batch, data=batch.data.take(places), lines=batch.lines.take(places), original=original)


def join_batches(batches: Iterable[Batch]) -> Batch:
    first, *others = batches = list(batches)
    if not others:
        return first
    has_original = any(batch.original is not None for batch in batches)
    return Batch(
        pa.concat_batches([batch.data for batch in batches]),
        pa.concat_arrays([batch.lines for batch in batches]),
        first.file,
        original=pa.concat_batches([batch.source_rows for batch in batches]) if has_original else None,
    )
