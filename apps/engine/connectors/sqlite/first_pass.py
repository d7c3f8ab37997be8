"""Keeps the rows that were read to find their types, since reading them again takes far longer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.reader import RowFilter
from apps.engine.connectors.sqlite.values import TypeFinder, convert, format_each
from apps.engine.errors import StepError
from apps.engine.formats.read.spool import BatchFile

# A source that needs more than this of the temporary folder, or more than is free there, is read twice.
MAX_BYTES = 2**30
# So many sources of one session may await their replay: a copy's rows and its deletions. A plan replays none.
MAX_WAITING = 2


class FirstPass:
    def __init__(
        self, waiting: list["FirstPass"], condition: str, finders: Iterable[TypeFinder], *, is_sifted: bool
    ) -> None:
        """With `is_sifted`, the rows are also kept as a filter needs them: as `scan` formats them."""
        self.condition, self.is_sifted = condition, is_sifted
        self.finders = {found.declared.name: found for found in finders}
        self.file: BatchFile | None = None
        with suppress(OSError):
            self.file = BatchFile()
        self.size = 0
        waiting.append(self)
        if len(waiting) > MAX_WAITING:
            waiting.pop(0).discard()

    def discard(self) -> None:
        if self.file:
            self.file.close()
        self.file = None

    def add(self, columns: Sequence[Sequence[Any]]) -> None:
        """Show each column's values to its finder, and keep them."""
        texts, held = {}, {}
        for (name, found), values in zip(self.finders.items(), columns, strict=True):
            texts[name], held[name] = found.add(values)
            if self.file and self.is_sifted and float in found.types:
                texts[name] = format_each(values)
        if not self.file:
            return
        batch = Batch(pa.record_batch(held), number_rows(1, len(columns[0])), original=pa.record_batch(texts))
        self.size += batch.data.nbytes + batch.source_rows.nbytes
        if self.size <= MAX_BYTES:
            with suppress(StepError):
                self.file.put(batch)
                return
        self.discard()

    def has(self, columns: Sequence[Column], condition: str, sifted: Sequence[str]) -> bool:
        """Return whether these columns can be replayed, and those that a filter reads."""
        return (
            self.file is not None
            and (condition, bool(sifted)) == (self.condition, self.is_sifted)
            and {*sifted, *(column.name for column in columns)} <= set(self.finders)
            and all(map(self._can_convert, columns))
        )

    def _can_convert(self, column: Column) -> bool:
        found = self.finders[column.name]
        if column.kind is Kind.TEXT and bytes in found.types:
            return False  # As text, stray bytes cannot be told from their neighbours.
        # A filter's text of a float is not the canonical one.
        return column == found.expected or not (self.is_sifted and float in found.types)

    def replay(
        self, columns: Sequence[Column], sifted: Sequence[str], sift: RowFilter | None
    ) -> Iterator[Batch]:
        assert self.file
        file, self.file, position = self.file, None, 1
        with closing(file):
            for batch in map(file.get, range(len(file.offsets))):
                rows = batch.filter(sift(batch.source_rows.select(sifted))) if sift else batch
                if count := len(rows.data):
                    arrays = {column.name: self._convert(rows, column) for column in columns}
                    yield Batch(pa.record_batch(arrays), number_rows(position, count))
                    position += count

    def _convert(self, rows: Batch, column: Column) -> pa.StringArray:
        if column == self.finders[column.name].expected:
            return rows.data[column.name]
        return convert(rows.source_rows[column.name], column)
