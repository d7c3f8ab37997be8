"""Streams a table or a query out of ClickHouse."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import BATCH_ROWS
from apps.engine.connectors.clickhouse.session import Session
from apps.engine.connectors.clickhouse.types import quote
from apps.engine.connectors.select_reader import SelectReader
from apps.engine.values.arrays import join, positions
from apps.engine.values.rules import Problem
from apps.engine.values.typed import from_arrow

# Stands before the hex of a String that is not text, so that its row can be rejected after it is sifted.
NOT_TEXT = "\uffffbytes "
STRAY_BYTES = Problem("stray_bytes", "The value is not UTF-8 text. Read it with hex() in a `query`.")


class ClickReader(SelectReader):
    def __init__(
        self, session: Session, relation: str, parameters: Mapping[str, Any], columns: Sequence[Column]
    ) -> None:
        # A sorting key is not unique, so it is not offered as a key.
        super().__init__(columns)
        self.session, self.relation, self.parameters = session, relation, parameters

    def fetch(self, names: Sequence[str], ending: str) -> Iterator[pa.RecordBatch]:
        columns = [self.columns[name] for name in names]
        chosen = ", ".join(f"{self._spell(column)} AS towpath_{n}" for n, column in enumerate(columns))
        sql = f"SELECT {chosen} FROM {self.relation} AS source WHERE {ending}"
        for block in self.session.stream(sql, self.parameters):
            for start in range(0, len(block), BATCH_ROWS):
                arrays = block.slice(start, BATCH_ROWS).columns
                yield pa.record_batch(list(map(_tidy, arrays, columns)), list(names))

    def _spell(self, column: Column) -> str:
        value = self.refer(column.name)
        match column.kind:
            case Kind.FLOAT:
                return f"toFloat{column.bits}({value})"
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
                return f"toString({value}, 'UTC')"
            case Kind.DECIMAL if column.scale:
                return value
            case Kind.TEXT if column.native_type.startswith("FixedString"):
                return value  # toString would drop NUL characters at its end
            case _:
                return f"toString({value})"

    def refer(self, name: str) -> str:
        return f"source.{quote(name)}"

    def spell_moment(self, moment: datetime) -> str:
        # Two days early, since a date is compared as midnight in a zone of the server's choosing.
        day = min(max(moment, datetime(1900, 1, 3)), datetime(2299, 1, 1)) - timedelta(days=2)
        return f"toDateTime64('{day.date()}', 0, 'UTC')"

    def find_odd(self, values: pa.StringArray, column: Column) -> dict[int, Problem]:
        return dict.fromkeys(positions(pc.starts_with(values, NOT_TEXT).fill_null(False)), STRAY_BYTES)

    def read_clock(self) -> datetime:
        [(micros,)] = self.session.query("SELECT toUnixTimestamp64Micro(now64(6))")
        return datetime.fromtimestamp(micros / 1e6, UTC)


def _tidy(values: pa.Array, column: Column) -> pa.StringArray:
    if column.kind is Kind.FLOAT or pa.types.is_decimal(values.type):
        return from_arrow(values)
    try:
        texts = values.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([None if raw is None else _decode(raw) for raw in values.to_pylist()], pa.string())
    if column.kind is Kind.BOOLEAN:
        return from_arrow(texts.cast(pa.bool_()))
    if column.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and column.scale:
        texts = pc.utf8_rtrim(pc.utf8_rtrim(texts, "0"), ".")
    return join(texts, "+00") if column.kind is Kind.TIMESTAMPTZ else texts


def _decode(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return NOT_TEXT + raw.hex()
