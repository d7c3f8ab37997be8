"""Reads a target's rows as they are stored, inside a write transaction."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.mysql.database import MySQL
from apps.engine.connectors.mysql.reader import RowReader


def read(
    database: MySQL, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    return RowReader(database, f"({database.session.from_standard(sql, parameters)})", columns).scan()
