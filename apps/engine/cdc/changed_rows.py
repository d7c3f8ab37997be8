"""Confines a table's comparison to the keys that the log has named."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.compare.rejected_keys import narrow_to_key
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import ALL_ROWS, Condition, Database, TableName, quote_all
from apps.engine.connectors.reader import CursorReader
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.key_owners import ROW
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader

Keys = Callable[[], Iterator[pa.RecordBatch]]


class ChangedRows:
    """Reads all of a table's rows or, once `narrow` has agreed, only those with the changed keys."""

    def __init__(self, reader: CursorReader, target: Database, logged_key: Sequence[str], keys: Keys | None):
        reader.keeps_snapshot = True
        self.reader, self.target, self.logged_key, self.keys = reader, target, logged_key, keys
        self.names, self.key = reader.names, reader.key
        self.exceeds_digits = reader.exceeds_digits
        self.is_narrowed = False
        self._listed = TableName(target.temporary_schema, "towpath_changed")

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        return self.reader.select(wanted)

    def batches(self) -> Iterator[Batch]:
        if not (self.is_narrowed and self.keys):
            yield from self.reader.batches()
            return
        position = 1
        for keys in self.keys():
            self.reader.narrow_to_keys(keys)
            for batch in self.reader.batches():
                yield replace(batch, lines=number_rows(position, len(batch.data)))
                position += len(batch.data)

    def narrow(self, rows: TransformedReader, plan: Plan) -> Condition:
        """Return the condition for the target's rows to compare."""
        own = [name for name in plan.key if name not in plan.scope]
        if (
            not self.keys
            or plan.changes
            or plan.new
            or {plan.fed.get(name) for name in own} != set(self.logged_key)
        ):
            return ALL_ROWS
        target, keyed = self.target, narrow_to_key(plan)
        keys = TransformedReader(
            _KeyReader(rows, self.keys), rows.spec.model_copy(update={"where": None}), rows.job
        )
        keys.select(
            {source.name: column for source, column in zip(keyed.sources, keyed.targets, strict=True)}
        )
        self._table = target.open_temp_table(self._listed, plan.table.name, plan.key_columns)
        number, count = Column(ROW, Kind.INTEGER), 0
        self._table.create(keyed.targets, [number])
        for batch in cast_batches(keys.batches(), keyed, target):
            places = number_rows(count, len(batch.data)).cast(pa.string())
            count += target.insert(
                self._listed, [*keyed.targets, number], [batch.data.append_column(ROW, places)]
            )
        target.prepare_stage(self._listed, plan.key)
        self.is_narrowed = True
        return Condition(f"({quote_all(plan.key)}) IN (SELECT {quote_all(plan.key)} FROM {self._listed.sql})")

    def finish(self) -> None:
        if self.is_narrowed:
            self._table.drop()


class _KeyReader:
    """Returns keys as rows of the source whose other columns are NULL."""

    def __init__(self, rows: TransformedReader, keys: Keys) -> None:
        self.names, self.key, self.given, self.keys = rows.reader.names, rows.reader.key, rows.given, keys
        self.chosen: list[str] = []

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = list(wanted)
        return [self.given.get(name) or Column(name) for name in wanted]

    def batches(self) -> Iterator[Batch]:
        for keys in self.keys():
            nulls = pa.nulls(len(keys), pa.string())
            columns = [keys[name] if name in keys.schema.names else nulls for name in self.chosen]
            yield Batch(pa.record_batch(columns, self.chosen), number_rows(1, len(keys)))
