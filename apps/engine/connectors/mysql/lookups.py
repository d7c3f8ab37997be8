"""Finds rows by their keys, through the table's index."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.mysql.literals import render_literals
from apps.engine.connectors.mysql.session import backquote
from apps.engine.values.arrays import join

# From 1,000 values on, MariaDB makes a list into a join, for which it may read the whole table.
KEYS_PER_QUERY = 900


def render_conditions(
    keys: pa.RecordBatch, columns: Sequence[Column], max_packet: int
) -> Iterator[tuple[pa.RecordBatch, str]]:
    """Yield some of the keys at a time, with a condition for them that takes at most half a packet."""
    names = [f"source.{backquote(column.name)}" for column in columns]
    values = list(map(render_literals, keys.columns, columns))
    if len(columns) == 1:
        terms, head, separator = values[0], f"{names[0]} IN (", ","
    else:
        # A list of rows uses no index if a column's character set is not the connection's.
        equal = (join(f"{name}=", value) for name, value in zip(names, values, strict=True))
        terms, head, separator = pc.binary_join_element_wise(*equal, " AND "), "(", " OR "
    longest = (pc.max(pc.binary_length(terms)).as_py() or 0) + len(separator)
    step = max(1, min(KEYS_PER_QUERY, max_packet // 2 // longest))
    for at in range(0, len(keys), step):
        yield keys[at : at + step], f"{head}{separator.join(terms[at : at + step].to_pylist())})"


def keep_exact(rows: pa.RecordBatch, keys: pa.RecordBatch, columns: Sequence[Column]) -> pa.RecordBatch:
    """Drop the rows that only a collation takes for these keys, as `A` for `a`."""
    if all(column.kind is not Kind.TEXT for column in columns):
        return rows
    found, wanted = (
        zip(*(batch[column.name].to_pylist() for column in columns), strict=True) for batch in (rows, keys)
    )
    return rows.filter(pa.array(map(set(wanted).__contains__, found), pa.bool_()))
