"""Inserts batches in bulk, and singles out the rows that only the database can judge."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, RowRefused, TableName
from apps.engine.load.bisect import Bisector, OneByOne
from apps.engine.load.prefetch import spool
from apps.engine.load.rejects import Rejects
from apps.engine.monitor import Activity
from apps.engine.transform import Shaped

# Batches share a savepoint, and stay in memory, up to this size. One for each batch would idle the server.
ROUND_BYTES = 16 * 1024 * 1024
# Once the database has refused a row, whole rounds are risked again when ranges have grown to this length.
CALM_ROWS = 20_000


class Inserter:
    def __init__(
        self, database: Database, table: TableName, columns: Sequence[Column], rejects: Rejects
    ) -> None:
        self.database = database
        self.table = table
        self.columns = columns
        self.rejects = rejects
        self.sieve = Bisector(database)
        self.lookout = database.open_lookout(table, columns)
        self._remaining: Iterator[Batch] = iter(())

    def count(self, offered: int, added: int) -> None:
        """Called as rows go in, and with negative numbers when they are rolled back."""

    def insert(self, batches: Iterable[Batch]) -> None:
        self._remaining = iter(batches)
        wary = False
        while (first := next(self._remaining, None)) is not None:
            if wary:
                wary = self._insert_carefully(first)
            elif refused := self._insert_round(first, self._remaining):
                self.sieve = Bisector(self.database)
                for batch in refused:
                    wary = self._insert_carefully(batch)

    def _insert_round(self, first: Batch, remaining: Iterator[Batch]) -> list[Batch]:
        """Insert some batches together. If a row is refused, insert none, and give them back."""
        held = [first]
        offered = 0

        def feed() -> Iterator[Batch]:
            nonlocal offered
            batch: Batch | None = first
            size = 0
            while batch is not None:
                yield batch
                offered += len(batch.data)
                self.count(len(batch.data), len(batch.data))
                size += max(batch.data.nbytes, batch.source_rows.nbytes)
                if batch := next(remaining, None) if size < ROUND_BYTES else None:
                    held.append(batch)

        try:
            with self.database.savepoint():
                added = self.database.insert(self.table, self.columns, (batch.data for batch in feed()))
            self.count(0, added - offered)
            return []
        except RowRefused:
            self.count(-offered, -offered)
            return held

    def _insert_carefully(self, batch: Batch) -> bool:
        """Say whether the next batch, too, is likely to hold a row that will be refused."""
        if not (suspects := self.lookout.search_batch(batch.data)):
            self._offer(batch, self.sieve)
            return self.sieve.stride < CALM_ROWS
        is_suspect = pc.is_in(number_rows(0, len(batch.data)), pa.array(suspects, pa.int64()))
        # These go first, or one could be blamed for sharing a key with a later row.
        self._offer(batch.filter(is_suspect), OneByOne(self.database))
        self._offer(batch.filter(pc.invert(is_suspect)), self.sieve)
        return True

    def _offer(self, batch: Batch, sieve: Bisector) -> None:
        def attempt(start: int, stop: int) -> None:
            self.count(stop - start, self.database.insert(self.table, self.columns, [batch.data[start:stop]]))

        def refuse(index: int, refusal: RowRefused) -> None:
            self.rejects.refuse(refusal, batch, index)
            if self.rejects.may_be_too_many:
                # The share of bad rows can be judged only against all rows, and reading is far cheaper
                # than singling out refused rows.
                self._remaining = spool(self._remaining)

        sieve.run(len(batch.data), attempt, refuse)


class Appender(Inserter):
    def count(self, offered: int, added: int) -> None:
        counts = self.database.monitor.counts
        counts.inserted += added
        counts.loaded += added
        # A trigger may drop a row without an error.
        counts.skipped += offered - added

    def relay(self, shaped: Shaped) -> bool:
        """Pass all the rows through unread, or none. A refused row must be read, to be set aside."""
        if (names := shaped.list_unchanged()) is None:
            return False
        monitor, passed = self.database.monitor, 0

        def count_passed(rows: int) -> None:
            nonlocal passed
            passed += rows
            monitor.activity = Activity.LOADING
            monitor.counts.received += rows
            self.count(rows, rows)

        try:
            with self.database.savepoint():
                added = self.database.relay(shaped.reader, names, self.table, self.columns, count_passed)
        except RowRefused:
            count_passed(-passed)
            monitor.log("A row was refused, so the copy starts again and checks each row.")
            return False
        if added is not None:
            self.count(0, added - passed)
        return added is not None
