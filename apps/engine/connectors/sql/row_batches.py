"""The base of readers whose driver returns rows one by one, and whose server may break its own types."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS, number_rows
from apps.engine.connectors.reader import ORDERED, CursorReader
from apps.engine.monitor import Monitor
from apps.engine.values.casts import cast
from apps.engine.values.row_errors import RowErrors

# Rows are fetched a few at a time, since nothing says how large the next ones are.
FETCH_ROWS = 200


def gather(fetch: Callable[[int], Sequence[Any]], monitor: Monitor) -> Iterator[list[list[Any]]]:
    """Yield batches of a cursor's rows, each as a list of columns."""
    values: list[Any] = []  # of one row after another, which slices into columns faster than rows zip
    size, step, width = 0, 1, 0
    while fetched := fetch(step):
        monitor.check()
        values += chain.from_iterable(fetched)
        width = len(fetched[-1])
        row_bytes = sum(len(value) if isinstance(value, str | bytes) else 8 for value in fetched[-1])
        size += row_bytes * len(fetched)
        step = max(1, min(FETCH_ROWS, step * 2, BATCH_BYTES // (row_bytes + 1)))
        if size >= BATCH_BYTES or len(values) >= BATCH_ROWS * width:
            yield [values[place::width] for place in range(width)]
            values, size = [], 0
    if values:
        yield [values[place::width] for place in range(width)]


class FetchingReader(CursorReader):
    # The kinds whose values must be checked. A row with one that is not what its column says is rejected.
    checked_kinds: frozenset[Kind]

    def __init__(self, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.columns = {column.name: column for column in columns}
        self.names: Sequence[str] = [column.name for column in columns]
        self.key = key
        self.chosen: list[Column] = []

    @abstractmethod
    def fetch(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield these columns of the rows, as text."""

    @abstractmethod
    def fetch_some(self, name: str) -> pa.StringArray:
        """Return some of a column's values that are not NULL."""

    @abstractmethod
    def end_snapshot(self) -> None: ...

    def choose(self, column: Column, target: Column | None) -> Column:
        """Return the type in which a column's values will come."""
        if column.kind in self.checked_kinds and target and target.kind is Kind.TEXT:
            # Text holds even what is no real date.
            return Column(column.name, nullable=column.nullable, system=column.system)
        return column

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = [self.choose(self.columns[name], target) for name, target in wanted.items()]
        return self.chosen

    def scan(self) -> Iterator[pa.RecordBatch]:
        return self.fetch(self.names)

    def batches(self) -> Iterator[Batch]:
        names = [column.name for column in self.chosen]
        position = 1
        for rows in self.scan() if self.sift else self.fetch(names):
            data = rows.select(names).filter(self.sift(rows)) if self.sift else rows
            if len(data):
                yield self._check_values(Batch(data, number_rows(position, len(data))))
                position += len(data)
        if not self.keeps_snapshot:
            self.end_snapshot()

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        column = self.columns[name]
        return column, pa.array([ORDERED[column.kind]]) if column.kind in ORDERED else self.fetch_some(name)

    def _check_values(self, batch: Batch) -> Batch:
        data, faults = batch.data, RowErrors()
        for index, column in enumerate(self.chosen):
            if column.kind in self.checked_kinds:
                values = data.column(index)
                result = cast(values, Column(""), replace(column, nullable=True))
                faults.note(column.name, result.problems, values)
                data = data.set_column(index, column.name, result.values)
        return replace(faults.remove(replace(batch, data=data, original=batch.data)), original=None)
