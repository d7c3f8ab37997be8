"""Loads through a temporary table, from which rows are merged by key or inserted all at once."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import ALL_ROWS, TableName, quote, quote_all
from apps.engine.errors import StepError
from apps.engine.formats.read.spool import BatchFile
from apps.engine.load.bisect import Bisector, RowByRow
from apps.engine.load.insert import Inserter
from apps.engine.load.key_order import KeyOrder
from apps.engine.load.key_owners import ROW
from apps.engine.load.marks import find_mark_column
from apps.engine.load.ownership import OwnershipGuard
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.plan import Plan
from apps.engine.load.rejects import Rejects, refuse_reload
from apps.engine.values.casts import cast
from apps.engine.values.guessed import NUMBERS

# The column that holds a staged row's cursor, where the target does not store it.
CURSOR = "towpath_cursor"
TIME_KINDS = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
# Two values of these kinds may be equal in SQL without being identical.
LOOSELY_MATCHED = (Kind.TEXT, Kind.DECIMAL, Kind.FLOAT, Kind.JSON, Kind.OTHER)
# Clocks go back on the first Sunday from these days on: in Oceania, Europe and North America.
AUTUMN_WEEKS = ((4, 1), (10, 25), (11, 1))


class Stage(Inserter):
    def __init__(
        self,
        guard: OwnershipGuard,
        plan: Plan,
        rejects: Rejects,
        cursor: Column | None,
        *,
        inserts: bool = True,
        overwrites: bool = False,
        unmarks: bool = False,
        updates_key: bool = False,
        parents: ParentRows | None = None,
    ) -> None:
        """`cursor` is the source's column whose newest value wins among rows that share a key.

        With `unmarks`, a merged row loses its `_deleted_at`. With `updates_key`, a key that the target takes
        for the same, such as 1.0 for 1.00, is written as the source has it.
        """
        database = guard.database
        self.guard, self.inserts, self.overwrites = guard, inserts, overwrites
        self.mark = find_mark_column(plan) if unmarks and plan.key else None
        # In the other systems, keys that match are identical.
        self.updates_key = updates_key and database.system in ("postgresql", "sqlite")
        self.cursor = cursor if plan.key else None
        self.kept_cursor = next(
            (kept for kept in plan.targets if self.cursor and plan.fed.get(kept.name) == self.cursor.name),
            None,
        )
        self.extras = [Column(ROW, Kind.INTEGER)]
        if self.cursor and not self.kept_cursor:
            self.extras.append(replace(self.cursor, name=CURSOR, nullable=True))
        name = TableName(database.temporary_schema, "towpath_stage")
        super().__init__(database, name, [*plan.targets, *self.extras], rejects)
        self.plan, self.parents = plan, parents
        self.target = plan.table.name.sql
        self.temp_table = database.open_temp_table(name, plan.table.name, plan.key_columns)
        self.same_key = self.temp_table.same_key
        self.may_have_new = True  # False saves looking for rows to insert, where the target has every key
        self._refusal = ""  # the code with which the target last refused all rows at once
        self.rows = 0
        self._order = KeyOrder(plan)
        self.starts: list[int] = []  # each batch's first row

    def load(self, batches: Iterable[Batch], check: Callable[[TempTable], None] | None = None) -> None:
        """Stage and write the rows. A merge first passes its temporary table to `check`."""
        database, counts = self.database, self.database.monitor.counts
        self.temp_table.create([*self.plan.targets, *([self.mark] if self.mark else [])], self.extras)
        # The target may refuse a row long after it was staged, and the reject needs the source's version.
        with closing(BatchFile()) as spooled:
            self.insert(self._number(batches, spooled))
            if self.rejects.too_many:
                return
            if self.rows and self.plan.key:
                database.prepare_stage(self.table, self.plan.key)
                if check:
                    check(self.temp_table)
                self._drop_superseded()
                self._check_owners()
                self._check_key_is_unique()
            if self.rows and not (self._apply_all() or self._rewrite_all()):
                self._apply_with_bisection(spooled)
            if self.parents:
                self.parents.conclude(self._read_current(self._render_not_older()))
        counts.skipped = counts.received - counts.loaded - counts.failed
        self.temp_table.drop()

    def match(self, batches: Iterable[Batch]) -> None:
        """Write nothing, and tell `parents` which of the rows the target holds, with the same cursor."""
        assert self.parents
        self.temp_table.create(self.plan.targets, self.extras)
        with closing(BatchFile()) as spooled:
            self.insert(self._number(batches, spooled))
        self.database.prepare_stage(self.table, self.plan.key)
        self._drop_superseded()
        is_same = "1 = 1"
        if self.kept_cursor:
            name = quote(self.kept_cursor.name)
            is_same = f"NOT ({self.database.render_difference([f't.{name}'], [f's.{name}'])})"
        self.parents.conclude(self._read_current(is_same))
        self.temp_table.drop()

    def check_order(self, stage: TempTable) -> None:
        """Refuse reloaded rows that would replace a row or each other, unless a cursor orders them."""
        groups = [quote_all(self.plan.key), *([self._render_cursor("s")] if self.cursor else [])]
        repeats = f"SELECT 1 FROM {stage.name.sql} s GROUP BY {', '.join(groups)} HAVING count(*) > 1 LIMIT 1"
        replaces = self._render_changed()
        if replaces and self.kept_cursor:
            old, new = self._render_cursor("t"), self._render_cursor("s")
            replaces = f"({replaces}) AND ({old} IS NULL OR {new} IS NULL OR {new} = {old})"
        if replaces and (self.database.query(repeats) or stage.meets(ALL_ROWS, replaces)):
            raise refuse_reload(
                f"Their load may have had a later row with the same {', '.join(self.plan.key)} as one of "
                "them, which would be overwritten. Run the step again, after a Reset if it is incremental."
            )

    def _number(self, batches: Iterable[Batch], spooled: BatchFile) -> Iterator[Batch]:
        for batch in batches:
            self.starts.append(self.rows)
            self._order.add(batch.data)
            spooled.put(Batch(batch.source_rows, batch.lines, batch.file))
            if self.parents:
                self.parents.add(batch)
            data = batch.data.append_column(ROW, number_rows(self.rows, len(batch.data)).cast(pa.string()))
            if self.cursor and not self.kept_cursor:
                cursor_type = replace(self.cursor, system=self.database.system, nullable=True)
                cursors = cast(batch.source_rows[self.cursor.name], self.cursor, cursor_type).values
                data = data.append_column(CURSOR, cursors)
            self.rows += len(data)
            yield Batch(data, batch.lines, batch.file, original=batch.source_rows)

    def _render_cursor(self, alias: str) -> str:
        if not self.cursor or not self.kept_cursor:
            return f"{alias}.{CURSOR}"
        value = f"{alias}.{quote(self.kept_cursor.name)}"
        # As text, 9 would come after 10.
        as_text = self.cursor.kind in NUMBERS and self.kept_cursor.kind is Kind.TEXT
        return f"CAST({value} AS {self.temp_table.number_type})" if as_text else value

    def _drop_superseded(self) -> None:
        """Keep one row for each key: the one with the newest cursor, and among equals the last."""
        if self._order.is_rising:
            return
        cursor = self._render_cursor("s")
        newest = f"{cursor} IS NULL, {cursor} DESC, " if self.cursor else ""
        self.temp_table.keep_first(ROW, f"{newest}s.{ROW} DESC")

    def _read_current(self, condition: str) -> Iterator[pa.Array]:
        """Yield the numbers of the staged rows that were written, or were in the target already."""
        sql = f"SELECT s.{ROW} FROM {self.table.sql} s"
        if self.plan.key:
            sql += f" JOIN {self.target} t ON {self.same_key} WHERE {condition}"
        return (rows.column(0) for rows in self.database.read_stored(sql, {}, self.extras[:1]))

    def _check_owners(self) -> None:
        theirs = self.guard.match_other_tenants(self.plan.names) if self.inserts else None
        changed = self._render_changed()
        if theirs and changed and self.temp_table.meets(theirs, changed):
            raise self.guard.refuse("overwrite")
        self.guard.check_keys(
            self.temp_table, self.rows, changed or "1 = 0", "overwrite", inserts=self.inserts
        )

    def _check_key_is_unique(self) -> None:
        if self.plan.table.key and set(self.plan.table.key) <= set(self.plan.key):
            return
        if self.database.query(
            f"SELECT 1 FROM {self.table.sql} s JOIN {self.target} t ON {self.same_key} "
            f"GROUP BY s.{ROW} HAVING count(*) > 1 LIMIT 1"
        ):
            raise refuse_repeated_key(self.plan)

    def _apply_all(self) -> bool:
        try:
            with self.database.savepoint():
                self._apply("1 = 1")
        except RowRefused as refusal:
            self._refusal = refusal.code
            return False
        return True

    def _rewrite_all(self) -> bool:
        """Delete a replica's rows and insert them again, since no UPDATE can swap unique values."""
        plan, table, counts = self.plan, self.plan.table, self.database.monitor.counts
        if not (self._refusal == "unique_violation" and plan.replica and plan.key and self.inserts):
            return False
        filled = {*plan.names, *table.computed, *([self.mark.name] if self.mark else [])}
        if (
            table.cascades_to
            or table.refers_to_itself
            or any(one.name not in filled for one in table.columns)
        ):
            return False  # It would lose other rows, or values that the source does not have.
        self.may_have_new = True
        try:
            with self.database.savepoint():
                updated, written = self.temp_table.delete_from_target(), self._insert_new("1 = 1")
        except RowRefused:
            return False
        counts.inserted += written - updated
        counts.updated += updated
        counts.loaded += written
        return True

    def _apply_with_bisection(self, spooled: BatchFile) -> None:
        self.temp_table.index(ROW)
        fetch = lru_cache(1)(spooled.get)
        waiting: dict[int, RowRefused] = {}

        def reject(place: int, refusal: RowRefused) -> None:
            if self.parents:
                self.parents.note_refused(place)
            number = bisect_right(self.starts, place) - 1
            self.rejects.refuse(refusal, fetch(number), place - self.starts[number])

        def refuse(place: int, refusal: RowRefused) -> None:
            if not self.database.query(f"SELECT 1 FROM {self.table.sql} WHERE {ROW} = {place}"):
                # With no row to blame, it is the statement that the database refuses.
                raise StepError(refusal.code, refusal.message)
            if self.plan.table.refers_to_itself and refusal.code == "foreign_key_violation":
                waiting[place] = refusal
            else:
                reject(place, refusal)

        def apply_range(start: int, stop: int) -> None:
            self._apply(f"s.{ROW} >= {start} AND s.{ROW} < {stop}")

        def apply_places(places: list[int], bisector: Bisector) -> None:
            bisector.run(
                len(places),
                lambda start, stop: self._apply(f"s.{ROW} IN ({_render_numbers(places[start:stop])})"),
                lambda index, refusal: refuse(places[index], refusal),
            )

        suspects = self.database.open_precheck(self.plan.table.name, self.plan.targets).search_stage(
            self.temp_table, ROW
        )
        if suspects and not (self.plan.table.refers_to_itself or self.parents):
            apply_places(suspects, RowByRow(self.database))
            self.database.execute(
                f"DELETE FROM {self.table.sql} WHERE {ROW} IN ({_render_numbers(suspects)})"
            )
            if self._apply_all():
                return
        # Rows that refer to each other must stay together for as long as they can.
        stride = self.rows if self.plan.table.refers_to_itself else None
        Bisector(self.database, stride).run(self.rows, apply_range, refuse)
        # A child may have come before its parent, so those rows are retried until no more of them load.
        # Reversing the order each time loads a long chain of references in one pass.
        while places := list(reversed(waiting)):
            waiting.clear()
            for start in range(0, len(places), 1000):
                apply_places(places[start : start + 1000], Bisector(self.database))
            if len(waiting) == len(places):
                break
        for place in sorted(waiting):
            reject(place, waiting[place])

    def _apply(self, chosen: str) -> None:
        # Inserting first would make the update look at the new rows too, but an old row may refer to one.
        if self.plan.table.refers_to_itself:
            inserted, updated = self._insert_new(chosen), self._update_changed(chosen)
        else:
            updated, inserted = self._update_changed(chosen), self._insert_new(chosen)
        counts = self.database.monitor.counts
        counts.inserted += inserted
        counts.updated += updated
        counts.loaded += inserted + updated

    def _render_not_older(self) -> str:
        if not self.kept_cursor or self.overwrites:
            return "1 = 1"
        old, new = self._render_cursor("t"), self._render_cursor("s")
        condition = f"{old} IS NULL OR {new} IS NULL OR {new} >= {old}"
        if self.kept_cursor.kind is Kind.TIMESTAMP and self.plan.keeps_source_key:
            # After clocks go back, a row's later version may have the earlier local time.
            old_hour, new_hour = (f"SUBSTR(CAST({value} AS CHAR(40)), 1, 13)" for value in (old, new))
            condition += f" OR ({old_hour} = {new_hour} AND {new_hour} IN ({_render_repeated_hours()}))"
        if self.kept_cursor.kind in TIME_KINDS:
            # A cursor that is ahead of every time zone is a mistake, and must not block its own correction.
            condition += f" OR {old} >= '{(datetime.now(UTC) + timedelta(days=2)).date()}'"
        if self.mark:
            condition += f" OR t.{quote(self.mark.name)} IS NOT NULL"
        return f"({condition})"

    def _list_updated(self) -> list[str]:
        plan = self.plan
        fixed = {
            column.name
            for column in plan.key_columns
            if not self.updates_key or column.name in plan.scope or column.kind not in LOOSELY_MATCHED
        }
        names = [name for name in plan.names if name not in {*fixed, *plan.table.insert_only}]
        # The stage's own mark is always NULL.
        return [*names, self.mark.name] if self.mark else names

    def _render_changed(self) -> str | None:
        if not (compared := [quote(name) for name in self._list_updated() if name not in self.plan.stamps]):
            return None
        return self.database.render_difference(
            [f"t.{name}" for name in compared], [f"s.{name}" for name in compared]
        )

    def _update_changed(self, chosen: str) -> int:
        if not self.plan.key or not (changed := self._render_changed()):
            return 0
        names = [quote(name) for name in self._list_updated()]
        return self.temp_table.update_target(names, f"{chosen} AND {self._render_not_older()} AND {changed}")

    def _insert_new(self, chosen: str) -> int:
        if not (self.inserts and self.may_have_new):
            return 0
        rows = f"{self.table.sql} AS s"
        if self.plan.key:
            rows += f" LEFT JOIN {self.target} AS t ON {self.same_key}"
            chosen += f" AND t.{quote(self.plan.key[0])} IS NULL"
        return self.temp_table.insert_into_target(
            f"INSERT {self.database.on_conflict} INTO {self.target} ({quote_all(self.plan.names)}) "
            f"{self.database.insert_override} "
            f"SELECT {', '.join(f's.{quote(name)}' for name in self.plan.names)} FROM {rows} WHERE {chosen}"
        )


def refuse_repeated_key(plan: Plan) -> StepError:
    return StepError(
        "key_not_unique",
        f"Several rows of {plan.table.name} share a value of {', '.join(plan.key)}, so a "
        "merge cannot tell which to update. Remove the repeats, or name another `key`.",
    )


def _render_repeated_hours() -> str:
    """Return a SQL list of the local hours since 2015 that may have occurred twice as clocks went back."""
    years = range(2015, datetime.now(UTC).year + 1)
    weeks = (date(year, month, day) for year in years for month, day in AUTUMN_WEEKS)
    sundays = (start + timedelta(days=6 - start.weekday()) for start in weeks)
    return ", ".join(f"'{sunday} {hour:02}'" for sunday in sundays for hour in range(4))


def _render_numbers(places: Iterable[int]) -> str:
    return ", ".join(map(str, places))
