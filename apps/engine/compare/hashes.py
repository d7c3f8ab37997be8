"""Hashes rows and their keys, and keeps the hashes in partitions that spill to disk."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_128_digest

from apps.engine.formats.read.spool import explain_spool_failure

Hashes = NDArray[np.uint64]
# A record is a row of four numbers: the two halves of its key's hash, its row's hash, and its position.
KEY, KEY_CHECK, ROW_HASH, POSITION = range(4)
RECORD_BYTES = 32
PARTITION_BITS = 12
ALL_PARTITIONS = range(1 << PARTITION_BITS)
# How many records of one side are in memory at once.
MEMORY_RECORDS = 100_000

# UTF-8 never holds these bytes, so no value can be taken for a NULL or for two values.
_NULL, _SEPARATOR = pa.scalar(b"\xfe"), pa.scalar(b"\xff")
# Rows are paired by the first half of a hash, so NULL must not share that with a likely number, such as 0.
_NULL_NUMBER = 0x5A17C3E9D2B48F61


def _join(columns: Sequence[pa.StringArray]) -> list[bytes]:
    parts = [column.view(pa.binary()) for column in columns]
    parts = [part.fill_null(_NULL) if part.null_count else part for part in parts]
    joined = pc.binary_join_element_wise(*parts, _SEPARATOR) if len(parts) > 1 else parts[0]
    rows: list[bytes] = joined.to_pylist()
    return rows


def hash_values(columns: Sequence[pa.StringArray]) -> Hashes:
    """Return a 64-bit hash of each row. It is the same in every process."""
    return np.frombuffer(b"".join(map(xxh3_64_digest, _join(columns))), "<u8")


def hash_keys(columns: Sequence[pa.StringArray]) -> tuple[Hashes, Hashes]:
    """Return both halves of a 128-bit hash. With 64 bits, two of many million keys would sometimes clash."""
    halves = np.frombuffer(b"".join(map(xxh3_128_digest, _join(columns))), "<u8")
    return halves[0::2], halves[1::2]


def hash_integers(values: pa.StringArray) -> tuple[Hashes, Hashes]:
    """Do what `hash_keys` does for one column of integers, faster. No two integers get the same hash."""
    numbers = values.cast(pa.int64()).fill_null(_NULL_NUMBER).to_numpy().view(np.uint64)
    # This is the finalizer of SplitMix64, of which each step can be reversed.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    is_null = values.is_null().to_numpy(zero_copy_only=False)
    return numbers ^ (numbers >> np.uint64(31)), is_null.astype(np.uint64)


class HashFile:
    """The records of one side. Records with the same key are in the same partition."""

    def __init__(self) -> None:
        self.count = 0
        self._pending: list[Hashes] = []
        self._pending_count = 0
        self._file: IO[bytes] | None = None
        # For each run of records that was written, the offset at which each of its partitions starts.
        self._runs: list[NDArray[np.int64]] = []

    def add(self, records: Hashes) -> None:
        self._pending.append(records)
        self._pending_count += len(records)
        self.count += len(records)
        if self._pending_count >= MEMORY_RECORDS:
            self._spill()

    def _spill(self) -> None:
        records = np.concatenate(self._pending)
        self._pending, self._pending_count = [], 0
        partitions = _find_partitions(records)
        sizes = np.bincount(partitions, minlength=len(ALL_PARTITIONS))
        try:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            self._runs.append(self._file.tell() + np.append(0, np.cumsum(sizes)) * RECORD_BYTES)
            self._file.write(records.take(np.argsort(partitions, kind="stable"), axis=0).data)
            self._file.flush()
        except OSError as error:
            raise explain_spool_failure(error) from None

    @property
    def is_skewed(self) -> bool:
        """Whether so many records share a key that their partition does not fit in memory."""
        sizes = sum((np.diff(offsets) for offsets in self._runs), np.zeros(1, np.int64))
        return bool(sizes.max() > MEMORY_RECORDS * RECORD_BYTES)

    def read(self, partitions: range) -> Iterator[Hashes]:
        """Yield the records of these partitions, in pieces that each fit in memory."""
        if self._runs and self._pending:
            self._spill()
        for records in self._pending:
            found = _find_partitions(records)
            yield records[(found >= partitions.start) & (found < partitions.stop)]
        for offsets in self._runs:
            assert self._file
            start, stop = offsets[partitions.start], offsets[partitions.stop]
            yield np.frombuffer(os.pread(self._file.fileno(), stop - start, start), np.uint64).reshape(-1, 4)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()


def _find_partitions(records: Hashes) -> NDArray[np.uint16]:
    return (records[:, KEY] >> np.uint64(64 - PARTITION_BITS)).astype(np.uint16)


def group_partitions(records: int) -> Iterator[range]:
    """Yield ranges of partitions, each of which fits in memory if a side has this many records."""
    total = len(ALL_PARTITIONS)
    step = max(1, total * MEMORY_RECORDS // max(records, 1))
    return (range(start, min(start + step, total)) for start in range(0, total, step))


def join_records(pieces: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty((0, 4), np.uint64), *pieces])
