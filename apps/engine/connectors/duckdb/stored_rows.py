"""Reads a target's rows as they are stored, inside a write transaction."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.duckdb.database import DuckDB
from apps.engine.connectors.duckdb.reader import DuckReader
from apps.engine.connectors.duckdb.types import as_read


def read(
    database: DuckDB, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    return DuckReader(database, f"({sql})", parameters, [*map(as_read, columns)]).scan()
