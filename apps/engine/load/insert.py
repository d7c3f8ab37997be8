"""Inserts batches in bulk, and isolates the rows that the database refuses."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.connectors.tables import TableName
from apps.engine.load.bisect import Bisector
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.load.prefetch import spool
from apps.engine.load.rejects import MAX_REFUSALS_ON_FAILURE, Rejects
from apps.engine.monitor import Activity
from apps.engine.transform.reader import TransformedReader

# Batches share a savepoint, and stay in memory, up to this size. One for each batch would idle the server.
ROUND_BYTES = 16 * 1024 * 1024
# After a refused row, whole rounds are tried again once the bisector's ranges have grown to this length.
BULK_AGAIN_ROWS = 20_000


class Inserter:
    def __init__(
        self, database: Database, table: TableName, columns: Sequence[Column], rejects: Rejects
    ) -> None:
        self.database = database
        self.table = table
        self.columns = columns
        self.rejects = rejects
        self.bisector = Bisector(database)
        self.precheck = database.open_precheck(table, columns)
        self._remaining: Iterator[Batch] = iter(())
        self._expects_repeats = True  # until a batch has none, and again after a key that was not predicted

    def count(self, sent: int, added: int) -> None:
        """Count rows as they are inserted. Negative numbers report a rollback."""

    def insert(self, batches: Iterable[Batch]) -> None:
        self._remaining = iter(batches)
        expects_refusals = False
        while (first := next(self._remaining, None)) is not None:
            if expects_refusals:
                expects_refusals = self._insert_with_bisection(first)
            elif refused := self._insert_round(first, self._remaining):
                self.bisector = Bisector(self.database)
                for batch in refused:
                    expects_refusals = self._insert_with_bisection(batch)

    def _insert_round(self, first: Batch, remaining: Iterator[Batch]) -> list[Batch]:
        """Insert several batches under one savepoint. If a row is refused, insert none and return them."""
        held = [first]
        sent = 0

        def feed() -> Iterator[Batch]:
            nonlocal sent
            batch: Batch | None = first
            size = 0
            while batch is not None:
                yield batch
                sent += len(batch.data)
                self.count(len(batch.data), len(batch.data))
                size += max(batch.data.nbytes, batch.source_rows.nbytes)
                if batch := next(remaining, None) if size < ROUND_BYTES else None:
                    held.append(batch)

        try:
            with self.database.savepoint():
                added = self.database.insert(self.table, self.columns, (batch.data for batch in feed()))
            self.count(0, added - sent)
            return []
        except RowRefused:
            self.count(-sent, -sent)
            return held

    def _insert_with_bisection(self, batch: Batch) -> bool:
        """Insert a batch, rejecting refused rows. Return whether the next batch is likely to have some."""
        if suspects := self.precheck.search_batch(batch.data):
            # These go first, or one could be blamed for sharing a key with a later row.
            doubtful, batch = _split(batch, suspects)
            self._insert_each(doubtful)
        repeats = self.precheck.find_repeats(batch.data) if self._expects_repeats else []
        self._expects_repeats = bool(repeats)
        if repeats:
            # These can go last only if the table takes all the rows that they repeat.
            doubtful, firsts = _split(batch, repeats)
            if not self._insert_round(firsts, iter(())):
                self._insert_each(doubtful)
                return True

        def attempt(start: int, stop: int) -> None:
            self.count(stop - start, self.database.insert(self.table, self.columns, [batch.data[start:stop]]))

        def refuse(index: int, refusal: RowRefused) -> None:
            self._expects_repeats |= refusal.code == "unique_violation"
            self._refuse(batch, index, refusal)

        self.bisector.run(len(batch.data), attempt, refuse)
        return bool(suspects) or self.bisector.stride < BULK_AGAIN_ROWS

    def _insert_each(self, batch: Batch) -> None:
        # A few at a time, since a copy that is sure to fail ends after some refusals.
        for start in range(0, len(batch.data), MAX_REFUSALS_ON_FAILURE):
            rows = batch.data.slice(start, MAX_REFUSALS_ON_FAILURE)
            for index, outcome in enumerate(self.database.insert_each(self.table, self.columns, rows), start):
                if isinstance(outcome, RowRefused):
                    self._refuse(batch, index, outcome)
                else:
                    self.count(1, outcome)

    def _refuse(self, batch: Batch, index: int, refusal: RowRefused) -> None:
        self.rejects.refuse(refusal, batch, index)
        if self.rejects.may_be_too_many:
            # The percentage of bad rows needs the total, and reading is far cheaper than isolating them.
            self._remaining = spool(self._remaining)


def _split(batch: Batch, places: list[int]) -> tuple[Batch, Batch]:
    """Return the rows at these places, and the others."""
    is_chosen = pc.is_in(number_rows(0, len(batch.data)), pa.array(places, pa.int64()))
    return batch.filter(is_chosen), batch.filter(pc.invert(is_chosen))


class Appender(Inserter):
    def count(self, sent: int, added: int) -> None:
        counts = self.database.monitor.counts
        counts.inserted += added
        counts.loaded += added
        # A trigger may drop a row without an error.
        counts.skipped += sent - added

    def relay(self, shaped: TransformedReader, fingerprint: Fingerprint | None) -> bool:
        """Stream all rows to the target undecoded, or none: a refused row must be decoded to be rejected."""
        # A file without rows adds no column, so it may have more than are loaded.
        if (names := shaped.list_unchanged()) is None or len(names) != len(self.columns):
            return False
        ignored = fingerprint.list_ignored(shaped) if fingerprint else set()
        is_hashed = [column.name not in ignored for column in shaped.selected]
        fingerprint = fingerprint if any(is_hashed) else None
        # The columns that the fingerprint leaves out go first.
        order = sorted(range(len(names)), key=is_hashed.__getitem__)
        monitor, passed = self.database.monitor, 0

        def count_passed(rows: int, hash_sum: int = 0) -> None:
            nonlocal passed
            if fingerprint:
                fingerprint.add(rows, hash_sum)
            passed += rows
            monitor.activity = Activity.LOADING
            monitor.counts.received += rows
            self.count(rows, rows)

        try:
            with self.database.savepoint():
                added = self.database.relay(
                    shaped.reader,
                    [names[at] for at in order],
                    self.table,
                    [self.columns[at] for at in order],
                    count_passed,
                    hashed_from=is_hashed.count(False) if fingerprint else None,
                )
        except RowRefused:
            count_passed(-passed)
            monitor.log("A row was refused, so the copy starts again and checks each row.")
            return False
        if added is not None:
            self.count(0, added - passed)
        return added is not None
