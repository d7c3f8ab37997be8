"""Reads a table or a query with COPY."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
from pyarrow import csv

from apps.engine.columns import Batch, Column
from apps.engine.connectors.base import BATCH_BYTES, number_rows

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL


class CopyReader:
    def __init__(
        self, database: "PostgreSQL", relation: str, columns: Sequence[Column], key: Sequence[str] = ()
    ) -> None:
        self.database = database
        self.relation = relation
        self.columns = columns
        self.names = [column.name for column in columns]
        self.key = key
        self.chosen: list[int] = []

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = [self.names.index(name) for name in wanted]
        return [self.columns[index] for index in self.chosen]

    def batches(self) -> Iterator[Batch]:
        aliases = ", ".join(f"c{index}" for index in range(len(self.names)))
        chosen = ", ".join(f"c{index}" for index in self.chosen)
        select = f"SELECT {chosen} FROM {self.relation} AS source({aliases})"
        position = 1
        # Quoting every value keeps a leading U+FEFF from being taken for a byte-order mark.
        for chunk in self._read_chunks(f"COPY ({select}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)"):
            for data in self._parse(chunk).to_batches():
                yield Batch(data, number_rows(position, len(data)))
                position += len(data)
        self.database.execute("ROLLBACK")

    def _read_chunks(self, statement: str) -> Iterator[bytearray]:
        """The server sends one row a message, so each chunk holds whole rows."""
        with self.database.calling() as connection, connection.cursor().copy(statement.encode()) as copy:
            chunk = bytearray()
            for row in copy:
                chunk += row
                if len(chunk) >= BATCH_BYTES:
                    yield chunk
                    chunk = bytearray()
            if chunk:
                yield chunk

    def _parse(self, chunk: bytearray) -> pa.Table:
        names = [self.names[index] for index in self.chosen]
        return csv.read_csv(
            pa.py_buffer(chunk),
            csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
