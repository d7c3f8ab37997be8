"""Reads a target's rows as they are stored, inside a write transaction.

A source's reader settles a column's type from all its values. Here each value is formatted on its own, as the
text that a load turns into that value.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.sql.row_batches import gather
from apps.engine.connectors.sqlite.values import find_types, format_value
from apps.engine.values.arrays import map_distinct, patch
from apps.engine.values.typed import from_arrow

if TYPE_CHECKING:
    from apps.engine.connectors.sqlite.database import SQLite


def read(
    database: "SQLite", sql: str, parameters: Mapping[str, str], columns: Sequence[Column]
) -> Iterator[pa.RecordBatch]:
    def fetch() -> Generator[pa.RecordBatch, None, None]:
        with database.calling() as connection, closing(connection.execute(sql, parameters)) as cursor:
            for values in gather(cursor.fetchmany, database.monitor):
                yield pa.record_batch([*map(_format, values, columns)], [column.name for column in columns])

    return database.track(fetch())


def _format(values: Sequence[Any], column: Column) -> pa.StringArray:
    stored = find_types(values)
    if len(stored) < 2:
        return _format_alike(values, next(iter(stored), str), column)
    parts = (
        _format_alike([value if type(value) is one else None for value in values], one, column)
        for one in stored
    )
    return pc.coalesce(*parts)


def _format_alike(values: Sequence[Any], stored: type, column: Column) -> pa.StringArray:
    if stored is bytes:
        return pa.array(list(map(format_value, values)), pa.string())
    texts = pa.array(values, pa.string()) if stored is str else from_arrow(pa.array(values))
    if stored is int and column.kind is Kind.BOOLEAN:
        return pc.coalesce(pa.array(["f", "t"]).take(pc.index_in(texts, pa.array(["0", "1"]))), texts)
    if stored is float and column.kind is Kind.DECIMAL:
        return patch(texts, pc.match_substring(texts, "e"), _expand_exponents)
    if stored is str and column.kind is Kind.TIMESTAMPTZ:
        return pc.if_else(pc.ends_with(texts, "+00:00"), pc.utf8_slice_codeunits(texts, 0, -3), texts)
    return texts


def _expand_exponents(texts: pa.StringArray) -> pa.StringArray:
    return map_distinct(texts, lambda text: format(Decimal(text), "f"))
