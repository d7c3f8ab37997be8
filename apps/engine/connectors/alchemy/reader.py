"""Streams a table or a query. No dialect's own conversion touches a value, since some of them round."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pyarrow as pa
import sqlalchemy as sa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.alchemy import values
from apps.engine.connectors.alchemy.dialects import ROW_VERSION, Conversion, refuse_inexact
from apps.engine.connectors.alchemy.query import Query
from apps.engine.connectors.reader import SAMPLE_ROWS, Writers
from apps.engine.connectors.sql.pushdown import find_bound
from apps.engine.connectors.sql.row_batches import FetchingReader, gather
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.alchemy.source import AlchemySource

NO_ROW = sa.text("1 = 0")


@dataclass(frozen=True)
class Field:
    name: str
    value: Any  # SQL for it, before any conversion
    conversion: Conversion

    @property
    def selected(self) -> Any:
        return sa.type_coerce(self.conversion.select(self.value), sa.types.NullType()).label(self.name)


def _leave_as_is(column: Column | None = None) -> Conversion:
    return Conversion(column, lambda value: value)


class AlchemyReader(FetchingReader):
    checked_kinds = frozenset(Kind) - {Kind.TEXT, Kind.OTHER, Kind.BINARY}

    def __init__(
        self, source: "AlchemySource", fields: Sequence[Field], origin: Any, key: Sequence[str] = ()
    ) -> None:
        """`origin` is as `Dialect.find_settled_version` takes it."""
        self.source, self.dialect, self.origin = source, source.dialect, origin
        self.fields = {field.name: field for field in fields}
        self.places = {field.name: place for place, field in enumerate(fields)}
        self.condition: Any = None
        self.policies = self.dialect.policy_check(source)
        self.policies.check_plan(self.render_probe(), self.render_text())
        with source.streaming(self.render_sample()) as result:
            self.first_rows = result.fetchmany(SAMPLE_ROWS)
        columns = [
            replace(field.conversion.column or values.infer(self._first(name)), name=name)
            for name, field in self.fields.items()
        ]
        super().__init__(columns, key)

    @abstractmethod
    def render_probe(self) -> Any:
        """Return a statement for the read with no rows, or None where there is none."""

    @abstractmethod
    def render_text(self) -> str:
        """Return the whole read as plain SQL."""

    def render_sample(self) -> Any:
        return self.render_read()

    @abstractmethod
    def render_read(self) -> Any: ...

    @abstractmethod
    def has_row(self, condition: Any) -> bool:
        """Return whether any row meets a condition, or True where the server cannot be asked."""

    def render_select(self) -> Any:
        select = sa.select(*(field.selected for field in self.fields.values()))
        return select if self.condition is None else select.where(self.condition)

    def _first(self, name: str) -> list[Any]:
        return [row[self.places[name]] for row in self.first_rows]

    def _format(self, name: str, given: Sequence[Any]) -> pa.StringArray:
        return pa.array(map(self.fields[name].conversion.formatter, given), pa.string())

    def choose(self, column: Column, target: Column | None) -> Column:
        field = self.fields[column.name]
        if target is None and (is_fine := field.conversion.is_fine):
            found = self.has_row(is_fine(field.conversion.select(field.value)))
            return replace(column, fits_microseconds=not found)
        if target and target.kind is Kind.DECIMAL and column.kind is Kind.INTEGER:
            # A later value may be wider than the first ones were.
            return Column(column.name, Kind.DECIMAL, system=column.system)
        return column

    def fetch(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.source.track(self._fetch(names))

    def _fetch(self, names: Sequence[str]) -> Generator[pa.RecordBatch, None, None]:
        with self.source.streaming(self.render_read()) as result:
            for columns in gather(result.fetchmany, self.source.monitor):
                yield pa.record_batch([self._format(n, columns[self.places[n]]) for n in names], list(names))
        self.policies.check_run()

    def fetch_some(self, name: str) -> pa.StringArray:
        return self._format(name, self._first(name)).drop_null()

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        column = self.columns[name]
        bound = find_bound(column, kind, lowest)
        self.condition = self.dialect.render_condition(self.fields[name].value, column, bound)

    def watch_writers(self, name: str, claim: UUID) -> Writers | None:
        if self.columns[name].native_type != ROW_VERSION:
            return None
        with self.source.calling() as connection:
            settled = self.dialect.find_settled_version(connection, self.origin, name)
        # Under snapshot isolation, the rows must come from a snapshot that is newer than the answer.
        self.source.roll_back()
        return (
            None
            if settled is None
            else Writers(values.format_value(settled), frozenset(), is_row_version=True)
        )

    def end_snapshot(self) -> None:
        self.source.roll_back()


class TableReader(AlchemyReader):
    def __init__(
        self,
        source: "AlchemySource",
        table: Any,
        types: Mapping[str, Any],
        key: Sequence[str],
        *,
        limit: int | None,
        is_view: bool,
    ) -> None:
        self.table, self.limit, convert = table, limit, source.dialect.convert_declared
        fields = [
            Field(name, table.columns[name], convert(held) or _leave_as_is(values.read_declared(held)))
            for name, held in types.items()
        ]
        super().__init__(source, fields, sa.select(table) if is_view else None, key)

    def render_probe(self) -> Any:
        return sa.select(self.table).where(NO_ROW)

    def render_text(self) -> str:
        with self.source.calling() as connection:
            return str(sa.select(self.table).compile(connection))

    def render_sample(self) -> Any:
        return self.render_select().limit(SAMPLE_ROWS)

    def render_read(self) -> Any:
        return self.render_select().limit(self.limit)

    def has_row(self, condition: Any) -> bool:
        select: Any = sa.select(sa.literal_column("1")).select_from(self.table).where(condition)
        with self.source.streaming(select.limit(1)) as result:
            return result.first() is not None


class QueryReader(AlchemyReader):
    """A query is sent as it was written, unless its rows must be narrowed or its values converted."""

    def __init__(self, source: "AlchemySource", query: Query) -> None:
        self.query, self.whole = query, query.render_whole()
        # What to add to it inside another query. None if it cannot stand there.
        self.ending = source.dialect.keep_order(query) if "ORDER" in query.words else ""
        names, described = self._describe(source)
        if "" in names or len(set(names)) < len(names):
            raise StepError("repeated_column", "Each column of the query needs a name of its own. Use AS.")
        with source.calling() as connection:
            conversions = source.dialect.convert_query(connection, query, described)
            is_known, conversions = bool(conversions), conversions or [None] * len(names)
            fields = [
                Field(name, sa.column(sa.quoted_name(field[0], quote=True)), conversion or _leave_as_is())
                for name, field, conversion in zip(names, described, conversions, strict=True)
            ]
            changed = [one.name for one in fields if one.conversion.select(one.value) is not one.value]
            if changed and self.ending is None:
                self.whole = source.dialect.convert_whole(connection, query, changed)
        self.is_converted = bool(changed)
        super().__init__(source, fields, query)
        if not is_known and (times := [one.name for one in self.columns.values() if one.scale]):
            raise refuse_inexact(times, "the server does not tell the query's types")

    def _describe(self, source: "AlchemySource") -> tuple[list[str], Sequence[Any]]:
        def ask(statement: Any) -> tuple[list[str], Sequence[Any]]:
            with source.streaming(statement) as result:
                return list(result.keys()), list(result.cursor.description)

        if self.ending is not None:
            try:
                return ask(self.render_probe())
            except StepError as error:
                if error.code != "source_failed":
                    raise
            self.ending = None
            source.roll_back()
        return ask(self.whole)

    def _nest(self, outer: Any) -> Any:
        return self.query.nest_in(outer, self.ending or "")

    def render_probe(self) -> Any:
        return None if self.ending is None else self._nest(sa.select(sa.text("*")).where(NO_ROW))

    def render_text(self) -> str:
        return self.dialect.render_query(self.query)

    def render_read(self) -> Any:
        is_changed = self.is_converted or self.condition is not None
        return self._nest(self.render_select()) if is_changed and self.ending is not None else self.whole

    def has_row(self, condition: Any) -> bool:
        if self.ending is None:
            return True
        select: Any = sa.select(sa.literal_column("1")).where(condition).limit(1)
        with self.source.streaming(self._nest(select)) as result:
            return result.first() is not None
