"""Predicts which rows a table's checks and foreign keys will refuse, with one query for many rows.

This is only a prediction. Each such row is still sent to the table, which has the last say.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database, Precheck, RowRefused, TableName, quote
from apps.engine.errors import StepError

LIST_RULES = """
    SELECT pg_get_expr(conbin, conrelid), confrelid::regclass::text,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey)
              ORDER BY array_position(conkey, attnum)),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY(confkey)
              ORDER BY array_position(confkey, attnum))
    FROM pg_constraint
    WHERE conrelid = to_regclass(:name) AND contype IN ('c', 'f') AND NOT condeferred AND conparentid = 0
"""
PROBE = TableName("pg_temp", "towpath_probe")
PLACE = Column("towpath_place", Kind.INTEGER)


class CatalogPrecheck(Precheck):
    def __init__(self, database: Database, table: TableName, columns: Sequence[Column]) -> None:
        self.database, self.table, self.columns = database, table, columns

    @cached_property
    def _breaches(self) -> dict[str, list[str]]:
        """Map each condition under which a row `s` breaks a constraint to the columns that it reads."""
        breaches = {}
        for check, parent, names, keys in self.database.query(LIST_RULES, name=self.table.sql):
            if not names or not set(names) <= {column.name for column in self.columns}:
                continue
            if check:
                breaches[f"NOT ({check})"] = names
                continue
            pairs = [(f"s.{quote(name)}", f"p.{quote(key)}") for name, key in zip(names, keys, strict=True)]
            filled = " AND ".join(f"{ours} IS NOT NULL" for ours, _ in pairs)
            same = " AND ".join(f"{ours} = {theirs}" for ours, theirs in pairs)
            breaches[f"{filled} AND NOT EXISTS (SELECT FROM {parent} p WHERE {same})"] = names
        return breaches

    def search_batch(self, rows: pa.RecordBatch) -> list[int]:
        read = {name for names in self._breaches.values() for name in names}
        places = [place for place, column in enumerate(self.columns) if column.name in read]
        columns = [self.columns[place] for place in places]

        def search() -> list[int]:
            numbered = rows.select(places).append_column(
                PLACE.name, number_rows(0, len(rows)).cast(pa.string())
            )
            self.database.open_temp_table(PROBE, self.table, ()).create(columns, [PLACE])
            self.database.insert(PROBE, [*columns, PLACE], [numbered])
            return self._select(PROBE, PLACE.name)

        return self._try(search)

    def search_stage(self, stage: TableName, row: str) -> list[int]:
        # Without it, the planner would read the whole target for each row that is offered alone.
        self.database.execute(f"ANALYZE {stage.sql} ({row})")
        return self._try(lambda: self._select(stage, row))

    def _select(self, table: TableName, row: str) -> list[int]:
        selects = (f"SELECT {row} FROM {table.sql} s WHERE {breach}" for breach in self._breaches)
        return [place for (place,) in self.database.query(f"{' UNION '.join(selects)} ORDER BY 1")]

    def _try(self, search: Callable[[], list[int]]) -> list[int]:
        """Run a search and roll it back. Find nothing if the role may not run it or a check itself fails."""
        if not self._breaches:
            return []
        self.database.execute("SAVEPOINT towpath")
        found = []
        try:
            found = search()
        except StepError as error:
            if error.transient:
                raise
            if not isinstance(error, RowRefused):
                self._breaches.clear()
        self.database.roll_back_savepoint()
        return found
