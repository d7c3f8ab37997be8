"""Asks the target how it would store values, by writing them to a temporary table and reading them back."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import TableName, quote_all
from apps.engine.load.bisect import Bisector
from apps.engine.load.key_owners import ROW
from apps.engine.load.plan import Plan

NUMBER = Column(ROW, Kind.INTEGER)


class RoundTrip:
    def __init__(self, database: Database, plan: Plan, places: Sequence[int]) -> None:
        """`places` are the indexes of the plan's columns that take the trip."""
        self.database, self.plan, self.places = database, plan, places
        self._tables: dict[int, TempTable] = {}

    def convert(self, rows: pa.RecordBatch) -> tuple[list[pa.StringArray], pa.BooleanArray]:
        """Return the columns as they would read back, and which rows hold a value that is refused."""
        columns, is_refused = rows.columns, pa.repeat(False, len(rows))
        for place in self.places:
            given = columns[place]
            if given.null_count == len(given):
                continue
            encoded = given.dictionary_encode()
            stored, refused = self._convert_distinct(place, encoded.dictionary)
            columns[place] = stored.take(encoded.indices)
            is_refused = pc.or_(is_refused, pc.is_in(encoded.indices, pa.array(refused, pa.int32())))
        return columns, is_refused

    def _convert_distinct(self, place: int, values: pa.StringArray) -> tuple[pa.StringArray, list[int]]:
        database, columns = self.database, [self.plan.targets[place], NUMBER]
        table, names = self._open_empty(place), [column.name for column in columns]
        numbers = number_rows(0, len(values)).cast(pa.string())
        rows, refused = pa.record_batch([values, numbers], names), []

        def insert(start: int, stop: int) -> None:
            database.insert(table.name, columns, [rows[start:stop]])

        Bisector(database, len(rows)).run(len(rows), insert, lambda index, _: refused.append(index))
        found = database.read_stored(f"SELECT {quote_all(names)} FROM {table.name.sql}", {}, columns)
        stored = pa.concat_batches([rows[:0], *found])
        return stored.column(0).take(pc.index_in(numbers, stored.column(1))), refused

    def _open_empty(self, place: int) -> TempTable:
        database, column = self.database, self.plan.targets[place]
        if table := self._tables.get(place):
            table.clear([column], [NUMBER])
            return table
        name = TableName(database.temporary_schema, f"towpath_round_trip{place}")
        table = self._tables[place] = database.open_temp_table(name, self.plan.table.name, [])
        table.create([column], [NUMBER])
        return table

    def drop(self) -> None:
        while self._tables:
            self._tables.popitem()[1].drop()
