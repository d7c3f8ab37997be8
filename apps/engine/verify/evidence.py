"""Sorts the rows that a comparison found into real differences and those that have an explanation."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from apps.engine.columns import Reject
from apps.engine.compare.differences import Differences
from apps.engine.compare.digest import SourceChanges, Sums, mix_keys
from apps.engine.compare.hashes import Hashes
from apps.engine.compare.last_load import hash_batch, hash_reject
from apps.engine.compare.matching import Outcome
from apps.engine.compare.normalize import RowFormat
from apps.engine.transform.reader import TransformedReader
from apps.engine.verify.report import Report

Chosen = NDArray[np.bool_]


@dataclass(frozen=True)
class DifferingRows:
    """A batch of rows that differ in one way. Their values are normalized."""

    outcome: Outcome  # MISSING, DIFFERENT, EXTRA or REPEATED
    source: pa.RecordBatch | None
    target: pa.RecordBatch | None
    original: pa.RecordBatch | None  # the source's rows before any transform
    keys: Hashes
    source_hashes: Hashes  # 0 where a side has no row
    target_hashes: Hashes

    def subtract(self, *, keys_only: bool) -> Hashes:
        """Return what the target's rows add to a sum, less what the source's rows add."""
        if not keys_only:
            return self.target_hashes - self.source_hashes
        if self.outcome is Outcome.DIFFERENT:
            return np.zeros_like(self.keys)
        return -mix_keys(self.keys) if self.target is None else mix_keys(self.keys)


def read_differing(found: Differences) -> Iterator[DifferingRows]:
    """Yield all rows that differ, in the same order every time."""
    ours, theirs = found.source.format, found.target.format
    for batch in found.read_missing():
        rows = ours.normalize(batch.data.columns)
        keys, hashes = hash_batch(ours, rows)
        yield DifferingRows(Outcome.MISSING, rows, None, batch.source_rows, keys, hashes, np.zeros_like(keys))
    for batch, rows in found.read_pairs():
        keys, hashes = hash_batch(ours, batch.data)
        held = hash_batch(theirs, rows)[1]
        yield DifferingRows(Outcome.DIFFERENT, batch.data, rows, batch.source_rows, keys, hashes, held)
    for outcome in (Outcome.EXTRA, Outcome.REPEATED):
        for batch in found.target.read(outcome):
            rows = theirs.normalize(batch.data.columns)
            keys, hashes = hash_batch(theirs, rows)
            yield DifferingRows(outcome, None, rows, None, keys, np.zeros_like(keys), hashes)


@dataclass(frozen=True)
class NamedRows:
    """Rows that are known by their values in some columns, which need not be the copy's key."""

    format: RowFormat  # of those columns
    hashes: Hashes  # sorted

    def find(self, rows: DifferingRows) -> Chosen:
        sides = (side.select(self.format.names) for side in (rows.source, rows.target) if side is not None)
        found = [_find_among(hash_batch(self.format, side)[0], self.hashes) for side in sides]
        return found[0] | found[-1]


@dataclass
class Evidence:
    """What is known about the last load and the next. A difference that none of it explains is real."""

    # What a row counts as if only the target has its key. None if the next load deletes it.
    undeleted: str | None = None
    is_untouched: bool = False  # nothing has written to the target since the load
    is_rewritten: bool = False  # any row may have changed at the source, and the next load compares them all
    named: NamedRows | None = None  # all that the source's log says have changed
    changes: SourceChanges | None = None
    keys_only: bool = False  # whether `changes` comes from sums of keys, and not of rows
    refused: Collection[str] = ()  # the hashes of source rows that the target has refused
    # The sorted hashes of keys: those that the next load reads, and those that it is told to delete.
    pending: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    deleted: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    # The keys that were equal when they were read again.
    settled: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))

    def compare_sums(self, found: Differences, loaded: Sums, current: Sums, *, keys_only: bool) -> None:
        amounts = ((rows.keys, rows.subtract(keys_only=keys_only)) for rows in read_differing(found))
        self.changes, self.keys_only = SourceChanges(loaded, current, amounts), keys_only

    def classify(
        self, found: Differences, reader: TransformedReader
    ) -> Iterator[tuple[str, DifferingRows, Chosen]]:
        """Yield each problem with a batch of rows, and which of them have it."""
        start = 0
        for rows in read_differing(found):
            is_refused = self._find_refused(rows, reader)
            is_changed = self._find_changed(start, rows) & ~is_refused
            start += len(rows.keys)
            problem = "extra" if rows.source is None else rows.outcome.name.lower()
            if rows.outcome is Outcome.EXTRA and self.undeleted:
                problem = self.undeleted
            groups = {
                "rejected": is_refused,
                "changed_since": is_changed,
                problem: ~(is_refused | is_changed),
            }
            yield from ((name, rows, chosen) for name, chosen in groups.items() if chosen.any())

    def _find_changed(self, start: int, rows: DifferingRows) -> Chosen:
        chosen = _find_among(rows.keys, self.settled)
        if rows.outcome is Outcome.EXTRA:
            chosen |= _find_among(rows.keys, self.deleted)
            if self.undeleted:
                return chosen
        elif rows.source is not None:
            chosen |= _find_among(rows.keys, self.pending)
        if self.changes:
            chosen |= self.changes.find(start, rows.keys, rows.subtract(keys_only=self.keys_only))
        if rows.outcome is not Outcome.REPEATED:
            chosen |= self.named.find(rows) if self.named else self.is_rewritten
        return chosen | self.is_untouched

    def _find_refused(self, rows: DifferingRows, reader: TransformedReader) -> Chosen:
        if not self.refused or rows.original is None:
            return np.zeros(len(rows.keys), np.bool_)
        rejects = (reader.redact(Reject("", "", row=row)) for row in rows.original.to_pylist())
        return np.array([hash_reject(reject) in self.refused for reject in rejects], np.bool_)


def sort_hashes(hashes: Iterable[Hashes]) -> Hashes:
    joined = np.concatenate([np.zeros(0, np.uint64), *(some.copy() for some in hashes)])
    joined.sort()
    return joined


def _find_among(keys: Hashes, ordered: Hashes) -> Chosen:
    if not len(ordered):
        return np.zeros(len(keys), np.bool_)
    is_found: Chosen = ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys
    return is_found


def add_rows(report: Report, problem: str, rows: DifferingRows, chosen: Chosen, names: list[str]) -> None:
    """Add the chosen rows to a report. `names` are the columns that were compared."""
    source, target = (
        None if side is None else side.select(names).filter(pa.array(chosen))
        for side in (rows.source, rows.target)
    )
    report.add(problem, source, target)


def add_rejected(report: Report, found: Differences, reader: TransformedReader, names: list[str]) -> None:
    """Add the source's rows whose values do not fit the target's columns."""
    for rejects in found.read_rejects():
        report.add_rejects(rejects, reader.redact, found.plan.fed)
    for batch in found.source.read(Outcome.REFUSED):
        report.add("rejected", batch.data.rename_columns(found.plan.names).select(names), None)
