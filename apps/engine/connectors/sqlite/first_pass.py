"""Keeps the rows that were read to find their types, since reading them again takes far longer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.sqlite.values import TypeFinder, convert
from apps.engine.errors import StepError
from apps.engine.formats.read.spool import BatchFile

# A source that needs more than this of the temporary folder, or more than is free there, is read twice.
MAX_BYTES = 2**30


class FirstPass:
    def __init__(self, stack: ExitStack, condition: str, finders: Iterable[TypeFinder]) -> None:
        self.condition = condition
        self.finders = {found.declared.name: found for found in finders}
        self.file: BatchFile | None = stack.enter_context(closing(BatchFile()))
        self.rows = self.size = 0

    def add(self, texts: pa.RecordBatch, held: pa.RecordBatch) -> None:
        """Keep what `TypeFinder.add` has returned for each column."""
        if not self.file:
            return
        self.size += texts.nbytes + held.nbytes
        if self.size <= MAX_BYTES:
            with suppress(StepError):
                self.file.put(Batch(held, number_rows(self.rows + 1, len(held)), original=texts))
                self.rows += len(held)
                return
        self.file.close()
        self.file = None

    def has(self, columns: Sequence[Column], condition: str) -> bool:
        if not self.file or condition != self.condition or not all(c.name in self.finders for c in columns):
            return False
        # As text, stray bytes cannot be told from their neighbours.
        return not any(c.kind is Kind.TEXT and bytes in self.finders[c.name].types for c in columns)

    def replay(self, columns: Sequence[Column]) -> Iterator[Batch]:
        assert self.file
        with closing(self.file) as file:
            for batch in map(file.get, range(len(file.offsets))):
                arrays = [
                    batch.data[column.name]
                    if column == self.finders[column.name].expected
                    else convert(batch.source_rows[column.name], column)
                    for column in columns
                ]
                yield Batch(pa.record_batch(arrays, [column.name for column in columns]), batch.lines)
