"""Reads a target's rows as they are stored."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.clickhouse.database import ClickHouse
from apps.engine.connectors.clickhouse.reader import ClickReader
from apps.engine.connectors.clickhouse.types import as_read


def read(
    database: ClickHouse, sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    reader = ClickReader(database, f"({sql})", parameters, [*map(as_read, columns)])
    # Some engines keep old versions of rows until a merge.
    reader.final = database.session.profile.can_set("final", "1")
    return reader.scan()
