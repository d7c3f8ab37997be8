"""Narrows a comparison of keys between two PostgreSQL tables to the rows that may differ.

Each server sorts its rows into buckets by key, and returns one digest for each bucket. Only the buckets whose
digests differ need to be read.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import Condition, TableInfo, quote
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.postgresql.reader import WAIT_SECONDS, CopyReader

# A smaller table is read faster than it is digested.
MIN_ROWS = 5_000
BUCKET_ROWS = 32
MAX_BUCKETS = 2**19
# Integer keys are bucketed by range, which an index can find, unless they lie further apart than this.
MAX_MEAN_GAP = 64
# Past this many ranges, one more scan of the table is faster than planning a lookup for each.
MAX_RANGES = 3_000
# The text of these kinds depends on the session, or is slow to make. Equal values of them are identical.
HASHED_AS_STORED = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.UUID, Kind.BINARY)
DIGEST = [Column("bucket"), Column("rows"), Column("digest")]

# Returns SQL for a column of one side.
Refer = Callable[[int], str]


@dataclass(frozen=True)
class Narrowed:
    among: Condition  # the target's rows to read
    unread: int  # how many rows are in buckets that are equal on both sides


def narrow_to_differences(
    reader: CopyReader,
    target: PostgreSQL,
    table: TableInfo,
    live: Condition,
    pairs: Sequence[tuple[str, Column]],
    key_size: int,
) -> Narrowed | None:
    """Narrow `reader` to the buckets that differ. Return None, and leave it whole, where that saves nothing.

    `pairs` has the source's name and the target's column for each of the key's columns, and then for any
    other column to compare. `live` selects the target's rows that count.
    """
    columns = [column for _, column in pairs]
    if [reader.columns[reader.places[name]].kind for name, _ in pairs] != [one.kind for one in columns]:
        return None
    rows = target.quote_parameters(f"{table.name.sql} WHERE ({live.sql})", live.values)
    [([plan],)] = target.query(f"EXPLAIN (FORMAT json) SELECT FROM {rows}")
    if (estimate := int(plan["Plan"]["Plan Rows"])) < MIN_ROWS:
        return None
    buckets = _Buckets(columns, key_size, min(estimate // BUCKET_ROWS, MAX_BUCKETS))
    name, first = pairs[0]
    if key_size == 1 and first.kind is Kind.INTEGER and [*reader.key] == [name] and first.name in table.key:
        [(span,)] = target.query(
            f"SELECT max({quote(first.name)})::numeric - min({quote(first.name)}) FROM {rows}"
        )
        if span is not None and span <= MAX_MEAN_GAP * estimate:
            buckets.shift = int(span // buckets.count * 3 // 4).bit_length()

    def in_source(place: int) -> str:
        return f"c{reader.places[pairs[place][0]]}"

    def in_target(place: int) -> str:
        return quote(columns[place].name)

    ours, theirs = _run_together(
        partial(_digest, reader.database, buckets.render_digests(reader.source, in_source)),
        partial(_digest, target, buckets.render_digests(rows, in_target)),
        target,
    )
    both = ours.join(theirs, "bucket", join_type="full outer", right_suffix="_target", use_threads=False)
    is_equal = pc.and_(*(pc.equal(both[name], both[f"{name}_target"]) for name in ("rows", "digest")))
    is_equal = is_equal.fill_null(False)
    differing = sorted(both["bucket"].filter(pc.invert(is_equal)).to_pylist())
    if len(differing) > len(both) // 2:
        return None
    reader.condition = buckets.render_condition(differing, in_source)
    unread = pc.sum(both["rows"].filter(is_equal)).as_py() or 0
    return Narrowed(Condition(buckets.render_condition(differing, in_target)), unread)


@dataclass
class _Buckets:
    columns: Sequence[Column]
    key_size: int
    count: int
    shift: int | None = None  # if set, a bucket is a range of 2 ** shift keys. Otherwise keys are hashed.

    def render_digests(self, rows: str, refer: Refer) -> str:
        digest = f"sum({self._render_hash(len(self.columns), refer)})"
        return f"(SELECT {self._render_bucket(refer)}, count(*), {digest} FROM {rows} GROUP BY 1)"

    def render_condition(self, buckets: Sequence[int], refer: Refer) -> str:
        if self.shift is None or not 0 < len(buckets) <= MAX_RANGES:
            listed = ",".join(map(str, buckets))
            return f"{self._render_bucket(refer)} IN (SELECT unnest('{{{listed}}}'::bigint[]))"
        ranges = ((one << self.shift, ((one + 1) << self.shift) - 1) for one in buckets)
        return f"({' OR '.join(f'{refer(0)} BETWEEN {low} AND {high}' for low, high in ranges)})"

    def _render_bucket(self, refer: Refer) -> str:
        if self.shift is None:
            return f"({self._render_hash(self.key_size, refer)} % {self.count // 2})"
        return f"({refer(0)}::bigint >> {self.shift})"

    def _render_hash(self, size: int, refer: Refer) -> str:
        """Return SQL for a hash of the first columns. Each column's hash is the seed of the one before it."""
        seed = "0"
        for place in reversed(range(size)):
            value, kind = refer(place), self.columns[place].kind
            if kind is Kind.INTEGER:
                # The function folds a value into 32 bits, but not its seed.
                hashed = f"hashint8extended({value}, {value} # {seed})"
            elif kind in HASHED_AS_STORED:
                hashed = f"hash_array_extended(ARRAY[{value}], {seed})"
            else:
                hashed = f'hashtextextended({value}::text COLLATE "C", {seed})'
            seed = f"coalesce({hashed}, 1)"
        return seed


def _digest(database: PostgreSQL, relation: str) -> pa.Table:
    if not database.in_transaction:
        database.begin_reading()
    # Compiling a condition with thousands of ranges would take seconds. The planner expects a group for each
    # row, and so would sort them all.
    database.execute("SET LOCAL jit = off; SAVEPOINT towpath; SET LOCAL enable_sort = off")
    database.raise_work_memory()
    types = pa.schema({"bucket": pa.int64(), "rows": pa.int64(), "digest": pa.decimal128(38)})
    batches = [rows.cast(types) for rows in CopyReader(database, relation, DIGEST).scan()]
    database.roll_back_savepoint()
    return pa.Table.from_batches(batches, types)


def _run_together(
    on_source: Callable[[], pa.Table], on_target: Callable[[], pa.Table], target: PostgreSQL
) -> tuple[pa.Table, pa.Table]:
    with ThreadPoolExecutor(1, "towpath-digest") as pool:
        theirs = pool.submit(on_target)
        try:
            return on_source(), theirs.result()
        finally:
            while not theirs.done():
                target.cancel()
                wait([theirs], WAIT_SECONDS)
