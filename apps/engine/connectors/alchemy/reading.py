"""Streams a table or a query. No dialect's own conversion touches a value, since some of them round."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from math import floor
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import sqlalchemy as sa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.alchemy import values
from apps.engine.connectors.fetching import FetchingReader, gather
from apps.engine.connectors.reader import SAMPLE_ROWS
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.alchemy.source import AlchemySource


class QueryReader(FetchingReader):
    """A query is sent as it was written, since not every system lets one stand inside another."""

    doubted = frozenset(Kind) - {Kind.TEXT, Kind.OTHER, Kind.BINARY}

    def __init__(
        self,
        source: "AlchemySource",
        statement: Any,
        declared: Mapping[str, Column | None],
        key: Sequence[str] = (),
    ) -> None:
        self.source, self.statement = source, statement
        with source.streaming(self.spell_sample()) as result:
            names, self.first_rows = list(result.keys()), result.fetchmany(SAMPLE_ROWS)
        if "" in names or len(set(names)) < len(names):
            raise StepError("repeated_column", "Each column of the query needs a name of its own. Use AS.")
        self.places = {name: place for place, name in enumerate(names)}
        super().__init__([declared.get(name) or values.infer(name, self._first(name)) for name in names], key)

    def spell_sample(self) -> Any:
        return self.statement

    def spell_read(self) -> Any:
        return self.statement

    def _first(self, name: str) -> list[Any]:
        return [row[self.places[name]] for row in self.first_rows]

    def choose(self, column: Column, target: Column | None) -> Column:
        if target and target.kind is Kind.DECIMAL and column.kind is Kind.INTEGER:
            # A later value may be wider than the first ones were.
            return Column(column.name, Kind.DECIMAL, system=column.system)
        return column

    def fetch(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self.source.streaming(self.spell_read()) as result:
            for columns in gather(result.fetchmany, self.source.monitor):
                texts = [pa.array(map(values.spell, columns[self.places[n]]), pa.string()) for n in names]
                yield pa.record_batch(texts, list(names))

    def fetch_some(self, name: str) -> pa.StringArray:
        return pa.array(map(values.spell, self._first(name)), pa.string()).drop_null()

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        """Every row is read, and the old ones are left out here."""

    def end_snapshot(self) -> None:
        with self.source.calling() as connection:
            connection.rollback()


class TableReader(QueryReader):
    def __init__(self, source: "AlchemySource", table: Any, key: Sequence[str], limit: int | None) -> None:
        dialect = source.dialect
        chosen, declared = [], {}
        for column in table.columns:
            value: Any = column
            if values.is_too_fine(column.type, dialect):
                value = sa.cast(column, sa.String(40))
            elif dialect == "postgresql" and not isinstance(column.type, sa.LargeBinary):
                # The server's own text holds intervals, arrays and far dates, as Python's types do not.
                value = sa.cast(column, sa.Text)
            chosen.append(sa.type_coerce(value, sa.types.NullType()).label(column.name))
            declared[column.name] = values.read_declared(column.name, column.type, dialect)
        self.table, self.limit = table, limit
        super().__init__(source, sa.select(*chosen), declared, key)
        self.narrowed = self.statement

    def spell_sample(self) -> Any:
        return self.statement.limit(SAMPLE_ROWS)

    def spell_read(self) -> Any:
        return self.narrowed.limit(self.limit)

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        bound: datetime | int
        match self.columns[name].kind, kind:
            case Kind.DATE | Kind.TIMESTAMP | Kind.TIMESTAMPTZ, Kind.TIMESTAMP if lowest >= "1800":
                # The margin covers the session's time zone, whatever it is.
                bound = datetime.fromisoformat(lowest).replace(microsecond=0) - timedelta(days=1)
            case Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL:
                bound = floor(Decimal(lowest))
            case _:
                return
        column = self.table.columns[name]
        self.narrowed = self.statement.where(sa.or_(column >= sa.literal(bound), column.is_(None)))
