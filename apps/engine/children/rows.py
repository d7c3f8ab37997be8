"""The rows of one child table, and which of the table's rows they take the place of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Any

from apps.engine.children.elements import Elements
from apps.engine.columns import Batch, Column, Kind, Reject, find_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import Condition, TableName, quote, quote_all
from apps.engine.definition.base import suggest
from apps.engine.definition.children import PARENT_PREFIX, ChildSpec
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.formats.read.json_records import Records
from apps.engine.incremental.selection import make_quiet_monitor
from apps.engine.incremental.stream import Stream
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.differences import Subset
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope, read_scope
from apps.engine.transform.reader import TransformedReader


def has_column_to_fill(stream: Stream, names: Sequence[str]) -> bool:
    return stream.has_column_to_fill(names, [*stream.spec.compute, *stream.spec.constants])


class ChildRows(ExitStack):
    """A reader, once it is opened. Its rows are compared with those that the same parents have in the table.

    They are compared without a key, since a position does not identify an element. So an old row never stays
    in the place of a rejected one, and elements can swap values that must be unique.
    """

    key = ()
    referrers = None

    def __init__(
        self, parents: ParentRows, child: ChildSpec, target: Database, read_earlier: Callable[[], ParentRows]
    ) -> None:
        """`read_earlier` returns the parent table's other rows, as far as the source still has them."""
        super().__init__()
        self.parents, self.child, self.target, self._read_earlier = parents, child, target, read_earlier
        self.copy = parents.spec.make_child(child)
        self.parent_names = [PARENT_PREFIX + name for name in parents.spec.parent_key]
        self.added = child.list_added(parents.spec.parent_key)
        self.elements = [Elements(parents, child, self.added)]  # then those of the earlier rows
        self._listed: TempTable | None = None

    def open(self, stream: Stream) -> bool:
        """Return False if there is neither a row nor a table."""
        had_rows = self._has_rows(stream)
        self._check_not_emptied(stream, had_rows)
        # Any key may be absent from all the elements of one load.
        known = () if had_rows is None else stream.state.get("names", ())
        self._open_reader(known)
        monitor, is_added = self.target.monitor, self.child.table in self.parents.added
        if not self.parents.is_whole and (is_added or has_column_to_fill(stream, self.names)):
            monitor.log(f"Reading all records again, to fill {self.child.table} for the earlier ones.")
            self.elements.append(Elements(self._read_earlier(), self.child, self.added))
            self._open_reader(known)
        if is_added:
            self._report_unfilled()
        self._refuse_partial()
        met = [one for one in self.elements if one.parents.count]
        if met and all(one.is_absent for one in met):
            self._report_absence(stream, had_rows, met[-1].parents)
        if not (is_needed := any(one.has_any for one in met) or had_rows is not None):
            monitor.log(f"{self.child.array} has no elements, so {stream.table} is not created yet.")
        return is_needed

    @property
    def _planned(self) -> list[ParentRows]:
        return [one.parents for one in self.elements if one.parents.plan]

    def _open_reader(self, known: Sequence[str]) -> None:
        def read(path: str) -> Iterator[Records]:
            return chain.from_iterable(one.read(path) for one in self.elements)

        options = self.copy.source.with_hints(known=(*self.added, *known), pads_all=True)
        paths = dict.fromkeys(path for parents in self._planned for path in parents.files)
        files = [SourceFile(path, 0, BytesIO, records=partial(read, path)) for path in paths]
        quiet = make_quiet_monitor(self.target.monitor)
        self.reader = self.enter_context(open_files(files, options, quiet, connection=options.connection))
        self.names = [*self.added, *(name for name in self.reader.names if name not in self.added)]

    def _report_unfilled(self) -> None:
        if not (planned := self._planned):
            return
        if (left := planned[0].count_others(self.target) - sum(one.count for one in planned[1:])) > 0:
            spec = self.parents.spec
            self.target.monitor.warn(
                f"It is not filled for {left:,} row(s) of {spec.target.table}, which {spec.source.label} no "
                "longer has as they were loaded. It will be for any that is loaded again."
            )

    def _refuse_partial(self) -> None:
        if cut := sorted(place for one in self.elements for place in one.partial):
            raise StepError(
                "more_pages",
                f"{len(cut):,} record(s) say that `{self.child.array}` has more elements than they hold, so "
                f"nothing was loaded. The first is at {cut[0][0]}, line {cut[0][1]}. Load the array with a "
                "request for each `parent`, or add `allow_partial: true` to it under `children`.",
            )

    def _has_rows(self, stream: Stream) -> bool | None:
        """Return whether the scope has rows, or None if there is no table."""
        assert stream.table
        if not (table := self.target.inspect(stream.table)):
            return None
        rows = match_scope(read_scope(table, self.copy.target.scope))
        return bool(
            self.target.peek(f"SELECT 1 FROM {table.name.sql} WHERE {rows.sql} LIMIT 1", **rows.values)
        )

    def _check_not_emptied(self, stream: Stream, has_rows: bool | None) -> None:
        incremental = self.parents.spec.incremental
        if has_rows or self.parents.is_whole or (incremental and incremental.drained):
            return
        if stream.state.get("has_rows") and stream.state.get("scope") == self.copy.target.scope:
            raise StepError(
                "table_gone" if has_rows is None else "table_emptied",
                f"The table is {'gone' if has_rows is None else 'empty'}, but earlier runs loaded rows into "
                "it, and this one reads only some of their parents. Reset the workflow to load them again.",
            )

    def _report_absence(self, stream: Stream, has_rows: bool | None, parents: ParentRows) -> None:
        monitor = self.target.monitor
        absent = f"No record of {self.parents.spec.source.label} has `{self.child.array}`"
        is_whole = self.parents.is_whole or self.child.table in self.parents.added
        if not is_whole or self.child.allow_empty:
            monitor.log(f"{absent}.")
        elif has_rows:
            raise StepError(
                "lost_column",
                f"{absent} any more, so nothing was loaded. If its rows should go, add `allow_empty: true` "
                "to it under `children`.",
            )
        else:
            hint = suggest(self.child.array, list(parents.reader.reader.names))
            monitor.warn(f"{absent}, so {stream.table} gets no rows. {hint}".strip())

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        # The added columns are in their canonical form already.
        asked = {name: Column(name) if name in self.added else column for name, column in wanted.items()}
        # Without a plan there are no parents, and any type will do.
        key = next((one.key for one in self._planned), [Column("")] * len(self.parent_names))
        kinds = [*key, *(Column("", Kind.INTEGER) for _ in self.child.positions)]
        added = {
            name: replace(one, name=name, nullable=False) for name, one in zip(self.added, kinds, strict=True)
        }
        return [added.get(column.name, column) for column in self.reader.select(asked)]

    def batches(self) -> Iterator[Batch]:
        return self.reader.batches()

    def blame(self, reject: Reject) -> Reject:
        key = tuple(reject.row.get(name) for name in self.parent_names)
        reject = replace(reject, column=".".join(filter(None, (self.child.array, reject.column))), row={})
        return next(filter(None, (one.blame(reject, key) for one in self._planned)), reject)

    def narrow(self, rows: TransformedReader, plan: Plan, has_rows: bool) -> Subset | None:
        """Return the table's rows whose parents were merged or removed, or None if all were replaced."""
        loaded = [find_name(self.child.rename_column(name), plan.names) for name in self.added]
        if missing := [name for name, found in zip(self.added, loaded, strict=True) if not found]:
            message = f"The table needs the column {', '.join(missing)}, to tell whose each row is."
            raise StepError("missing_column", f"{message} Add it, or name yours with `rename`.")
        if self.parents.spec.target.mode == "replace" or not has_rows:
            return None
        names = [name for name in loaded[: len(self.parent_names)] if name]
        columns = [plan.targets[plan.names.index(name)] for name in names]
        target, name = self.target, TableName(self.target.temporary_schema, "towpath_parents")
        self._listed = target.open_temp_table(name, plan.table.name, columns)
        self._listed.create(columns)
        for parents in self._planned:
            keys = replace(plan, sources=parents.key, targets=columns)
            for batch in cast_batches(parents.read(), keys, target):
                target.insert(name, columns, [batch.data])
        if self.parents.spec.deletes == "remove":
            self._list_orphans(name, plan, names)
        target.prepare_stage(name, names)
        return Subset(Condition(f"({quote_all(names)}) IN (SELECT {quote_all(names)} FROM {name.sql})"), 0)

    def _list_orphans(self, listed: TableName, plan: Plan, names: list[str]) -> None:
        above = self.parents.plan
        assert above
        pairs = [*zip((one.name for one in self.parents.key), names, strict=True)]
        pairs += zip(above.scope, plan.scope, strict=True)
        same = " AND ".join(f"p.{quote(theirs)} = c.{quote(ours)}" for theirs, ours in pairs)
        scope = match_scope(plan.scope)
        self.target.execute(
            f"INSERT INTO {listed.sql} ({quote_all(names)}) SELECT DISTINCT {quote_all(names)} "
            f"FROM {plan.table.name.sql} AS c WHERE {scope.sql} "
            f"AND NOT EXISTS (SELECT 1 FROM {above.table.name.sql} AS p WHERE {same})",
            **scope.values,
        )

    def conclude(self, plan: Plan | None) -> dict[str, Any]:
        """Return the state of the table's stream."""
        if self._listed:
            self._listed.drop()
        has_rows = bool(plan and self.target.has_rows(plan.table.name, match_scope(plan.scope)))
        names = [name for name in self.names if name not in self.added]
        return {"names": names, "has_rows": has_rows, "scope": self.copy.target.scope}
