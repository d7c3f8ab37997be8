"""Streams a table or a query."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.connectors.mysql import lookups, results, vectors
from apps.engine.connectors.mysql.session import backquote
from apps.engine.connectors.mysql.types import FLAG_TYPE, parse_type
from apps.engine.connectors.reader import SAMPLE_ROWS
from apps.engine.connectors.sql.pushdown import Syntax, find_bound, render_among
from apps.engine.connectors.sql.row_batches import FetchingReader
from apps.engine.values.arrays import join
from apps.engine.values.numbers import format_floats
from apps.engine.values.typed import from_arrow

if TYPE_CHECKING:
    from apps.engine.connectors.mysql.database import MySQL

SYNTAX = Syntax("'{}'".format)


def render_value(column: Column) -> str:
    name = f"source.{backquote(column.name)}"
    if vectors.is_vector(column):
        return f"CAST({name} AS BINARY)"
    match column.kind:
        case Kind.INTEGER | Kind.DECIMAL | Kind.BOOLEAN:
            # Adding 0 drops ZEROFILL's zeros, and makes a number of bits.
            return f"CONCAT({name} + 0)"
        case Kind.FLOAT:
            # The server prints only six digits of a FLOAT.
            return f"{name} + 0e0"
    return name


def to_text(values: pa.BinaryArray, column: Column) -> pa.StringArray:
    if vectors.is_vector(column):
        return vectors.to_json(values.to_pylist())
    if column.kind is Kind.BINARY:
        return from_arrow(values)
    try:
        texts = values.cast(pa.string())
    except pa.ArrowInvalid:
        raise UnicodeError from None
    if column.kind is Kind.FLOAT:
        floats = texts.cast(pa.float64())
        return format_floats(floats.cast(pa.float32()) if column.bits == 32 else floats)
    if column.kind is Kind.BOOLEAN:
        return pc.if_else(pc.equal(texts, "0"), "f", "t")
    if column.scale and column.kind is not Kind.DECIMAL:
        texts = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    return join(texts, "+00") if column.kind is Kind.TIMESTAMPTZ else texts


def as_read(column: Column) -> Column:
    return replace(column, kind=Kind.INTEGER, bits=8) if column.native_type == FLAG_TYPE else column


class RowReader(FetchingReader):
    # A date may be 0000-00-00, or have no day.
    checked_kinds = frozenset((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ))

    def __init__(
        self, database: "MySQL", relation: str, columns: Sequence[Column], key: Sequence[str] = ()
    ) -> None:
        super().__init__([*map(as_read, columns)], key)
        self.database, self.session = database, database.session
        self.source = f"{relation} AS source"
        self.condition = "TRUE"
        self.keys: pa.RecordBatch | None = None

    def choose(self, column: Column, target: Column | None) -> Column:
        if parse_type(column.native_type)[0] == "time" and target is None:
            # A TIME is a time of day only if no value is negative or beyond a day.
            name = render_value(column)
            beyond = f"SELECT 1 FROM {self.source} WHERE (TIME_TO_SEC({name}) >= 86400 OR {name} < 0)"
            parts = ["TRUE"] if self.keys is None else (part for _, part in self._split(self.keys))
            if not any(self.session.send(f"{beyond} AND {part} LIMIT 1".encode()).rowcount for part in parts):
                return replace(column, kind=Kind.TIME)
        return super().choose(column, target)

    def fetch(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if self.keys is not None:
            return self.database.track(self._fetch_keys(names, self.keys))
        return self.database.track(self._fetch(names, self.condition))

    def fetch_some(self, name: str) -> pa.StringArray:
        found = self._fetch([name], f"source.{backquote(name)} IS NOT NULL LIMIT {SAMPLE_ROWS}")
        return pa.chunked_array([rows.column(0) for rows in found], pa.string()).combine_chunks()

    def end_snapshot(self) -> None:
        self.session.query("ROLLBACK")

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        value, bound = f"source.{backquote(name)}", find_bound(self.columns[name], kind, lowest)
        self.condition = SYNTAX.render_condition(value, bound)
        if isinstance(bound, datetime):
            # A zero date has no place in time, and is treated as a missing one is.
            self.condition = f"({self.condition} OR {value} = 0)"

    def narrow_to(self, name: str, values: Sequence[int]) -> None:
        self.condition = render_among(f"source.{backquote(name)}", values)

    def narrow_to_keys(self, keys: pa.RecordBatch) -> None:
        self.keys = keys

    def database_now(self) -> datetime:
        [(now,)] = self.session.query("SELECT UTC_TIMESTAMP(6)")
        return datetime.fromisoformat(now).replace(tzinfo=UTC)

    def _split(self, keys: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, str]]:
        key = [self.columns[name] for name in keys.schema.names]
        return lookups.render_conditions(keys, key, self.session.max_packet)

    def _fetch_keys(
        self, names: Sequence[str], keys: pa.RecordBatch
    ) -> Generator[pa.RecordBatch, None, None]:
        key = [self.columns[name] for name in keys.schema.names]
        fetched = list(dict.fromkeys([*names, *keys.schema.names]))
        held: list[pa.RecordBatch] = []
        for some, condition in self._split(keys):
            for rows in self._fetch(fetched, condition):
                held.append(lookups.keep_exact(rows, some, key).select(list(names)))
                if sum(map(len, held)) >= BATCH_ROWS or sum(part.nbytes for part in held) >= BATCH_BYTES:
                    yield pa.concat_batches(held)
                    held = []
        if held:
            yield pa.concat_batches(held)

    def _fetch(self, names: Sequence[str], condition: str) -> Generator[pa.RecordBatch, None, None]:
        columns = [self.columns[name] for name in names]
        sql = f"SELECT {', '.join(map(render_value, columns))} FROM {self.source} WHERE {condition}"
        with self.session.streaming(sql) as cursor:
            for values in results.read_columns(cursor, self.session.monitor):
                yield pa.record_batch([*map(to_text, values, columns)], list(names))
            warned = cursor.warning_count
        if warned:
            self.session.refuse_cut_values()
