"""The statements on a load's temporary tables that differ between systems."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.tables import Condition, TableName, quote, quote_all

if TYPE_CHECKING:
    from apps.engine.connectors.database import Database


class TempTable:
    """A load's temporary table. In conditions, `s` is this table and `t` is the target."""

    number_type = "NUMERIC"

    def __init__(
        self, database: "Database", name: TableName, target: TableName, key: Sequence[Column]
    ) -> None:
        self.database, self.name, self.target, self.key = database, name, target, key

    def create(self, columns: Sequence[Column], extras: Sequence[Column] = ()) -> None:
        """Create the table with some target columns, and extras. The first extra numbers the rows."""
        chosen = [quote(column.name) for column in columns]
        chosen += [f"CAST(NULL AS {self.database.render_type(extra)}) AS {extra.name}" for extra in extras]
        self.database.execute(
            f"CREATE TABLE {self.name.sql} AS SELECT {', '.join(chosen)} FROM {self.target.sql} LIMIT 0"
        )

    def drop(self) -> None:
        self.database.execute(f"DROP TABLE {self.name.sql}")

    def clear(self, columns: Sequence[Column], extras: Sequence[Column] = ()) -> None:
        """Empty the table, which was created with these columns. A DELETE may leave dead rows to scan."""
        self.drop()
        self.create(columns, extras)

    def index(self, row: str) -> None:
        self.database.execute(f"CREATE INDEX towpath_stage_row ON {quote(self.name.name)} ({row})")

    @property
    def same_key(self) -> str:
        return " AND ".join(f"t.{quote(column.name)} = s.{quote(column.name)}" for column in self.key)

    def keep_first(self, row: str, order: str) -> None:
        """Of the rows that share a key, delete all but the first in that order."""
        key, stage = [quote(column.name) for column in self.key], self.name.sql
        if [column.kind for column in self.key] == [Kind.INTEGER]:
            # Counting numbers takes a fifth of the time that grouping them does.
            [(repeats,)] = self.database.query(f"SELECT count(*) - count(DISTINCT {key[0]}) FROM {stage}")
            if not repeats:
                return
        self.database.execute(
            f"DELETE FROM {stage} WHERE {row} IN (SELECT {row} FROM (SELECT s.{row}, row_number() OVER "
            f"(PARTITION BY {', '.join(f's.{name}' for name in key)} ORDER BY {order}) AS place "
            f"FROM {stage} s JOIN (SELECT {', '.join(key)} FROM {stage} GROUP BY {', '.join(key)} "
            f"HAVING count(*) > 1) t ON {self.same_key}) ranked WHERE place > 1)"
        )

    def meets(self, rows: Condition, condition: str = "1 = 1") -> bool:
        """Return whether any of these rows of the target has a key that is in the temporary table."""
        return bool(
            self.database.query(
                f"SELECT 1 FROM {self.name.sql} AS s JOIN (SELECT * FROM {self.target.sql} WHERE {rows.sql}) "
                f"AS t ON {self.same_key} WHERE {condition} LIMIT 1",
                **rows.values,
            )
        )

    def insert_into_target(self, sql: str) -> int:
        """Run the INSERT that takes rows from the temporary table."""
        return self.database.change_rows(sql, 1)

    def update_target(self, names: Sequence[str], condition: str) -> int:
        """Update these columns of the target's matching rows. `names` are quoted."""
        sql = (
            f"UPDATE {self.database.on_conflict} {self.target.sql} AS t "
            f"SET {', '.join(f'{name} = s.{name}' for name in names)} FROM {self.name.sql} AS s "
            f"WHERE {self.same_key} AND {condition}"
        )
        if recorder := self.database.recorder:
            rows = f"FROM {self.target.sql} AS t, {self.name.sql} AS s WHERE {self.same_key} AND {condition}"
            return recorder.update(sql, rows)
        return self.database.execute(sql)

    def delete_from_target(self) -> int:
        names = [column.name for column in self.key]
        listed = ", ".join(f"s.{quote(name)}" for name in names)
        if recorder := self.database.recorder:
            recorder.check_cascades(self.name.sql)
        return self.database.change_rows(
            f"DELETE FROM {self.target.sql} WHERE ({quote_all(names)}) "
            f"IN (SELECT {listed} FROM {self.name.sql} s)",
            -1,
        )
