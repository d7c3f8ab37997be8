"""Reads a table or a query from a system that answers a SELECT in Arrow batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from math import floor
from uuid import UUID

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.reader import SAMPLE_ROWS, Sift, Writers
from apps.engine.values.faults import Faults
from apps.engine.values.rules import Problem

MOMENTS = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)


class SelectReader(ABC):
    sift: Sift | None = None
    keeps_snapshot = False

    def __init__(self, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.columns = {column.name: column for column in columns}
        self.names: Sequence[str] = [column.name for column in columns]
        self.key = key
        self.condition = "true"
        self.chosen: list[str] = []

    @abstractmethod
    def fetch(self, names: Sequence[str], ending: str) -> Iterator[pa.RecordBatch]:
        """Some columns as canonical text. `ending` follows the word WHERE."""

    @abstractmethod
    def refer(self, name: str) -> str:
        """SQL for a column in a condition."""

    @abstractmethod
    def spell_moment(self, moment: datetime) -> str:
        """SQL for a time in UTC, or for one somewhat earlier."""

    @abstractmethod
    def find_odd(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        """The values that have no canonical text."""

    @abstractmethod
    def read_clock(self) -> datetime: ...

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = list(wanted)
        return [self.columns[name] for name in wanted]

    def batches(self) -> Iterator[Batch]:
        found: Iterator[pa.RecordBatch]
        if sift := self.sift:
            found = (rows.select(self.chosen).filter(sift(rows)) for rows in self.scan())
        else:
            found = self.fetch(self.chosen, self.condition)
        position = 1
        for data in filter(len, found):
            faults = Faults()
            for name, values in zip(self.chosen, data.columns, strict=True):
                faults.note(name, self.find_odd(values, self.columns[name]), values)
            batch = faults.remove(Batch(data, number_rows(position, len(data))))
            yield replace(batch, original=None)
            position += len(data)

    def scan(self) -> Iterator[pa.RecordBatch]:
        return self.fetch(self.names, self.condition)

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        found = self.fetch([name], f"{self.refer(name)} IS NOT NULL LIMIT {SAMPLE_ROWS}")
        values = pa.chunked_array([rows.column(0) for rows in found], pa.string())
        return self.columns[name], values.combine_chunks()

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        held, value = self.columns[name].kind, self.refer(name)
        if held in MOMENTS and kind is Kind.TIMESTAMP:
            bound = self.spell_moment(datetime.fromisoformat(lowest))
        elif held in (Kind.INTEGER, Kind.DECIMAL) and kind is Kind.DECIMAL:
            bound = str(floor(Decimal(lowest)))
        else:
            return
        self.condition = f"({value} >= {bound} OR {value} IS NULL)"

    def watch_writers(self, name: str, claim: UUID) -> Writers | None:
        return None
