"""Chooses among a source's rows that share a key as an incremental merge does: the newest cursor wins."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch
from apps.engine.compare.differences import Differences, Sift
from apps.engine.compare.last_load import hash_batch
from apps.engine.compare.matching import Outcome
from apps.engine.incremental.cursor import Cursor
from apps.engine.incremental.scales import POSITION

SCHEMA = pa.schema({"key": pa.uint64(), "position": POSITION})


def keep_newest(found: Differences, cursor: Cursor) -> Sift:
    """Return a filter that drops each row for which the comparison passed over a newer one of its key."""
    row_format = found.source.format

    def describe(batch: Batch) -> pa.Table:
        keys = hash_batch(row_format, row_format.normalize(batch.data.columns))[0]
        return pa.table(
            [keys.copy(), cursor.scale.to_positions(batch.source_rows[cursor.column])], schema=SCHEMA
        )

    def reduce(tables: list[pa.Table]) -> pa.Table:
        groups = pa.concat_tables(tables).group_by("key", use_threads=False)
        return groups.aggregate([("position", "max")]).rename_columns({"position_max": "position"})

    tables = [SCHEMA.empty_table()]
    for batch in found.source.read(Outcome.SUPERSEDED):
        tables.append(describe(batch))
        if sum(map(len, tables)) > 2 * len(tables[0]):
            tables = [reduce(tables)]
    newest = reduce(tables).sort_by("key").combine_chunks()
    keys, positions = newest["key"].to_numpy(), newest["position"].chunk(0)

    def sift(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            rows = describe(batch)
            ours = rows["key"].to_numpy()
            places = keys.searchsorted(ours).clip(max=len(keys) - 1)
            highest = positions.take(pa.array(places, mask=keys[places] != ours))
            is_older = pc.less(rows["position"].combine_chunks(), highest).fill_null(highest.is_valid())
            yield batch.filter(pc.invert(is_older))

    return sift
