"""Compares a source's rows, as they would be loaded, with a target's.

Both sides are read at once, hashed and written to temporary files. The hashes are then matched in partitions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from threading import Event
from typing import Self

import numpy as np
import pyarrow as pa

from apps.engine.columns import Batch, Reject
from apps.engine.compare.hashes import ALL_PARTITIONS, KEY, POSITION, ROW_HASH, Hashes, HashFile
from apps.engine.compare.matching import Matcher, Outcome, is_among
from apps.engine.compare.normalize import RowFormat, is_predictable
from apps.engine.compare.pairs import align
from apps.engine.compare.rejected_keys import RejectedKeys
from apps.engine.compare.round_trip import RoundTrip
from apps.engine.compare.sides import Side
from apps.engine.compare.target_rows import read_target
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import ALL_ROWS, Condition
from apps.engine.formats.read.spool import BatchFile
from apps.engine.load.addresses import ADDRESS, choose_address
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.marks import find_mark_column
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader

Sift = Callable[[Iterable[Batch]], Iterator[Batch]]
# Takes the hashes of some rows' keys, and those of their compared columns.
Observer = Callable[[Hashes, Hashes], None]


class Differences:
    """The rows that only one side has, or that differ. Use it in a `with` block, and call `compare` first.

    Without a key, the sides are compared as multisets. Stamps are not compared.
    """

    def __init__(
        self, target: Database, plan: Plan, *, for_report: bool = False, has_marks: bool = True
    ) -> None:
        """Unless `for_report`, a row may count as different that a merge will then find equal.

        Unless `has_marks`, `_deleted_at` is a column like any other that the step does not load.
        """
        self.database, self.plan, self.for_report = target, plan, for_report
        self.mark = find_mark_column(plan) if has_marks else None
        self.address = None if for_report else choose_address(target, plan)
        self.unknown_keys = 0  # rejected rows whose key could not be read
        self.has_conflicts = False  # whether rows of the source share a key, and differ
        self._rejected = self._source_bytes = 0
        self._rejected_keys = np.zeros(0, np.uint64)
        self._is_marked = np.zeros(0, np.bool_)

    def __enter__(self) -> Self:
        self._stack = stack = ExitStack()
        monitor, plan = self.database.monitor, self.plan
        self.source = stack.enter_context(closing(Side(RowFormat(plan, is_target=False), monitor)))
        self.target = stack.enter_context(closing(Side(RowFormat(plan, is_target=True), monitor)))
        self._rejects: BatchFile | None = None
        compared = self.source.format.compared
        self._doubtful = [at for at in compared if not is_predictable(plan.sources[at], plan.targets[at])]
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def compare(
        self,
        reader: TransformedReader,
        *,
        among: Condition = ALL_ROWS,
        sift: Sift = iter,
        observe: Observer | None = None,
    ) -> None:
        """Read both sides and match them. The reader's selected columns are the plan's sources.

        Only the target's rows that match `among` are read. The source's batches pass through `sift` once they
        are cast, and `observe` is given their hashes.
        """
        self._defers_repeats = not self.for_report and reader.cursor is not None
        batches = sift(self._keep_rejects(cast_batches(reader.batches(), self.plan, self.database)))
        self._read_both(batches, among, observe)
        if self._rejects and self.plan.key:
            self._find_rejected_keys(reader)
        self.source.outcomes = np.zeros(len(self.source), np.uint8)
        self.target.outcomes = np.zeros(len(self.target), np.uint8)
        self._match(self.source.hashes, skips_equal=False)
        self._settle_doubtful()

    @property
    def source_rows(self) -> int:
        """The source's rows that are not rejected, counting a repeated key once."""
        return len(self.source) - self.source.count(Outcome.SUPERSEDED, Outcome.REFUSED)

    @property
    def target_rows(self) -> int:
        """The target's rows that are not marked as deleted."""
        return len(self.target) - int(np.count_nonzero(self._is_marked))

    @property
    def missing(self) -> int:
        return self.source.count(Outcome.MISSING, Outcome.RETURNED)

    @property
    def different(self) -> int:
        return self.source.count(Outcome.DIFFERENT)

    @property
    def extra(self) -> int:
        return self.target.count(Outcome.EXTRA, Outcome.REPEATED)

    @property
    def rejected(self) -> int:
        return self._rejected + self.source.count(Outcome.REFUSED)

    def read_missing(self) -> Iterator[Batch]:
        """Yield the source's rows that the target lacks, with the target's column names."""
        found = self.source.read(Outcome.MISSING, Outcome.RETURNED)
        return (_with_data(batch, batch.data.rename_columns(self.plan.names)) for batch in found)

    def read_changed(self) -> Iterator[Batch]:
        """Yield the source's rows that are to be written."""
        return self.source.read(Outcome.MISSING, Outcome.DIFFERENT, Outcome.RETURNED, Outcome.REFUSED)

    def read_rejects(self) -> Iterator[Sequence[Reject]]:
        """Yield the rows that were rejected as they were read or cast, a batch at a time."""
        if file := self._rejects:
            yield from (file.get(number).rejects for number in range(len(file.offsets)))

    def read_extra(self) -> Iterator[Batch]:
        """Yield the target's rows that the source lacks. Unless `for_report`, only what identifies them."""
        return self.target.read(Outcome.EXTRA, Outcome.REPEATED)

    def read_pairs(self) -> Iterator[tuple[Batch, pa.RecordBatch]]:
        """Yield the source's and the target's version of the different rows, normalized and row by row."""
        trip = RoundTrip(self.database, self.plan, self._doubtful)
        ours = (
            _with_data(batch, self.source.format.normalize(trip.convert(batch.data)[0]))
            for batch in self.source.read(Outcome.DIFFERENT)
        )
        theirs = (
            replace(batch, data=self.target.format.normalize(batch.data.columns))
            for batch in self.target.read(Outcome.DIFFERENT)
        )
        size = self._source_bytes * self.different // max(len(self.source), 1)
        for source, target in align(ours, theirs, self.source.format, size):
            self.database.monitor.check()
            trip.drop()  # all rows are converted before the first pair is known
            yield source, target.data

    def has_source_key(self, rows: Iterable[pa.RecordBatch]) -> bool:
        """Return whether the source has the key of any of these rows of the target."""
        side = self.target
        keys = [side.format.hash(side.format.normalize(one.columns))[:, KEY] for one in filter(len, rows)]
        if not keys:
            return False
        wanted, paired = np.sort(np.concatenate(keys)), (Outcome.EQUAL, Outcome.DIFFERENT, Outcome.RETURNED)
        found = (piece[is_among(piece[:, KEY], wanted)] for piece in side.hashes.read(ALL_PARTITIONS))
        return any(np.isin(side.outcomes[records[:, POSITION]], paired).any() for records in found)

    def _keep_rejects(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if batch.rejects:
                self._rejected += len(batch.rejects)
                self._rejects = self._rejects or self._stack.enter_context(closing(BatchFile()))
                self._rejects.put(Batch(pa.record_batch([]), number_rows(0, 0), rejects=batch.rejects))
            yield batch

    def _read_both(self, batches: Iterable[Batch], among: Condition, observe: Observer | None) -> None:
        """Read the target in another thread. The source stays in this one, which stores its rejects."""
        abandoned = Event()
        with ThreadPoolExecutor(1, "towpath-target") as pool:
            reading = pool.submit(self._read_target, among, abandoned)
            try:
                self._read_source(batches, observe, reading)
            except BaseException:
                abandoned.set()
                while not wait([reading], 0.1).done:
                    self.database.cancel()
                raise
            reading.result()

    def _read_source(self, batches: Iterable[Batch], observe: Observer | None, other: Future[None]) -> None:
        for batch in batches:
            if other.done():
                other.result()
            if not len(batch.data):
                continue
            original = None if batch.source_rows.equals(batch.data) else batch.original
            records = self.source.add(
                batch.data, Batch(batch.data, batch.lines, batch.file, original=original)
            )
            self._source_bytes += batch.data.nbytes + (0 if original is None else original.nbytes)
            if observe:
                observe(records[:, KEY], records[:, ROW_HASH])

    def _read_target(self, among: Condition, abandoned: Event) -> None:
        plan, marks = self.plan, []
        kept = [*(plan.names if self.for_report else plan.key), *([ADDRESS] if self.address else [])]
        more = [self.mark] if self.mark else []
        with closing(read_target(self.database, plan, among, more, self.address)) as read:
            for rows in filter(len, read):
                if abandoned.is_set():
                    return
                self.target.add(rows, Batch(rows.select(kept), number_rows(len(self.target) + 1, len(rows))))
                if self.mark:
                    marks.append(rows[self.mark.name].is_valid().to_numpy(zero_copy_only=False))
        self._is_marked = np.concatenate([self._is_marked, *marks])

    def _find_rejected_keys(self, reader: TransformedReader) -> None:
        keys = RejectedKeys(reader, self.plan, self.database)
        plan, found = keys.plan, [self._rejected_keys]
        doubtful = {self.plan.names[place] for place in self._doubtful}
        trip = RoundTrip(self.database, plan, [at for at, name in enumerate(plan.names) if name in doubtful])
        row_format = RowFormat(plan, is_target=False)
        for batch in keys.read(self.read_rejects()):
            stored = row_format.normalize(trip.convert(batch.data)[0])
            found.append(row_format.hash(stored)[:, KEY].copy())
        trip.drop()
        self._rejected_keys, self.unknown_keys = np.concatenate(found), keys.unknown

    def _match(self, source: HashFile, *, skips_equal: bool) -> None:
        outcomes, is_keyed = (self.source.outcomes, self.target.outcomes), bool(self.plan.key)
        matcher = Matcher(self.database.monitor, *outcomes, self._is_marked, is_keyed, self._defers_repeats)
        matcher.match(source, self.target.hashes, self._rejected_keys, skips_equal=skips_equal)
        self.has_conflicts |= matcher.has_conflicts

    def _settle_doubtful(self) -> None:
        """Match the remaining rows again, with the text that the target would return for their values."""
        source, is_keyed = self.source, bool(self.plan.key)
        has_doubtful_key = not set(self._doubtful).isdisjoint(source.format.key)
        outcomes = [Outcome.MISSING, Outcome.DIFFERENT, Outcome.RETURNED]
        if not self._doubtful or not source.count(*outcomes):
            return
        if not self.for_report and (is_keyed and not has_doubtful_key):
            return  # the merge compares the values itself
        # Two keys may turn out to be one, so then even the rows that seemed equal are matched again.
        if restarts := is_keyed and has_doubtful_key:
            outcomes += [Outcome.EQUAL, Outcome.SUPERSEDED]
        is_needed = source.format.key if is_keyed and not self.for_report else source.format.compared
        trip = RoundTrip(self.database, self.plan, [place for place in self._doubtful if place in is_needed])
        refused_keys = [self._rejected_keys]
        with closing(HashFile()) as hashes:
            for batch, positions in source.gather(*outcomes):
                columns, refused = trip.convert(batch.data)
                records = source.format.hash(source.format.normalize(columns), positions)
                is_refused = refused.to_numpy(zero_copy_only=False)
                source.outcomes[positions[is_refused]] = Outcome.REFUSED
                refused_keys += [records[is_refused, KEY]] if is_keyed else []
                hashes.add(records[~is_refused])
            trip.drop()
            self._rejected_keys = np.concatenate(refused_keys)
            self._match(hashes, skips_equal=not restarts)


def _with_data(batch: Batch, data: pa.RecordBatch) -> Batch:
    return replace(batch, data=data, original=batch.source_rows)
