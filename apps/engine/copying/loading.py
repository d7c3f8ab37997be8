"""Inserts batches in bulk, and singles out the rows that only the database can judge."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from apps.engine.columns import Batch, Column
from apps.engine.connectors.database import Database, RowRefused, TableName
from apps.engine.copying.flow import spool
from apps.engine.copying.plan import Plan
from apps.engine.copying.rejects import Rejects

# Batches share a savepoint, and stay in memory, up to this size. One for each batch would idle the server.
ROUND_BYTES = 24 * 1024 * 1024


def bisect(
    database: Database,
    start: int,
    stop: int,
    attempt: Callable[[int, int], None],
    refuse: Callable[[int, RowRefused], None],
) -> None:
    """Attempt a range of rows. Where the database refuses it, halve it until each bad row stands alone."""
    try:
        with database.savepoint():
            attempt(start, stop)
        return
    except RowRefused as refusal:
        if stop - start == 1:
            refuse(start, refusal)
            return
    middle = (start + stop) // 2
    bisect(database, start, middle, attempt, refuse)
    bisect(database, middle, stop, attempt, refuse)


class Inserter:
    def __init__(
        self, database: Database, table: TableName, columns: Sequence[Column], rejects: Rejects
    ) -> None:
        self.database = database
        self.table = table
        self.columns = columns
        self.rejects = rejects

    def count(self, offered: int, added: int) -> None:
        """Called as rows go in, and with negative numbers when they are rolled back."""

    def insert(self, batches: Iterable[Batch]) -> None:
        remaining = iter(batches)
        while (first := next(remaining, None)) is not None:
            if not (refused := self._insert_round(first, remaining)):
                continue
            if self.rejects.max_percent and not self.rejects.all_received:
                # The share of bad rows can be judged only against all rows, and reading is far cheaper
                # than singling out refused rows.
                remaining = spool(remaining)
            for batch in refused:
                self._insert_carefully(batch)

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

    def _insert_carefully(self, batch: Batch) -> None:
        def attempt(start: int, stop: int) -> None:
            self.count(stop - start, self.database.insert(self.table, self.columns, [batch.data[start:stop]]))

        def refuse(index: int, refusal: RowRefused) -> None:
            self.rejects.refuse(refusal, batch, index)

        bisect(self.database, 0, len(batch.data), attempt, refuse)


class Appender(Inserter):
    def count(self, offered: int, added: int) -> None:
        counts = self.database.monitor.counts
        counts.inserted += added
        counts.loaded += added
        # A trigger may drop a row without an error.
        counts.skipped += offered - added


def append(database: Database, plan: Plan, batches: Iterable[Batch], rejects: Rejects) -> None:
    Appender(database, plan.table.name, plan.targets, rejects).insert(batches)
