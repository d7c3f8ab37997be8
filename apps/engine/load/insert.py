"""Inserts batches in bulk, and isolates the rows that the database refuses."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, RowRefused, TableName
from apps.engine.load.bisect import Bisector, RowByRow
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.load.prefetch import spool
from apps.engine.load.rejects import Rejects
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
        if not (suspects := self.precheck.search_batch(batch.data)):
            self._insert_ranges(batch, self.bisector)
            return self.bisector.stride < BULK_AGAIN_ROWS
        is_suspect = pc.is_in(number_rows(0, len(batch.data)), pa.array(suspects, pa.int64()))
        # These go first, or one could be blamed for sharing a key with a later row.
        self._insert_ranges(batch.filter(is_suspect), RowByRow(self.database))
        self._insert_ranges(batch.filter(pc.invert(is_suspect)), self.bisector)
        return True

    def _insert_ranges(self, batch: Batch, bisector: Bisector) -> None:
        def attempt(start: int, stop: int) -> None:
            self.count(stop - start, self.database.insert(self.table, self.columns, [batch.data[start:stop]]))

        def refuse(index: int, refusal: RowRefused) -> None:
            self.rejects.refuse(refusal, batch, index)
            if self.rejects.may_be_too_many:
                # The percentage of bad rows needs the total, and reading is far cheaper than isolating
                # refused rows.
                self._remaining = spool(self._remaining)

        bisector.run(len(batch.data), attempt, refuse)


class Appender(Inserter):
    def count(self, sent: int, added: int) -> None:
        counts = self.database.monitor.counts
        counts.inserted += added
        counts.loaded += added
        # A trigger may drop a row without an error.
        counts.skipped += sent - added

    def relay(self, shaped: TransformedReader, fingerprint: Fingerprint | None) -> bool:
        """Stream all rows to the target undecoded, or none: a refused row must be decoded to be rejected."""
        if (names := shaped.list_unchanged()) is None or (fingerprint and fingerprint.list_ignored(shaped)):
            return False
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
                    shaped.reader, names, self.table, self.columns, count_passed, is_hashed=bool(fingerprint)
                )
        except RowRefused:
            count_passed(-passed)
            monitor.log("A row was refused, so the copy starts again and checks each row.")
            return False
        if added is not None:
            self.count(0, added - passed)
        return added is not None
