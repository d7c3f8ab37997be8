"""Confines a table's comparison to the keys that the log has named."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import pyarrow as pa

from apps.engine.cdc.logged_keys import Keys, cast_keys
from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import Condition, TableName, quote, quote_all
from apps.engine.definition.copy import CopySpec
from apps.engine.load.differences import Referrers, Subset
from apps.engine.load.key_owners import ROW
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope
from apps.engine.load.staging import LOOSELY_MATCHED
from apps.engine.transform.reader import TransformedReader


@dataclass(frozen=True)
class Changes:
    """What the log says about one table."""

    key: Sequence[str]  # the source's columns whose values it gives
    read: Keys
    table_rows: int  # the copy's live rows


class ChangedRows:
    """Reads all of a table's rows or, once `narrow` has agreed, only those with the changed keys."""

    def __init__(
        self,
        source: SqlSource,
        target: Database,
        copy: CopySpec,
        changes: Changes | None,
        others: Collection[str],
    ) -> None:
        """`others` are the snapshot's other tables. Their row-level security is not this one's."""
        self.source, self.target, self.copy, self.changes, self.others = source, target, copy, changes, others
        self.subset: Subset | None = None
        self.referrers: Referrers | None = None
        self._listed: TempTable | None = None
        self._wanted: Mapping[str, Column | None] = {}
        self._columns: dict[str, Column] = {}  # as the source has them, before it suits them to the target
        self.reader = self._open()
        self.names, self.key = self.reader.names, self.reader.key
        if changes and self._is_one_batch:
            # Choosing the columns' types may look at the rows.
            self.reader.narrow_to_keys(next(changes.read()))

    def _open(self) -> CursorReader:
        reader = self.source.read(self.copy.source, {})
        reader.keeps_snapshot = True
        self.source.filtered_tables = [one for one in self.source.filtered_tables if one not in self.others]
        return reader

    @cached_property
    def _is_one_batch(self) -> bool:
        assert self.changes
        return len(list(islice(self.changes.read(), 2))) == 1

    def _each_batch_of_keys(self) -> Iterator[None]:
        if not self.changes or self._is_one_batch:
            yield
            return
        for keys in self.changes.read():
            self.reader.narrow_to_keys(keys)
            yield

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self._wanted, columns = wanted, self.reader.select(wanted)
        self._columns = {column.name: column for column in columns} | self._columns
        return columns

    def exceeds_digits(self, name: str, whole: int, scale: int) -> bool:
        # The other rows were looked at when they were loaded.
        return any(self.reader.exceeds_digits(name, whole, scale) for _ in self._each_batch_of_keys())

    def batches(self) -> Iterator[Batch]:
        position = 1
        for _ in self._each_batch_of_keys():
            for batch in self.reader.batches():
                yield replace(batch, lines=number_rows(position, len(batch.data)))
                position += len(batch.data)

    def narrow(self, rows: TransformedReader, plan: Plan, has_rows: bool) -> Subset | None:
        """Return the target's rows to compare, or None if all rows of both sides must be read."""
        if not (changes := self.changes):
            return None
        reason = self._explain_whole(rows, plan, changes.key) if has_rows else "its copy is empty"
        if not reason:
            columns = [name for name in plan.names if plan.fed.get(name) in changes.key]
            listed = self._list_keys(rows, plan, columns, changes.read)
            if self._has_near_match(listed, plan):
                reason = "the copy takes a changed key for the same as another"
        if reason:
            if has_rows:
                self.target.monitor.log(f"Comparing all rows of {self.copy.source.label}, since {reason}.")
            self.finish()
            self.changes, self.reader = None, self._open()
            self.reader.select(self._wanted)
            return None
        among = Condition(f"({quote_all(columns)}) IN (SELECT {quote_all(columns)} FROM {listed.name.sql})")
        self.subset = Subset(among, changes.table_rows)
        return self.subset

    def finish(self) -> None:
        """Drop the list of keys, whose name the next table needs."""
        if self._listed:
            self._listed.drop()
        self._listed = None

    def _explain_whole(self, rows: TransformedReader, plan: Plan, logged: Sequence[str]) -> str:
        """Return why the logged keys cannot stand for the rows that may differ, or "" if they can."""
        if plan.changes or plan.new:
            return "its columns have changed"
        distinct = {plan.fed[name]: name for name in plan.fed if name in plan.names}
        distinct = {source: name for source, name in distinct.items() if self._stays_distinct(rows, source)}
        if lacking := [name for name in logged if name not in distinct]:
            return f"the log names rows by {', '.join(lacking)}, which the copy does not hold unchanged"
        # If two of the source's rows could share a key, either might stand in for the other once that goes.
        own = {source for source, name in distinct.items() if name in plan.key}
        if own >= set(logged) or any(own >= set(key) for key in self._list_unique_keys()):
            return ""
        return "its key is not known to be unique at the source"

    def _list_unique_keys(self) -> list[list[str]]:
        return self.source.list_unique_keys(self.source.locate(self.copy.source.table or ""))

    def _stays_distinct(self, rows: TransformedReader, name: str) -> bool:
        """Return whether a source column's values, as the log gives them, stay apart in the copy."""
        given, declared = rows.given[name], rows.declared.get(name)
        masks = [mask for loaded, mask in rows.masks.items() if rows.copied.get(loaded) == name]
        if "null" in masks or given.element or given.native_type != self._columns[name].native_type:
            return False
        return not declared or declared.kind is Kind.TEXT or given.kind in (Kind.INTEGER, Kind.UUID)

    def _list_keys(self, rows: TransformedReader, plan: Plan, names: Sequence[str], keys: Keys) -> TempTable:
        """Put the keys, as the copy holds them in these columns, in a temporary table."""
        target, places = self.target, [plan.names.index(name) for name in names]
        columns = [plan.targets[place] for place in places]
        keyed = replace(plan, sources=[plan.sources[place] for place in places], targets=columns)
        name, number = TableName(target.temporary_schema, "towpath_changed"), Column(ROW, Kind.INTEGER)
        self._listed = target.open_temp_table(name, plan.table.name, columns)
        self._listed.create(columns, [number])
        count = 0
        # A key that the copy cannot hold is not in it.
        for batch in cast_keys(rows, keyed, target, keys):
            numbers = number_rows(count, len(batch.data)).cast(pa.string())
            count += target.insert(name, [*columns, number], [batch.data.append_column(ROW, numbers)])
        target.prepare_stage(name, names)
        return self._listed

    def _has_near_match(self, listed: TempTable, plan: Plan) -> bool:
        """Return whether a listed key finds a row with another, as `a` finds `A` under some collations."""
        if not (loose := [quote(column.name) for column in listed.key if column.kind in LOOSELY_MATCHED]):
            return False
        differs = self.target.render_difference([f"t.{one}" for one in loose], [f"s.{one}" for one in loose])
        same = " AND ".join(f"t.{quote(column.name)} = s.{quote(column.name)}" for column in listed.key)
        scope = match_scope(plan.scope)
        held = f"(SELECT * FROM {plan.table.name.sql} WHERE {scope.sql})"
        sql = f"SELECT 1 FROM {listed.name.sql} AS s JOIN {held} AS t ON {same} WHERE {differs} LIMIT 1"
        return bool(self.target.query(sql, **scope.values))
