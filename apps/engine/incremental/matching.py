"""Compares remembered rows with the source's, and separates new rows from edited ones."""

import re
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple
from zlib import crc32

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.errors import StepError
from apps.engine.incremental.hashes import join_values
from apps.engine.incremental.scales import POSITION

# `id` is a checksum of the columns that outlast a change to the row, where any are known.
SCHEMA = pa.schema([("position", POSITION), ("hash", pa.uint64()), ("id", pa.uint32())])
ID_ENDING = re.compile(r"[_ ][iI][dD]$|[a-z]I[dD]$")
# Large sets are compared in this many partitions, a power of two, since grouping takes several times their
# size.
PARTITIONS = 16
MAX_UNPARTITIONED_ROWS = 200_000


class Gains(NamedTuple):
    """The rows that were not there before, each with its number of copies as `change_sum`."""

    new: pa.Table
    changed: pa.Table  # each replaces a row that has gone
    unclear: pa.Table  # some are new and some changed, or rows were also deleted


def find_id_columns(names: Sequence[str], cursor: str) -> list[str]:
    """Guess the id of a source with no key: the column `id`, or else a first column such as `order_id`."""
    found = [name for name in names if name.lower() == "id"] or list(filter(ID_ENDING.search, names[:1]))
    return [name for name in found[:1] if name != cursor]


def is_stable_id(names: Sequence[str], key: Sequence[str] = ()) -> bool:
    """Return whether the columns are the source's key or `id`. One such as `customer_id` may be edited."""
    return [name.lower() for name in names] == ["id"] or bool(key and list(key) == list(names))


def checksum_ids(ids: pa.RecordBatch) -> pa.Array:
    if not ids.num_columns:
        return pa.nulls(len(ids), pa.uint32())
    return pa.array(map(crc32, join_values(ids).to_pylist()), pa.uint32(), size=len(ids))


def find_gained(before: Sequence[pa.Table], present: Sequence[pa.Table], *, repeats: bool) -> pa.Table:
    """Return each row that has more copies than before. With `repeats`, only those that had none."""
    sides = [(SCHEMA.empty_table(), 0), *((rows, -1) for rows in before), *((rows, 1) for rows in present)]
    both = pa.concat_tables(
        rows.append_column("change", pa.repeat(pa.scalar(sign, pa.int8()), len(rows))) for rows, sign in sides
    )
    partition_count, gained = PARTITIONS if len(both) > MAX_UNPARTITIONED_ROWS else 1, []
    partitions = pc.bit_wise_and(both["hash"], pa.scalar(partition_count - 1, pa.uint64())).cast(pa.int8())
    for partition in range(partition_count):
        grouped = both.filter(pc.equal(partitions, partition)).group_by(SCHEMA.names, use_threads=False)
        changes = grouped.aggregate([("change", "sum"), ("change", "min")])
        gained.append(changes.filter(pc.greater(changes["change_min" if repeats else "change_sum"], 0)))
    return pa.concat_tables(gained)


def classify_gains(
    before: Sequence[pa.Table],
    present: Sequence[pa.Table],
    *,
    repeats: bool,
    trusts_ids: bool,
    allows_deletes: bool = False,
) -> Gains:
    """Pair gained rows with lost ones at their position: by id, and then by their number.

    With `trusts_ids`, a row whose id no lost row had is new, whatever else was lost.
    With `allows_deletes`, gained rows also count as changed where more rows were lost.
    """
    gained = find_gained(before, present, repeats=repeats)
    positions = pc.unique(gained["position"])
    before, present = (
        [rows.filter(pc.is_in(rows["position"], positions)) for rows in side] for side in (before, present)
    )
    lost = find_gained(present, before, repeats=repeats)
    is_contested = pc.is_in(gained["position"], pc.unique(lost["position"]))
    new, contested = gained.filter(pc.invert(is_contested)), gained.filter(is_contested)
    added, removed = _count_by_id(contested, repeats=repeats), _count_by_id(lost, repeats=repeats)
    # By position, how many rows came and went with an id that the other side lacks.
    unpaired = {
        position: tuple(
            0 if trusts_ids else sum(count for one, count in side.items() if one not in other)
            for side, other in ((ids, removed[position]), (removed[position], ids))
        )
        for position, ids in added.items()
    }

    def classify(position: Decimal | None, one: int | None) -> str:
        gain, loss = (
            (added[position][one], removed[position][one]) if removed[position][one] else unpaired[position]
        )
        is_changed = gain <= loss if allows_deletes else gain == loss
        return "new" if not loss else "changed" if is_changed else "unclear"

    outcomes = pa.array(
        map(classify, contested["position"].to_pylist(), contested["id"].to_pylist()), pa.string()
    )
    found = Gains(*(contested.filter(pc.equal(outcomes, name)) for name in Gains._fields))
    return found._replace(new=pa.concat_tables([new, found.new]))


def repeat_copies(gained: pa.Table) -> pa.Table:
    places = [place for place, times in enumerate(gained["change_sum"].to_pylist()) for _ in range(times)]
    return gained.select(SCHEMA.names).take(pa.array(places, pa.int64()))


def refuse_unclear(cause: str, watermark: str | None) -> StepError:
    return StepError(
        "rows_unclear",
        f"{cause} Towpath cannot tell which of them it has appended, so nothing was loaded. Use Truncate and "
        f"Reset, or set the watermark by hand (it is {watermark}) to go on without any row up to it. "
        "A source with a primary key or an `id` column avoids this.",
    )


def pack_table(rows: pa.Table) -> str:
    if not len(rows):
        return ""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write_table(rows.combine_chunks())
    return b64encode(sink.getvalue()).decode()


def unpack_table(packed: str) -> pa.Table:
    return pa.ipc.open_stream(b64decode(packed)).read_all() if packed else SCHEMA.empty_table()


def _count_by_id(rows: pa.Table, *, repeats: bool) -> dict[Decimal | None, Counter[int | None]]:
    counts: dict[Decimal | None, Counter[int | None]] = defaultdict(Counter)
    columns = rows.select(["position", "id", "change_sum"]).to_pydict().values()
    for position, one, copies in zip(*columns, strict=True):
        counts[position][one] += 1 if repeats else copies
    return counts
