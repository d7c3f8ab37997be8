"""Predicts which rows a table's constraints will refuse, with one query for many rows.

This is only a prediction. Each such row is still sent to the table, which has the last say.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import TableName, quote
from apps.engine.errors import StepError
from apps.engine.values.arrays import positions

if TYPE_CHECKING:
    from apps.engine.connectors.database import Database

PLACE = Column("towpath_place", Kind.INTEGER)
# Where the table has fewer keys than this in a batch's range, fetching them is quicker than sending its own.
NEARBY_KEYS = 2_000

# Each condition under which a row `s` breaks a constraint, with the columns that it reads.
Breaches = dict[str, Sequence[str]]
# The columns of a unique index, each with the COLLATE clause, if any, that a search needs to use that index.
Key = dict[str, str]


class Precheck:
    """Knows the table's unique keys. A subclass adds the constraints that its system can list."""

    def __init__(self, database: "Database", table: TableName, columns: Sequence[Column]) -> None:
        self.database, self.table = database, table
        self.columns = {column.name: column for column in columns}

    def has_triggers(self) -> bool:
        """A trigger may let a doubtful row in. It would then be out of its order, so nothing is predicted."""
        return False

    def list_keys(self) -> list[Key]:
        return [dict.fromkeys(names, "") for names in self.database.list_unique_keys(self.table)]

    def list_rules(self) -> Breaches:
        """Return the constraints other than unique keys."""
        return {}

    def search_stage(self, stage: TempTable, row: str) -> list[int]:
        """Return the values of column `row` for the rows of a temporary table that may be refused."""
        return []

    def search_batch(self, rows: pa.RecordBatch) -> list[int]:
        """Return the places of the rows that may be refused, whatever the other rows are."""
        rows = rows.rename_columns(list(self.columns))
        return self.attempt(lambda: self._search(rows)) if self.keys or self.rules else []

    def find_repeats(self, rows: pa.RecordBatch) -> list[int]:
        """Return the places of the rows that have the key of an earlier one."""
        if not (self.keys and len(rows)):
            return []
        named = rows.rename_columns(list(self.columns))
        parts = [named[name].view(pa.binary()) for name in self.keys[0]]
        # UTF-8 never holds this byte. Values are numbered as they first appear, and a NULL repeats nothing.
        numbers = pc.binary_join_element_wise(*parts, b"\xff").dictionary_encode().indices.fill_null(-1)
        found = numbers.to_numpy()
        is_repeat = (found[1:] >= 0) & (found[1:] <= np.maximum.accumulate(found)[:-1])
        return list((np.flatnonzero(is_repeat) + 1).tolist())

    @cached_property
    def keys(self) -> list[Key]:
        found = [] if self.has_triggers() else self.list_keys()
        return [key for key in found if set(key) <= set(self.columns)]

    @cached_property
    def rules(self) -> Breaches:
        found = {} if self.has_triggers() else self.list_rules()
        return {sql: names for sql, names in found.items() if names and set(names) <= set(self.columns)}

    def render_taken(self, key: Key, condition: str = "1 = 1") -> str:
        """Return the condition that a row `t` of the table, for which `condition` holds, has the key."""
        same = " AND ".join(f"t.{quote(name)} = s.{quote(name)} {collate}" for name, collate in key.items())
        return f"EXISTS (SELECT 1 FROM {self.table.sql} t WHERE {same} AND {condition})"

    def select(self, table: TableName, row: str, breaches: Sequence[str]) -> list[int]:
        selects = (f"SELECT {row} FROM {table.sql} s WHERE {breach}" for breach in breaches)
        return sorted({int(place) for sql in selects for (place,) in self.database.query(sql)})

    def attempt(self, search: Callable[[], list[int]]) -> list[int]:
        """Run a search. Find nothing if the role may not run it, or if a check itself fails."""
        try:
            return search()
        except StepError as error:
            if error.transient:
                raise
            if not isinstance(error, RowRefused):
                self.keys, self.rules = [], {}
            return []

    def discard(self, probe: TempTable) -> None:
        probe.drop()

    def _search(self, rows: pa.RecordBatch) -> list[int]:
        found, breaches = [], dict(self.rules)
        for key in self.keys:
            if (taken := self._match_nearby(rows, list(key))) is None:
                breaches[self.render_taken(key)] = list(key)
            else:
                found += taken
        return sorted({*found, *(self._probe(rows, breaches) if breaches else ())})

    def _match_nearby(self, rows: pa.RecordBatch, key: Sequence[str]) -> list[int] | None:
        """Find the rows whose whole-number key is taken, unless the table has many keys in their range."""
        if [self.columns[name].kind for name in key] != [Kind.INTEGER]:
            return None
        numbers, name = rows[key[0]].cast(pa.int64()), quote(key[0])
        lowest, highest = (bound.as_py() or 0 for bound in pc.min_max(numbers).values())
        held = self.database.query(
            f"SELECT {name} FROM {self.table.sql} WHERE {name} BETWEEN {lowest} AND {highest} "
            f"ORDER BY {name} LIMIT {NEARBY_KEYS}"
        )
        if len(held) == NEARBY_KEYS:
            return None
        return positions(pc.is_in(rows[key[0]], pa.array([str(value) for (value,) in held], pa.string())))

    def _probe(self, rows: pa.RecordBatch, breaches: Breaches) -> list[int]:
        database = self.database
        names = list(dict.fromkeys(name for read in breaches.values() for name in read))
        columns = [self.columns[name] for name in names]
        numbered = rows.select(names).append_column(PLACE.name, number_rows(0, len(rows)).cast(pa.string()))
        probe = database.open_temp_table(
            TableName(database.temporary_schema, "towpath_probe"), self.table, ()
        )
        probe.create(columns, [PLACE])
        try:
            database.insert(probe.name, [*columns, PLACE], [numbered])
            return self.select(probe.name, PLACE.name, list(breaches))
        finally:
            self.discard(probe)
