"""Gives one temporary table the columns of one target after another.

A table that is dropped holds its locks until the transaction ends, and the server has room for only some
thousands. A transaction that loads many tables would run out of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from apps.engine.columns import Column
from apps.engine.connectors.postgresql.targets import Target, TargetTempTable
from apps.engine.connectors.tables import TableName, quote

MANY_TABLES = 20
# Dropped columns count towards the limit of 1,600, and take a bit in each row.
MAX_COLUMNS = 400
LIST_TYPES = """
    SELECT attname, concat(format_type(atttypid, atttypmod),
        ' COLLATE ' || collnamespace::regnamespace || '.' || quote_ident(collname))
    FROM pg_attribute LEFT JOIN pg_collation c ON c.oid = attcollation
    WHERE attrelid = to_regclass(:name) AND attnum > 0 AND NOT attisdropped
"""


@dataclass(frozen=True)
class Spare:
    names: Sequence[str]  # of its columns, as SQL
    made: int  # how many it has ever had


Spares = dict[TableName, Spare]


class ReusedTempTable(TargetTempTable):
    def __init__(self, target: Target, name: TableName, key: Sequence[Column], spares: Spares) -> None:
        super().__init__(target, name, key)
        self.spares = spares

    def create(self, columns: Sequence[Column], extras: Sequence[Column] = ()) -> None:
        database, spare = self.database, self.spares.pop(self.name, None)
        names = [*(quote(column.name) for column in columns), *(extra.name for extra in extras)]
        if not spare or spare.made + len(names) > MAX_COLUMNS:
            if spare:
                super().drop()
            super().create(columns, extras)
            self._spare = Spare(names, len(names))
            return
        known = dict(database.query(LIST_TYPES, name=self.target.sql))
        types = [*(known[column.name] for column in columns), *map(database.render_type, extras)]
        actions = [f"DROP {name}" for name in spare.names]
        actions += [f"ADD COLUMN {name} {native}" for name, native in zip(names, types, strict=True)]
        database.execute(f"ALTER TABLE {self.name.sql} {', '.join(actions)}")
        self._spare = Spare(names, spare.made + len(names))

    def drop(self) -> None:
        self.database.execute(f"TRUNCATE {self.name.sql}")
        self.spares[self.name] = self._spare
