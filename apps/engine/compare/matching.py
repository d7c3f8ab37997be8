"""Pairs the rows of a source and a target by their hashes, one range of partitions at a time."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from apps.engine.compare.hashes import KEY, KEY_CHECK, POSITION, ROW_HASH, Hashes

Indexes = NDArray[np.intp]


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

    source: NDArray[np.uint8]
    target: NDArray[np.uint8]
    is_marked: NDArray[np.bool_]  # for each row of the target; empty if the table has no marks
    is_keyed: bool
    # If set, no row of a repeated key counts as equal, since the caller chooses among them.
    defers_repeats: bool = False

    def match(self, source: Hashes, target: Hashes, rejected_keys: Hashes) -> None:
        """Match the records of the same partitions. `rejected_keys` must be sorted."""
        keys = np.sort(source[:, KEY]) if self.is_keyed else rejected_keys[:0]
        if (keys[1:] == keys[:-1]).any():
            source = self._drop_superseded(source)
        marked = target[:0]
        if len(self.is_marked):
            is_marked = self.is_marked[target[:, POSITION]]
            target, marked = target[~is_marked], target[is_marked]
        source, target = self._pair(source, target, ROW_HASH, Outcome.EQUAL)
        source, target = self._pair(source, target, KEY, Outcome.DIFFERENT)
        source, marked = self._pair(source, marked, KEY if self.is_keyed else ROW_HASH, Outcome.RETURNED)
        self.source[source[:, POSITION]] = Outcome.MISSING
        for rows, outcome in ((target, Outcome.EXTRA), (marked, Outcome.MARKED)):
            is_protected = _is_among(rows[:, KEY], rejected_keys)
            self.target[rows[:, POSITION]] = np.where(is_protected, Outcome.PROTECTED, outcome)
        self.target[target[_is_among(target[:, KEY], keys), POSITION]] = Outcome.REPEATED

    def _drop_superseded(self, source: Hashes) -> Hashes:
        """Keep the last row of each key, as a merge does."""
        source = source[np.lexsort((source[:, POSITION], source[:, KEY_CHECK], source[:, KEY]))]
        is_repeat = (source[1:, :ROW_HASH] == source[:-1, :ROW_HASH]).all(axis=1)
        is_superseded = np.append(is_repeat, False)
        self.source[source[is_superseded, POSITION]] = Outcome.SUPERSEDED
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


def _is_among(values: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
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
