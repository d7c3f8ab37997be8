"""Sums row hashes in buckets, and works out from two such sums which rows have changed at the source.

A load stores the sums of the rows that it took. A row that differs later has changed at the source only if
the target's version of it is the one that was summed. Any other difference was made in the target.
"""

import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from apps.engine.compare.hashes import Hashes

BUCKET_BITS = 11
BUCKETS = 1 << BUCKET_BITS
# Every subset of this many differences in a bucket is tried, in two halves.
MAX_CANDIDATES = 24


def _find_buckets(keys: Hashes) -> NDArray[np.intp]:
    return (keys >> np.uint64(64 - BUCKET_BITS)).astype(np.intp)


class Sums:
    """For each bucket of keys, the sum of some hashes. Sums wrap around, and do not depend on row order."""

    def __init__(self, packed: str = "") -> None:
        data = zlib.decompress(b64decode(packed)) if packed else bytes(8 * BUCKETS)
        self.totals: Hashes = np.frombuffer(data, "<u8").copy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sums) and np.array_equal(self.totals, other.totals)

    def add(self, keys: Hashes, hashes: Hashes) -> None:
        np.add.at(self.totals, _find_buckets(keys), hashes)

    def pack(self) -> str:
        return b64encode(zlib.compress(self.totals.tobytes(), 1)).decode()


class Digest:
    """The sums of a source's keys alone, and of its whole rows."""

    def __init__(self) -> None:
        self.keys, self.rows, self.count = Sums(), Sums(), 0

    def add(self, keys: Hashes, rows: Hashes) -> None:
        self.keys.add(keys, mix_keys(keys))
        self.rows.add(keys, rows)
        self.count += len(keys)


def mix_keys(keys: Hashes) -> Hashes:
    """Return what keys add to a sum. The integer 0 has the hash 0, which a sum would not show."""
    return ~keys


class SourceChanges:
    """Finds the differences that changes at the source explain."""

    def __init__(self, loaded: Sums, current: Sums, differences: Iterable[tuple[Hashes, Hashes]]) -> None:
        """`differences` has batches of keys, each with the target's hash less the source's. No row is 0."""
        gap, total = loaded.totals - current.totals, Sums()
        has_changed = gap != 0
        # By bucket, the number and the amount of each of its first differences.
        candidates: dict[int, list[tuple[int, int]]] = defaultdict(list)
        has_room, start = has_changed.copy(), 0
        for keys, amounts in differences if has_changed.any() else ():
            total.add(keys, amounts)
            buckets = _find_buckets(keys)
            for place in np.flatnonzero(has_room[buckets] & (amounts != 0)).tolist():
                if has_room[bucket := int(buckets[place])]:
                    candidates[bucket].append((start + place, int(amounts[place])))
                    has_room[bucket] = len(candidates[bucket]) < MAX_CANDIDATES
            start += len(keys)
        self._is_as_loaded = has_changed & (total.totals == gap)
        numbers = []
        # Whether the source has changed in a bucket whose differences could not be told apart.
        self.is_unclear = False
        for bucket, listed in candidates.items():
            if not self._is_as_loaded[bucket]:
                places = _find_subset([amount for _, amount in listed], gap[bucket])
                numbers += [listed[place][0] for place in places]
                self.is_unclear |= not places
        self._numbers = np.array(numbers, np.int64)

    def find(self, start: int, keys: Hashes, amounts: Hashes) -> NDArray[np.bool_]:
        """Return which of a batch's differences are explained. `start` counts those of earlier batches."""
        is_listed = np.isin(np.arange(start, start + len(keys)), self._numbers)
        is_explained: NDArray[np.bool_] = (
            self._is_as_loaded[_find_buckets(keys)] & (amounts != 0)
        ) | is_listed
        return is_explained


def _find_subset(amounts: list[int], wanted: np.uint64) -> list[int]:
    """Return the places of amounts that add up to `wanted`, or none."""
    half = len(amounts) // 2
    first, second = _sum_subsets(amounts[:half]), _sum_subsets(amounts[half:])
    _, in_first, in_second = np.intersect1d(first, wanted - second, return_indices=True)
    chosen = int(in_first[0]) | int(in_second[0]) << half if len(in_first) else 0
    return [place for place in range(len(amounts)) if chosen >> place & 1]


def _sum_subsets(amounts: list[int]) -> Hashes:
    """Return the sum of every subset. The bits of a sum's index say which amounts it holds."""
    sums = np.zeros(1, np.uint64)
    for amount in amounts:
        sums = np.concatenate([sums, sums + np.uint64(amount)])
    return sums
