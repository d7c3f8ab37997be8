"""Reads a table or a query from a system that answers a SELECT in Arrow batches."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import Connector, number_rows
from apps.engine.connectors.reader import SAMPLE_ROWS, CursorReader, RowFilter
from apps.engine.connectors.sql.pushdown import Syntax, find_bound, render_among
from apps.engine.outputs import to_value
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.rules import Problem

TIME_KINDS = (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)


class SelectReader(CursorReader):
    syntax: Syntax

    def __init__(
        self,
        database: Connector,
        relation: str,
        parameters: Mapping[str, Any],
        columns: Sequence[Column],
        key: Sequence[str] = (),
    ) -> None:
        self.database, self.relation, self.parameters = database, relation, parameters
        self.columns = {column.name: column for column in columns}
        self.names: Sequence[str] = [column.name for column in columns]
        self.key = key
        self.condition = "true"
        self.chosen: list[Column] = []

    def fetch(self, columns: Sequence[Column], ending: str) -> Iterator[pa.RecordBatch]:
        return self.database.track(self._fetch(columns, ending))

    @abstractmethod
    def _fetch(self, columns: Sequence[Column], ending: str) -> Generator[pa.RecordBatch, None, None]:
        """Yield some columns as the canonical text of their kinds. `ending` follows the word WHERE."""

    @abstractmethod
    def refer(self, name: str) -> str:
        """Return SQL for a column in a condition."""

    @abstractmethod
    def render_text(self, name: str) -> str:
        """Return SQL for a column's value as text."""

    @abstractmethod
    def choose(self, column: Column) -> Column:
        """Return the type to copy a column as, where the server's own text would suit no other system."""

    @abstractmethod
    def find_invalid(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        """Find the values that have no canonical text."""

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = [self.choose(self.columns[name]) for name in wanted]
        return [column if wanted[column.name] else self._measure(column) for column in self.chosen]

    def _measure(self, column: Column) -> Column:
        if column.kind not in TIME_KINDS or (column.scale or 0) <= 6:
            return column
        finer = self.syntax.matches.format(value=self.render_text(column.name), pattern="[.][0-9]{6}0*[1-9]")
        found = sum(map(len, self.fetch([column], f"{self.condition} AND {finer} LIMIT 1")))
        return replace(column, fits_microseconds=not found)

    def batches(self) -> Iterator[Batch]:
        position = 1
        found = self._fetch_filtered(self.sift) if self.sift else self.fetch(self.chosen, self.condition)
        for data in filter(len, found):
            faults = RowErrors()
            for column, values in zip(self.chosen, data.columns, strict=True):
                faults.note(column.name, self.find_invalid(values, column), values)
            batch = faults.remove(Batch(data, number_rows(position, len(data))))
            yield replace(batch, original=None)
            position += len(data)

    def _fetch_filtered(self, sift: RowFilter) -> Iterator[pa.RecordBatch]:
        """Fetch filtered rows. The filter hashes what `scan` yields, so a converted column is read twice."""
        scanned = [self.columns[name] for name in self.names]
        columns = scanned + [column for column in self.chosen if column not in scanned]
        places = [columns.index(column) for column in self.chosen]
        for rows in self.fetch(columns, self.condition):
            yield rows.select(places).filter(sift(rows.select(range(len(scanned)))))

    def scan(self) -> Iterator[pa.RecordBatch]:
        return self.fetch([self.columns[name] for name in self.names], self.condition)

    def read_first_row(self) -> dict[str, Any]:
        """Return the first row as a step's outputs. Read to the end, since the query may still fail."""
        first: dict[str, Any] = {}
        for rows in self.scan():
            first = first or next(iter(rows.slice(0, 1).to_pylist()), {})
        return {name: to_value(text, self.columns[name].kind) for name, text in first.items()}

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        column = self.choose(self.columns[name])
        found = self.fetch([column], f"{self.refer(name)} IS NOT NULL LIMIT {SAMPLE_ROWS}")
        return column, pa.chunked_array([rows.column(0) for rows in found], pa.string()).combine_chunks()

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        column = self.choose(self.columns[name])
        value = self.render_text(name) if column.kind is Kind.TEXT else self.refer(name)
        self.condition = self.syntax.render_condition(value, find_bound(column, kind, lowest))

    def narrow_to(self, name: str, values: Sequence[int]) -> None:
        self.condition = render_among(self.refer(name), values)
