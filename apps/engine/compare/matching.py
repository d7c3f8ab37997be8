"""Pairs the rows of a source and a target by their hashes, one range of partitions at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from apps.engine.compare.hashes import (
    KEY,
    KEY_CHECK,
    POSITION,
    ROW_HASH,
    Hashes,
    HashFile,
    group_partitions,
    join_records,
)
from apps.engine.monitor import Monitor

Indexes = NDArray[np.intp]
Read = Callable[[range], Iterator[Hashes]]
SPREAD_COPIES = 1_000


class Outcome(IntEnum):
    """What a comparison found for one row."""

    # On both sides:
    EQUAL = 0
    DIFFERENT = 1
    RETURNED = 2  # the source has a row that the target has marked as deleted
    # In the source:
    MISSING = 3
    SUPERSEDED = 4  # a later row has the same key
    REFUSED = 5  # a column's type in the target does not take the value
    # In the target:
    EXTRA = 6
    REPEATED = 7  # an extra row whose key the source has, and another row of the target too
    MARKED = 8
    PROTECTED = 9  # the source's row with this key was rejected


@dataclass
class Matcher:
    """Writes each row's outcome into `source` and `target`, which are indexed by position."""

    monitor: Monitor
    source: NDArray[np.uint8]
    target: NDArray[np.uint8]
    is_marked: NDArray[np.bool_]  # for each row of the target; empty if the table has no marks
    is_keyed: bool
    # If set, no row of a repeated key counts as equal, since the caller chooses among them.
    defers_repeats: bool = False
    has_conflicts: bool = False  # set when rows of the source share a key, and differ

    def match(self, source: HashFile, target: HashFile, rejected_keys: Hashes, *, skips_equal: bool) -> None:
        """Set the outcomes. With `skips_equal`, the target's rows that are already equal are left out."""
        rejected_keys = np.sort(rejected_keys)
        read_source: Read = source.read
        read_target: Read = partial(self._read_unequal, target) if skips_equal else target.read
        groups = list(group_partitions(max(source.count, target.count)))
        with closing(HashFile()) as ours, closing(HashFile()) as theirs:
            if self.is_keyed and source.is_skewed:
                read_source = partial(self._read_latest, source)
            elif not self.is_keyed and (source.is_skewed or target.is_skewed):
                for partitions in groups:
                    self.monitor.check()
                    _spread_copies(read_source(partitions), ours)
                    _spread_copies(self._read_marked_last(read_target, partitions), theirs)
                read_source, read_target = ours.read, theirs.read
            for partitions in groups:
                self.monitor.check()
                sides = join_records(read_source(partitions)), join_records(read_target(partitions))
                self._match_partitions(*sides, rejected_keys)

    def _read_unequal(self, target: HashFile, partitions: range) -> Iterator[Hashes]:
        return (piece[self.target[piece[:, POSITION]] != Outcome.EQUAL] for piece in target.read(partitions))

    def _read_latest(self, source: HashFile, partitions: range) -> Iterator[Hashes]:
        return map(self._drop_superseded, filter(len, source.read(partitions)))

    def _read_marked_last(self, read: Read, partitions: range) -> Iterator[Hashes]:
        for wanted in (False, True):
            for piece in read(partitions):
                yield self._split_marked(piece)[wanted]

    def _split_marked(self, target: Hashes) -> tuple[Hashes, Hashes]:
        """Return the target's records that are not marked, and those that are."""
        if not len(self.is_marked):
            return target, target[:0]
        is_marked = self.is_marked[target[:, POSITION]]
        return target[~is_marked], target[is_marked]

    def _match_partitions(self, source: Hashes, target: Hashes, rejected_keys: Hashes) -> None:
        keys = np.sort(source[:, KEY]) if self.is_keyed else rejected_keys[:0]
        if (keys[1:] == keys[:-1]).any():
            source = self._drop_superseded(source)
        target, marked = self._split_marked(target)
        source, target = self._pair(source, target, ROW_HASH, Outcome.EQUAL)
        source, target = self._pair(source, target, KEY, Outcome.DIFFERENT)
        source, marked = self._pair(source, marked, KEY if self.is_keyed else ROW_HASH, Outcome.RETURNED)
        self.source[source[:, POSITION]] = Outcome.MISSING
        for rows, outcome in ((target, Outcome.EXTRA), (marked, Outcome.MARKED)):
            is_protected = is_among(rows[:, KEY], rejected_keys)
            self.target[rows[:, POSITION]] = np.where(is_protected, Outcome.PROTECTED, outcome)
        self.target[target[is_among(target[:, KEY], keys), POSITION]] = Outcome.REPEATED

    def _drop_superseded(self, source: Hashes) -> Hashes:
        """Keep the last row of each key, as a merge does."""
        source = source[np.lexsort((source[:, POSITION], source[:, KEY_CHECK], source[:, KEY]))]
        is_repeat = (source[1:, :ROW_HASH] == source[:-1, :ROW_HASH]).all(axis=1)
        is_superseded = np.append(is_repeat, False)
        self.source[source[is_superseded, POSITION]] = Outcome.SUPERSEDED
        self.has_conflicts |= bool((is_repeat & (source[1:, ROW_HASH] != source[:-1, ROW_HASH])).any())
        if self.defers_repeats:
            source[np.append(False, is_repeat), ROW_HASH] = 0
        return source.compress(~is_superseded, axis=0)

    def _pair(self, source: Hashes, target: Hashes, field: int, outcome: Outcome) -> tuple[Hashes, Hashes]:
        """Give the outcome to rows that agree in their key and in a field, and return the other rows."""
        if not len(source) or not len(target):
            return source, target
        ours, theirs = _match_once(source[:, field], target[:, field])
        one, other = source.take(ours, axis=0), target.take(theirs, axis=0)
        same = (one[:, KEY] == other[:, KEY]) & (one[:, KEY_CHECK] == other[:, KEY_CHECK])
        self.source[one[:, POSITION][same]] = self.target[other[:, POSITION][same]] = outcome
        return np.delete(source, ours[same], axis=0), np.delete(target, theirs[same], axis=0)


