"""Remembers the rows near the watermark by 8-byte hashes, so that reading them again adds no duplicates."""

from array import array
from base64 import b64decode
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from hashlib import blake2b

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.errors import StepError
from apps.engine.incremental.scales import as_scalar
from apps.engine.load.state_parts import pack_hashes, wrap_hashes

# Rows wait unhashed up to this size, since the floor soon passes most of them.
WAITING_BYTES = 16 * 1024 * 1024
MAX_HASHES = 20_000_000


def join_values(rows: pa.RecordBatch) -> pa.Array:
    # UTF-8 never holds these two bytes, so no values can run together or be mistaken for NULL.
    parts = [column.cast(pa.binary()) for column in rows.columns]
    return pc.binary_join_element_wise(*(part.fill_null(b"\xfe") for part in parts), b"\xff")


def hash_rows(rows: pa.RecordBatch) -> pa.Array:
    return wrap_hashes(
        b"".join([blake2b(row, digest_size=8).digest() for row in join_values(rows).to_pylist()])
    )


def reaches(positions: pa.Array, floor: int | None) -> pa.BooleanArray:
    """Return which positions are at or above the floor. A missing position always is."""
    if floor is None:
        return pa.repeat(True, len(positions))
    return pc.greater_equal(positions, as_scalar(floor)).fill_null(True)


class Seen:
    """The last run's hashes. Each stands for one row, so that identical rows are counted."""

    def __init__(self, *packed: str) -> None:
        ordered = wrap_hashes(b"".join(map(b64decode, packed))).sort()
        self.hashes = array(
            "Q", ordered.buffers()[1].to_pybytes()[: 8 * len(ordered)] if len(ordered) else b""
        )
        self.taken = array("I", bytes(4 * len(ordered)))

    def __bool__(self) -> bool:
        return bool(self.hashes)

    @property
    def is_all_taken(self) -> bool:
        return sum(self.taken) == len(self.hashes)

    def take(self, value: int) -> bool:
        first = bisect_left(self.hashes, value)
        if first == len(self.hashes):
            return False
        place = first + self.taken[first]
        if place == len(self.hashes) or self.hashes[place] != value:
            return False
        self.taken[first] += 1
        return True


class Overlap:
    """Collects the hashes of the rows at or above the floor, which rises during the read."""

    def __init__(self, column: str, id_names: Sequence[str] = ()) -> None:
        self.column, self.id_names = column, list(id_names)
        self.waiting: deque[tuple[pa.Array, pa.RecordBatch]] = deque()
        self.hashed: list[tuple[pa.Array, pa.Array, pa.RecordBatch]] = []  # positions, hashes and ids
        self.count = 0
        self.next_prune = 100_000
        # If set, hashes past this many are forgotten, and the next run loads those rows again.
        self.limit: int | None = None

    def add(
        self, positions: pa.Array, rows: pa.RecordBatch, hashes: pa.Array | None, floor: int | None
    ) -> None:
        if hashes is None:
            self.waiting.append((positions, rows))
        else:
            self._keep(positions, rows, hashes, floor)
        while sum(rows.nbytes for _, rows in self.waiting) > WAITING_BYTES:
            self._hash_oldest(floor)

    def finish(self, floor: int | None) -> tuple[str, str]:
        """Return the packed hashes of the rows with a position, and of those without."""
        while self.waiting:
            self._hash_oldest(floor)
        self._prune(floor)
        return (
            pack_hashes([hashes.filter(positions.is_valid()) for positions, hashes, _ in self.hashed]),
            pack_hashes([hashes.filter(positions.is_null()) for positions, hashes, _ in self.hashed]),
        )

    def _hash_oldest(self, floor: int | None) -> None:
        positions, rows = self.waiting.popleft()
        if (near := reaches(positions, floor)).true_count:
            rows = rows.filter(near)
            self._keep(positions.filter(near), rows, hash_rows(rows), floor)

    def _keep(self, positions: pa.Array, rows: pa.RecordBatch, hashes: pa.Array, floor: int | None) -> None:
        self.hashed.append((positions, hashes, rows.select(self.id_names)))
        self.count += len(hashes)
        if self.count > self.next_prune:
            self._prune(floor)
            self.next_prune = 2 * self.count + 100_000

    def _prune(self, floor: int | None) -> None:
        self.hashed = [
            (positions.filter(near), hashes.filter(near), ids.filter(near))
            for positions, hashes, ids in self.hashed
            if (near := reaches(positions, floor)).true_count
        ]
        self.count = sum(len(hashes) for _, hashes, _ in self.hashed)
        while self.limit is not None and self.count > self.limit:
            self.count -= len(self.hashed.pop(0)[1])
        if self.count > MAX_HASHES:
            raise StepError(
                "overlap_too_large",
                f"Over {MAX_HASHES:,} rows have no {self.column} or could still be joined by late ones. Name "
                "a finer column, shorten `lookback`, or end the source's long transactions.",
            )
