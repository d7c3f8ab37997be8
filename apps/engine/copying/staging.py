"""Loads through a temporary table, from which rows are merged by key or inserted all at once."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, RowRefused, TableName, quote, quote_all
from apps.engine.copying.loading import Inserter, bisect
from apps.engine.copying.plan import Plan
from apps.engine.copying.rejects import Rejects, describe_refusal
from apps.engine.errors import StepError

# A row's place in the whole input, and its line in its own file.
ROW, LINE = "towpath_row", "towpath_line"


class Stage(Inserter):
    def __init__(self, database: Database, plan: Plan, rejects: Rejects) -> None:
        columns = [*plan.targets, Column(ROW, Kind.INTEGER), Column(LINE, Kind.INTEGER)]
        super().__init__(database, TableName(database.temporary_schema, "towpath_stage"), columns, rejects)
        self.plan = plan
        self.target = plan.table.name.sql
        self.same_key = " AND ".join(f"t.{quote(name)} = s.{quote(name)}" for name in plan.key)
        self.rows = 0
        self.files: list[tuple[int, str]] = []  # each batch's first row, and its file

    def load(self, batches: Iterable[Batch]) -> None:
        database, counts = self.database, self.database.monitor.counts
        database.execute(
            f"CREATE TABLE {self.table.sql} AS SELECT {quote_all(self.plan.names)}, "
            f"CAST(0 AS BIGINT) AS {ROW}, CAST(0 AS BIGINT) AS {LINE} FROM {self.target} LIMIT 0"
        )
        self.insert(self._number(batches))
        if self.rejects.too_many or not self.rows:
            return
        if self.plan.key:
            database.prepare_stage(self.table, self.plan.key)
            self._drop_superseded()
            self._check_key_is_unique()
        try:
            with database.savepoint():
                self._apply("1 = 1")
        except RowRefused:
            database.execute(f"CREATE INDEX towpath_stage_row ON {quote(self.table.name)} ({ROW})")
            bisect(database, 0, self.rows, self._apply_range, self._refuse)
        counts.skipped = counts.received - counts.loaded - counts.failed
        database.execute(f"DROP TABLE {self.table.sql}")

    def read_row(self, batch: Batch, index: int) -> dict[str, str | None]:
        row = super().read_row(batch, index)
        return {source.name: row[source.name] for source in self.plan.sources}

    def _number(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self.files.append((self.rows, batch.file))
            places = number_rows(self.rows, len(batch.data)).cast(pa.string())
            data = batch.data.append_column(ROW, places).append_column(LINE, batch.lines.cast(pa.string()))
            self.rows += len(data)
            yield Batch(data, batch.lines, batch.file)

    def _drop_superseded(self) -> None:
        """Of the rows that share a key, the last wins."""
        key = quote_all(self.plan.key)
        self.database.execute(
            f"DELETE FROM {self.table.sql} WHERE {ROW} IN (SELECT s.{ROW} FROM {self.table.sql} s JOIN "
            f"(SELECT {key}, max({ROW}) AS {ROW} FROM {self.table.sql} GROUP BY {key} HAVING count(*) > 1) t "
            f"ON {self.same_key} AND s.{ROW} < t.{ROW})"
        )

    def _check_key_is_unique(self) -> None:
        if self.plan.table.key and set(self.plan.table.key) <= set(self.plan.key):
            return
        if self.database.query(
            f"SELECT 1 FROM {self.table.sql} s JOIN {self.target} t ON {self.same_key} "
            f"GROUP BY s.{ROW} HAVING count(*) > 1 LIMIT 1"
        ):
            raise StepError(
                "key_not_unique",
                f"Several rows of {self.plan.table.name} share a value of {', '.join(self.plan.key)}, so a "
                "merge cannot tell which to update. Remove the repeats, or name another `key`.",
            )

    def _apply_range(self, start: int, stop: int) -> None:
        self._apply(f"s.{ROW} >= {start} AND s.{ROW} < {stop}")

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

    def _update_changed(self, chosen: str) -> int:
        fixed = {*self.plan.key, *self.plan.table.insert_only}
        names = [quote(name) for name in self.plan.names if name not in fixed]
        if not self.plan.key or not names:
            return 0
        changed = self.database.spell_difference(
            [f"t.{name}" for name in names], [f"s.{name}" for name in names]
        )
        return self.database.execute(
            f"UPDATE {self.database.on_conflict} {self.target} AS t "
            f"SET {', '.join(f'{name} = s.{name}' for name in names)} "
            f"FROM {self.table.sql} AS s WHERE {self.same_key} AND {chosen} AND {changed}"
        )

    def _insert_new(self, chosen: str) -> int:
        rows = f"{self.table.sql} AS s"
        if self.plan.key:
            rows += f" LEFT JOIN {self.target} AS t ON {self.same_key}"
            chosen += f" AND t.{quote(self.plan.key[0])} IS NULL"
        return self.database.execute(
            f"INSERT {self.database.on_conflict} INTO {self.target} ({quote_all(self.plan.names)}) "
            f"{self.database.insert_override} "
            f"SELECT {', '.join(f's.{quote(name)}' for name in self.plan.names)} FROM {rows} WHERE {chosen}"
        )

    def _refuse(self, place: int, refusal: RowRefused) -> None:
        texts = ", ".join(self.database.spell_text(column) for column in self.plan.targets)
        found = self.database.query(f"SELECT {LINE}, {texts} FROM {self.table.sql} WHERE {ROW} = {place}")
        if not found:
            # With no row to blame, it is the statement that the database refuses.
            raise StepError(refusal.code, refusal.message)
        line, *values = found[0]
        row = dict(zip((source.name for source in self.plan.sources), values, strict=True))
        _, file = self.files[bisect_right(self.files, place, key=lambda start: start[0]) - 1]
        self.rejects.add([describe_refusal(refusal, row, file, line)])
