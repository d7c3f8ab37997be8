"""Collects the keys that a log names, in a temporary file once they are many."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import itemgetter
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.tables import TableName
from apps.engine.formats.read.spool import BatchFile

BATCH_KEYS = 50_000
SORT_BYTES = 16 * 1024 * 1024

# The canonical text of each of a key's values, as the source's reader would return it.
Key = tuple[str, ...]


class ChangedKeys:
    def __init__(self) -> None:
        self.reasons: dict[TableName, str] = {}  # for comparing all rows of a table, to follow "since"
        self.loss = ""  # why the log could not be read, if so
        self._pending: dict[TableName, list[Key]] = {}
        self._stored: dict[TableName, list[int]] = {}
        self._sorted: dict[TableName, int] = {}  # how many keys each table has, once they are sorted
        self._held = 0
        self._file: BatchFile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def __contains__(self, table: TableName) -> bool:
        return table in self.reasons or table in self._pending or table in self._stored

    def add(self, table: TableName, keys: Sequence[Key]) -> None:
        """Note that the rows with these keys were inserted, updated or deleted."""
        if keys and table not in self.reasons:
            self._pending.setdefault(table, []).extend(keys)
            self._sorted.pop(table, None)
            self._held += len(keys)
            if self._held >= BATCH_KEYS:
                self._store()

    def add_all(self, table: TableName, reason: str) -> None:
        """Note that any row of a table may have changed."""
        self.reasons.setdefault(table, reason)

    def lose(self, reason: str) -> None:
        """Note that any row of any table may have changed."""
        self.loss = self.loss or reason

    def count(self, table: TableName) -> int:
        """Return how many keys `read` yields for a table."""
        return self._sort(table)

    def read(self, table: TableName, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield a table's keys in columns with these names. Only among millions may a key come twice."""
        self._sort(table)
        return (keys.rename_columns(list(names)) for keys in self._read(table))

    def _read(self, table: TableName) -> Iterator[pa.RecordBatch]:
        for number in self._stored.get(table, ()):
            assert self._file
            yield self._file.get(number).data
        if keys := self._pending.get(table):
            yield _to_batch(keys)

    def _put(self, keys: pa.RecordBatch) -> int:
        self._file = self._file or BatchFile()
        return self._file.put(Batch(keys, number_rows(0, 0)))

    def _store(self) -> None:
        for table, keys in self._pending.items():
            self._stored.setdefault(table, []).append(self._put(_to_batch(keys)))
        self._pending, self._held = {}, 0

    def _sort(self, table: TableName) -> int:
        """Sort a table's keys and drop their repeats, as many at a time as fit. Return their number."""
        if table not in self._stored:
            if keys := self._pending.get(table):
                keys[:] = dict.fromkeys(keys)
            return len(keys or ())
        if table not in self._sorted:
            numbers, count = [], 0
            for run in _gather(self._read(table)):
                found = _sort_distinct(run)
                for at in range(0, len(found), BATCH_KEYS):
                    # A mere slice would be stored with all of its array.
                    numbers.append(self._put(pa.concat_batches([found.slice(at, BATCH_KEYS)])))
                count += len(found)
            self._pending.pop(table, None)
            self._stored[table], self._sorted[table] = numbers, count
        return self._sorted[table]


def _gather(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    run: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        run.append(batch)
        if (size := size + batch.nbytes) >= SORT_BYTES:
            yield pa.concat_batches(run)
            run, size = [], 0
    if run:
        yield pa.concat_batches(run)


def _sort_distinct(keys: pa.RecordBatch) -> pa.RecordBatch:
    """Sort shorter values first, which puts numbers in the order of an index, whose pages are then reused."""
    order = [part for column in keys.columns for part in (pc.binary_length(column), column)]
    names = [str(place) for place in range(len(order))]
    keys = keys.take(pc.sort_indices(pa.record_batch(order, names), [(name, "ascending") for name in names]))
    is_new = reduce(pc.or_, (pc.not_equal(column[1:], column[:-1]) for column in keys.columns))
    return keys.filter(pa.concat_arrays([pa.array([True]), is_new.fill_null(True)]))


def _to_batch(keys: Sequence[Key]) -> pa.RecordBatch:
    # `zip` would make an iterator for each key, which keeps the garbage collector busy.
    places = range(len(keys[0]))
    columns = [pa.array(list(map(itemgetter(place), keys)), pa.string()) for place in places]
    return pa.record_batch(columns, [str(place) for place in range(len(columns))])
