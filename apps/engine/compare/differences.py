"""Compares a source's rows, as they would be loaded, with a target's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch
from apps.engine.formats.read.spool import BatchFile


class _Side:
    """One side's rows in a temporary file, with a hash of each row and of its key."""

    def __init__(self) -> None:
        self.file = BatchFile()
        self.rows = self.keys = pa.chunked_array([], pa.int64())

    def fill(self, batches: Iterable[Batch], key: Sequence[int], compared: Sequence[int]) -> None:
        rows, keys = [], []
        for batch in batches:
            self.file.put(batch)
            rows.append(_hash(batch.data.select(compared)))
            keys.append(_hash(batch.data.select(key)) if key else rows[-1])
        self.rows, self.keys = pa.chunked_array(rows, pa.int64()), pa.chunked_array(keys, pa.int64())

    def read(self, chosen: pa.ChunkedArray) -> Iterator[Batch]:
        start = 0
        for batch in map(self.file.get, range(len(self.file.offsets))):
            kept = batch.filter(chosen.slice(start, len(batch.data)).combine_chunks())
            start += len(batch.data)
            yield replace(kept, skipped=batch.skipped + len(batch.data) - len(kept.data))


class Differences:
    """The rows that only one side has, or that differ. Use it in a `with` block, and call `compare` first."""

    def __init__(self) -> None:
        self._source, self._target = _Side(), _Side()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._source.file.close()
        self._target.file.close()

    def compare(
        self, source: Iterable[Batch], target: Iterable[Batch], key: Sequence[int], compared: Sequence[int]
    ) -> None:
        """Read both sides, whose columns are in the same order. `key` and `compared` are places in it."""
        self._source.fill(source, key, compared)
        self._target.fill(target, key, compared)
        self._is_changed = pc.invert(pc.is_in(self._source.rows, self._target.rows))
        self._is_extra = pc.invert(pc.is_in(self._target.keys, self._source.keys))
        self._is_outdated = pc.invert(pc.is_in(self._target.rows, self._source.rows))
        self.source_rows, self.target_rows = len(self._source.rows), len(self._target.rows)
        self.missing = _count(pc.invert(pc.is_in(self._source.keys, self._target.keys)))
        self.different = _count(self._is_changed) - self.missing
        self.extra = _count(self._is_extra)

    def read_changed(self) -> Iterator[Batch]:
        """Yield the source's missing and different rows, with its rejects. Equal rows count as skipped."""
        return self._source.read(self._is_changed)

    def read_extra(self) -> Iterator[Batch]:
        """Yield the target's rows whose key the source lacks."""
        return self._target.read(self._is_extra)

    def read_different(self) -> Iterator[Batch]:
        """Yield the target's version of the different rows."""
        return self._target.read(pc.and_not(self._is_outdated, self._is_extra))


def _count(chosen: pa.ChunkedArray) -> int:
    return pc.sum(chosen).as_py() or 0


def _hash(rows: pa.RecordBatch) -> pa.Array:
    parts = (column.cast(pa.binary()).fill_null(b"\xfe") for column in rows.columns)
    return pa.array(map(hash, pc.binary_join_element_wise(*parts, b"\xff").to_pylist()), pa.int64())
