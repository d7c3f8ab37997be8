"""Collects the keys that a log names, in a temporary file once they are many."""

from collections.abc import Iterator, Sequence
from typing import Self

import pyarrow as pa

from apps.engine.columns import Batch
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import TableName
from apps.engine.formats.read.spool import BatchFile

BATCH_KEYS = 50_000

# The canonical text of each of a key's values, as the source's reader would return it.
Key = tuple[str, ...]


class ChangedKeys:
    def __init__(self) -> None:
        self.reasons: dict[TableName, str] = {}  # for comparing all rows of a table, to follow "since"
        self.loss = ""  # why the log could not be read, if so
        self._pending: dict[TableName, set[Key]] = {}
        self._stored: dict[TableName, list[int]] = {}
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
            self._pending.setdefault(table, set()).update(keys)
            self._held += len(keys)
            if self._held >= BATCH_KEYS:
                self._store()

    def add_all(self, table: TableName, reason: str) -> None:
        """Note that any row of a table may have changed."""
        self.reasons.setdefault(table, reason)

    def lose(self, reason: str) -> None:
        """Note that any row of any table may have changed."""
        self.loss = self.loss or reason

    def read(self, table: TableName, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield a table's keys in columns with these names. A key may be in several batches."""
        for number in self._stored.get(table, ()):
            assert self._file
            yield self._file.get(number).data.rename_columns(list(names))
        if keys := self._pending.get(table):
            yield _to_batch(keys).rename_columns(list(names))

    def _store(self) -> None:
        self._file = self._file or BatchFile()
        for table, keys in self._pending.items():
            number = self._file.put(Batch(_to_batch(keys), number_rows(0, 0)))
            self._stored.setdefault(table, []).append(number)
        self._pending, self._held = {}, 0


def _to_batch(keys: set[Key]) -> pa.RecordBatch:
    columns = [pa.array(values, pa.string()) for values in zip(*keys, strict=True)]
    return pa.record_batch(columns, [str(place) for place in range(len(columns))])
