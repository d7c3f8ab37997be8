"""Streams a table or a query out of DuckDB."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.connectors.database import quote
from apps.engine.connectors.duckdb import types
from apps.engine.connectors.select_reader import SelectReader
from apps.engine.values.rules import Problem
from apps.engine.values.typed import from_arrow

if TYPE_CHECKING:
    from apps.engine.connectors.duckdb.database import DuckDB


class DuckReader(SelectReader):
    def __init__(
        self,
        database: "DuckDB",
        relation: str,
        parameters: Mapping[str, Any],
        columns: Sequence[Column],
        key: Sequence[str] = (),
    ) -> None:
        super().__init__(columns, key)
        self.database, self.relation, self.parameters = database, relation, parameters

    def fetch(self, names: Sequence[str], ending: str) -> Iterator[pa.RecordBatch]:
        chosen = ", ".join(types.spell_reading(self.columns[name]) for name in names)
        sql = f"SELECT {chosen} FROM {self.relation} AS source WHERE {ending}"
        held: list[pa.RecordBatch] = []
        with self.database.calling() as connection:
            for rows in self.database.stream(connection, sql, self.parameters):
                self.database.monitor.check()
                held.append(pa.record_batch([from_arrow(values) for values in rows.columns], list(names)))
                if sum(map(len, held)) >= BATCH_ROWS or sum(one.nbytes for one in held) >= BATCH_BYTES:
                    yield pa.concat_batches(held)
                    held = []
        if held:
            yield pa.concat_batches(held)

    def refer(self, name: str) -> str:
        return f"source.{quote(name)}"

    def spell_moment(self, moment: datetime) -> str:
        return f"TIMESTAMP '{moment}'"

    def find_odd(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return types.find_odd(values, column)

    def read_clock(self) -> datetime:
        return datetime.now(UTC)
