"""Reads a table or a query. Any SQLite column may hold any value, so a declared type is checked first."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from itertools import compress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.reader import SAMPLE_ROWS, CursorReader
from apps.engine.connectors.sql.pushdown import render_among
from apps.engine.connectors.sql.row_batches import gather
from apps.engine.connectors.sqlite.first_pass import FirstPass
from apps.engine.connectors.sqlite.values import (
    TEXT,
    TypeFinder,
    convert,
    find_types,
    format_each,
    format_values,
)
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.rules import Problem

if TYPE_CHECKING:
    from apps.engine.connectors.sqlite.database import SQLite

STRAY_BYTES = Problem("stray_bytes", "The value is bytes, and the column that it is bound for is not.")


class RowReader(CursorReader):
    def __init__(
        self, database: "SQLite", relation: str, columns: Mapping[str, Column], key: Sequence[str] = ()
    ) -> None:
        """`columns` are keyed by their SQL names in `relation`, which must return the same rows each time."""
        self.database = database
        self.relation = relation
        self.condition = "1"
        self.names: Sequence[str] = [column.name for column in columns.values()]
        self.key = key
        self.declared = {column.name: (sql, column) for sql, column in columns.items()}
        self.chosen: list[Column] = []
        self.takes_bytes: list[bool] = []
        self._finders: dict[tuple[str, str], TypeFinder] = {}  # by column name and condition
        self._first_pass: FirstPass | None = None

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        finders = self._scan_types(list(wanted))
        self.chosen = [found.conclude() for found in finders.values()]
        for index, (target, found) in enumerate(zip(wanted.values(), finders.values(), strict=True)):
            if target and target.kind in (Kind.TEXT, Kind.OTHER) and found.types == {str}:
                # From text to text, a date or a number keeps its own format.
                self.chosen[index] = replace(TEXT, name=found.declared.name)
        self.takes_bytes = [
            Kind.BINARY in (column.kind, target and target.kind)
            for column, target in zip(self.chosen, wanted.values(), strict=True)
        ]
        return self.chosen

    def _scan_types(self, names: Sequence[str]) -> dict[str, TypeFinder]:
        """Read the columns' values to find their types, unless an earlier `select` has done so."""
        if new := [name for name in names if (name, self.condition) not in self._finders]:
            finders = {(name, self.condition): TypeFinder(self.declared[name][1]) for name in new}
            kept = FirstPass(
                self.database.first_passes, self.condition, finders.values(), is_sifted=bool(self.sift)
            )
            for columns in self._fetch(new):
                kept.add(columns)
            self._finders |= finders
            self._first_pass = kept
        return {name: self._finders[name, self.condition] for name in names}

    def batches(self) -> Iterator[Batch]:
        kept, self._first_pass = self._first_pass, None
        if kept and kept.has(self.chosen, self.condition, self.names if self.sift else ()):
            yield from kept.replay(self.chosen, self.names, self.sift)
        else:
            yield from self._read_again()
        if not self.keeps_snapshot:
            self.database.execute("ROLLBACK")

    def _read_again(self) -> Iterator[Batch]:
        names = [column.name for column in self.chosen]
        position = 1
        for columns in self._fetch_filtered(names):
            texts = (format_values(values, find_types(values)) for values in columns)
            data = pa.record_batch(list(map(convert, texts, self.chosen)), names)
            yield self._reject_stray_bytes(Batch(data, number_rows(position, len(data))), columns)
            position += len(data)

    def scan(self) -> Iterator[pa.RecordBatch]:
        return map(self._format_rows, self._fetch(self.names))

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        sql, column = self.declared[name]
        found = self.database.query(
            f"SELECT {sql} FROM {self.relation} WHERE {sql} <> '' LIMIT {SAMPLE_ROWS}"
        )
        return column, format_each([value for (value,) in found])

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        # Dates come in many formats, which do not sort as text. The margins cover SQLite's rounding.
        sql = self.declared[name][0]
        if kind is Kind.TIMESTAMP:
            bound = f"julianday('{datetime.fromisoformat(lowest)}') - 0.0001"
            # SQLite takes 30 February for a day in March.
            is_real = f"date(substr({sql}, 1, 10), '+0 days') = substr({sql}, 1, 10)"
            below = f"{sql} GLOB '[0-9][0-9][0-9][0-9]-*' AND julianday({sql}) < {bound} AND {is_real}"
        elif kind is Kind.DECIMAL:
            number = float(Decimal(lowest))
            below = f"typeof({sql}) IN ('integer', 'real') AND {sql} < {number - abs(number) / 1e12!r}"
            digits = f"{sql} GLOB '[0-9]*' AND {sql} NOT GLOB '*[^0-9]*' AND length({sql}) < 16"
            below += f" OR typeof({sql}) = 'text' AND {digits} AND CAST({sql} AS INTEGER) < {number!r}"
        elif kind is Kind.BINARY and not len(lowest) % 2:
            digits = lowest[2:]
            below = f"typeof({sql}) = 'blob' AND length({sql}) = {len(digits) // 2} AND {sql} < x'{digits}'"
        else:
            return
        self.condition = f"NOT coalesce({below}, 0)"

    def narrow_to(self, name: str, values: Sequence[int]) -> None:
        self.condition = render_among(self.declared[name][0], values)

    def _format_rows(self, columns: Sequence[Sequence[Any]]) -> pa.RecordBatch:
        return pa.record_batch(list(map(format_each, columns)), list(self.names))

    def _fetch_filtered(self, names: Sequence[str]) -> Iterator[list[list[Any]]]:
        if not self.sift:
            yield from self._fetch(names)
            return
        for columns in self._fetch(self.names):
            if any(wanted := self.sift(self._format_rows(columns)).to_pylist()):
                yield [list(compress(columns[self.names.index(name)], wanted)) for name in names]

    def _fetch(self, names: Sequence[str]) -> Iterator[list[list[Any]]]:
        """Yield batches of rows, each as a list of columns."""
        return self.database.track(self._gather(", ".join(self.declared[name][0] for name in names)))

    def _gather(self, chosen: str) -> Generator[list[list[Any]], None, None]:
        sql = f"SELECT {chosen} FROM {self.relation} WHERE {self.condition}"
        with self.database.calling() as connection, closing(connection.execute(sql)) as cursor:
            yield from gather(cursor.fetchmany, self.database.monitor)

    def _reject_stray_bytes(self, batch: Batch, columns: Sequence[Sequence[Any]]) -> Batch:
        faults = RowErrors()
        for column, values, welcome in zip(self.chosen, columns, self.takes_bytes, strict=True):
            if not welcome and column.kind is Kind.TEXT and bytes in find_types(values):
                strays = {row: STRAY_BYTES for row, value in enumerate(values) if isinstance(value, bytes)}
                faults.note(column.name, strays, batch.data[column.name])
        return faults.remove(batch)
