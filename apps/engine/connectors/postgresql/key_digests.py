"""Narrows a comparison of keys between two PostgreSQL tables to the rows that may differ.

Each server sorts its rows into buckets by key, and returns one digest for each bucket. Only the buckets whose
digests differ need to be read.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from math import log2

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.postgresql.reader import WAIT_SECONDS, CopyReader
from apps.engine.connectors.tables import Condition, TableInfo, quote

# A smaller table is read faster than it is digested.
MIN_ROWS = 5_000
BUCKET_ROWS = 32
MAX_BUCKETS = 2**19
# Integer keys are bucketed by range, which an index can find, unless gaps would make a range this crowded.
MAX_RANGE_ROWS = 1_024
SAMPLE_KEYS = 2_000
# Past this share of the buckets, one more scan of the table is faster than looking each up in the index.
MAX_LOOKUP_SHARE = 0.1
# The text of these kinds depends on the session, or is slow to make. Equal values of them are identical.
HASHED_AS_STORED = (Kind.DATE, Kind.UUID, Kind.BINARY)
DIGEST = [Column("bucket"), Column("rows"), Column("digest")]


@dataclass(frozen=True)
class _Side:
    rows: str  # what follows FROM, up to the end of a WHERE
    values: Sequence[str]  # SQL for the compared columns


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
    *,
    is_indexed: bool,
    expected_rows: int | None,
) -> Narrowed | None:
    """Narrow `reader` to the buckets that differ. Return None, and leave it whole, where that saves nothing.

    `pairs` has the source's name and the target's column for each of the key's columns, and then for any
    other column to compare. `live` selects the target's rows that count. `is_indexed` says that the key is
    the target's primary key. If the target has another number of rows than `expected_rows`, all are read.
    """
    names, columns = [name for name, _ in pairs], [column for _, column in pairs]
    if [reader.columns[reader.places[name]].kind for name in names] != [one.kind for one in columns]:
        return None
    ours = _Side(f"{reader.source} WHERE true", [f"c{reader.places[name]}" for name in names])
    theirs = _Side(
        f"{table.name.sql} WHERE ({target.quote_parameters(live.sql, live.values)})",
        [quote(column.name) for column in columns],
    )
    [([plan],)] = target.query(f"EXPLAIN (FORMAT json) SELECT FROM {theirs.rows}")
    if (estimate := int(plan["Plan"]["Plan Rows"])) < MIN_ROWS:
        return None
    buckets = _Buckets(columns, key_size, min(estimate // BUCKET_ROWS, MAX_BUCKETS))
    if is_indexed and key_size == 1 and columns[0].kind is Kind.INTEGER and [*reader.key] == names[:1]:
        buckets.shift = _choose_shift(target, theirs, estimate)

    in_source, in_target = _run_together(
        partial(_digest, reader.database, buckets.render_digests(ours)),
        partial(_digest, target, buckets.render_digests(theirs)),
        target,
    )
    if expected_rows not in (None, pc.sum(in_target["rows"]).as_py()):
        return None
    both = in_source.join(in_target, "bucket", join_type="full outer", right_suffix="2", use_threads=False)
    is_equal = pc.and_(*(pc.equal(both[name], both[f"{name}2"]) for name in ("rows", "digest")))
    is_equal = is_equal.fill_null(False)
    differing = sorted(both["bucket"].filter(pc.invert(is_equal)).to_pylist())
    if len(differing) > len(both) // 2:
        return None
    reader.condition = buckets.render_condition(differing, ours)
    unread = pc.sum(both["rows"].filter(is_equal)).as_py() or 0
    return Narrowed(Condition(buckets.render_condition(differing, theirs)), unread)


def _choose_shift(target: PostgreSQL, side: _Side, estimate: int) -> int | None:
    """Return the power of two that is the width of a range of keys, or None if no width suits them."""
    key = side.values[0]
    [(span, local_gap)] = target.query(
        f"SELECT (SELECT max({key})::float8 - min({key}) FROM {side.rows}), "
        "(max(k)::float8 - min(k)) / count(*) "
        f"FROM (SELECT {key} FROM {side.rows} ORDER BY 1 LIMIT {SAMPLE_KEYS}) AS lowest(k)"
    )
    if not span:
        return None
    # Where a sequence has jumped, the mean gap is far wider than the usual one.
    gap = max(min(local_gap, span / estimate), 1)
    width = max(gap * BUCKET_ROWS, span / MAX_BUCKETS)
    return round(log2(width)) if width <= gap * MAX_RANGE_ROWS else None


@dataclass
class _Buckets:
    columns: Sequence[Column]
    key_size: int
    count: int
    shift: int | None = None  # if set, a bucket is a range of 2 ** shift keys. Otherwise keys are hashed.

    def render_digests(self, side: _Side) -> str:
        digest = f"sum({self._render_hash(side.values)})"
        return f"(SELECT {self._render_bucket(side)}, count(*), {digest} FROM {side.rows} GROUP BY 1)"

    def render_condition(self, buckets: Sequence[int], side: _Side) -> str:
        if not buckets:
            return "false"
        listed, key = f"unnest('{{{','.join(map(str, buckets))}}}'::bigint[])", side.values[0]
        if self.shift is None or len(buckets) > MAX_LOOKUP_SHARE * self.count:
            return f"{self._render_bucket(side)} IN (SELECT {listed})"
        # In this form the planner uses the index even on a table that has never been analyzed.
        low = f"(towpath_bucket << {self.shift})"
        return (
            f"{key} = ANY(ARRAY(SELECT {key} FROM {listed} AS towpath_bucket, {side.rows} "
            f"AND {key} BETWEEN {low} AND {low} + {2**self.shift - 1}))"
        )

    def _render_bucket(self, side: _Side) -> str:
        if self.shift is None:
            # The remainder has the hash's sign, which doubles the number of buckets.
            return f"coalesce({self._render_hash(side.values[: self.key_size])} % {self.count // 2}, 0)"
        return f"({side.values[0]}::bigint >> {self.shift})"

    def _render_hash(self, values: Sequence[str]) -> str:
        """Return SQL for a hash of the first columns. Each column's hash is the seed of the next one's."""
        hashed = "0"
        for place, (value, column) in enumerate(zip(values, self.columns, strict=False)):
            seed = hashed
            if column.kind is Kind.INTEGER and place == 0 and len(values) > 1:
                hashed = value
            elif column.kind is Kind.INTEGER:
                # The function folds a value into 32 bits, but not its seed.
                hashed = f"hashint8extended({value}, {seed} # ({value}::bigint & -4294967296))"
            elif column.kind is Kind.TIMESTAMP:
                hashed = f"timestamp_hash_extended({value}, {seed})"
            elif column.kind is Kind.TIMESTAMPTZ:
                hashed = f"timestamp_hash_extended({value} AT TIME ZONE interval '0', {seed})"
            elif column.kind in HASHED_AS_STORED:
                hashed = f"hash_array_extended(ARRAY[{value}], {seed})"
            else:
                hashed = f'hashtextextended({value}::text COLLATE "C", {seed})'
            if place >= self.key_size:
                hashed = f"CASE WHEN {value} IS NULL THEN hashoidextended(0, ~{seed}) ELSE {hashed} END"
        return hashed


def _digest(database: PostgreSQL, relation: str) -> pa.Table:
    if not database.in_transaction:
        database.begin_reading()
    # Compiling these queries takes longer than it saves. The planner expects a group for each row, and so
    # would sort them all.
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