def is_among(values: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """Return which values a sorted array holds. `np.isin` would sort it again."""
    return np.searchsorted(ordered, values, "right") > np.searchsorted(ordered, values)


def _match_once(ours: Hashes, theirs: Hashes) -> tuple[Indexes, Indexes]:
    """Return the indexes of pairs of equal values. A value's nth copy is paired with its nth copy."""
    our_order, their_order = np.argsort(ours), np.argsort(theirs)
    ours, theirs = ours[our_order], theirs[their_order]
    places = np.arange(len(ours))
    first_copies = np.maximum.accumulate(np.where(np.append(True, ours[1:] != ours[:-1]), places, 0))
    partners = np.searchsorted(theirs, ours) + places - first_copies
    found = (partners < len(theirs)) & (theirs.take(partners, mode="clip") == ours)
    return our_order[found], their_order[partners[found]]


def _spread_copies(pieces: Iterable[Hashes], spread: HashFile) -> None:
    """Spread a row's copies over many partitions. Its nth copy gets the same new hashes on both sides."""
    seen: Counter[int] = Counter()
    for piece in filter(len, pieces):
        records = piece[np.argsort(piece[:, KEY])]
        keys, starts, sizes = np.unique(records[:, KEY], return_index=True, return_counts=True)
        earlier = np.array([seen[key] for key in keys.tolist()])
        seen.update(dict(zip(keys.tolist(), sizes.tolist(), strict=True)))
        copies = np.arange(len(records)) + np.repeat(earlier - starts, sizes)
        # Multiples of the golden ratio lie far apart.
        salts = (copies // SPREAD_COPIES).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        records[:, KEY] += salts
        records[:, ROW_HASH] += salts
        spread.add(records)
