"""Reads a target's rows as they are stored, inside a write transaction."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.postgresql.reader import CopyReader


def read(
    database: PostgreSQL, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    # A load keeps the role's time zone, on which the table's defaults and triggers may depend.
    if needs_utc := any(column.kind in (Kind.TIMESTAMPTZ, Kind.OTHER) for column in columns):
        database.execute("SET LOCAL TimeZone = 'UTC'")
    yield from CopyReader(database, f"({database.quote_parameters(sql, parameters)})", columns).scan()
    if needs_utc:
        database.execute("SET LOCAL TimeZone TO DEFAULT")
