"""Streams a table or a query out of DuckDB."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.connectors.duckdb import types
from apps.engine.connectors.sql.pushdown import Syntax
from apps.engine.connectors.sql.select_reader import SelectReader
from apps.engine.connectors.tables import quote
from apps.engine.values.rules import Problem

if TYPE_CHECKING:
    from apps.engine.connectors.duckdb.database import DuckDB


class DuckReader(SelectReader):
    database: "DuckDB"
    syntax = Syntax("TIMESTAMP '{}'".format, matches="regexp_matches({value}, '{pattern}')")

    def _fetch(self, columns: Sequence[Column], ending: str) -> Generator[pa.RecordBatch, None, None]:
        names = [column.name for column in columns]
        chosen = ", ".join(f"{types.render_read(one)} AS c{place}" for place, one in enumerate(columns))
        sql = f"SELECT {chosen} FROM {self.relation} AS source WHERE {ending}"
        held: list[pa.RecordBatch] = []
        with self.database.calling() as connection:
            for rows in self.database.stream(connection, sql, self.parameters):
                self.database.monitor.check()
                held.append(pa.record_batch([*map(types.to_text, rows.columns, columns)], names))
                if sum(map(len, held)) >= BATCH_ROWS or sum(one.nbytes for one in held) >= BATCH_BYTES:
                    yield pa.concat_batches(held)
                    held = []
        if held:
            yield pa.concat_batches(held)

    def refer(self, name: str) -> str:
        return f"source.{quote(name)}"

    def render_text(self, name: str) -> str:
        return f"CAST({self.refer(name)} AS VARCHAR)"

    def choose(self, column: Column) -> Column:
        return types.as_read(column)

    def find_invalid(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return types.find_invalid(values, column)


class OwnTextReader(DuckReader):
    """Reads a list as DuckDB's own text and not as JSON, since that is what DuckDB's cast makes of it."""

    def choose(self, column: Column) -> Column:
        return column
