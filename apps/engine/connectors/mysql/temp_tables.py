"""Temporary tables in MySQL.

DDL commits unless it says TEMPORARY, and a statement can open a temporary table only once.
"""

from collections.abc import Sequence

from apps.engine.columns import Column, Kind
from apps.engine.connectors.mysql.types import ROW_ID_KEY, parse_type
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import TableName, quote


class MySQLTempTable(TempTable):
    number_type = "DECIMAL(65, 30)"

    def create(self, columns: Sequence[Column], extras: Sequence[Column] = ()) -> None:
        parts = [f"{extra.name} {self.database.render_type(extra)}" for extra in extras]
        parts += [f"PRIMARY KEY ({extras[0].name})" if extras else ROW_ID_KEY]
        if indexed := [self._render_indexed(column) for column in self.key if column.kind is not Kind.JSON]:
            parts.append(f"KEY ({', '.join(indexed)})")
        chosen = [*(quote(column.name) for column in columns), *(f"NULL AS {c.name}" for c in extras)]
        self.database.execute(
            f"CREATE TEMPORARY TABLE {self.name.sql} ({', '.join(parts)}) "
            f"ENGINE = InnoDB SELECT {', '.join(chosen)} FROM {self.target.sql} LIMIT 0"
        )

    def _render_indexed(self, column: Column) -> str:
        room = 700 // len(self.key)
        is_string = parse_type(column.native_type)[0].endswith(("char", "text", "binary", "blob"))
        if not is_string or (column.length and column.length <= room):
            return quote(column.name)
        return f"{quote(column.name)}({min(room, 63 if column.native_type.startswith('tiny') else room)})"

    def drop(self) -> None:
        self.database.execute(f"DROP TEMPORARY TABLE {self.name.sql}")

    def index(self, row: str) -> None:
        """Do nothing, since the row number is already the primary key."""

    @property
    def same_key(self) -> str:
        # A collation may take a for A. The first comparison finds rows by an index, and the second is exact.
        texts = [quote(column.name) for column in self.key if column.kind is Kind.TEXT]
        exact = [f"CAST(t.{name} AS BINARY) = CAST(s.{name} AS BINARY)" for name in texts]
        return " AND ".join([super().same_key, *exact])

    def keep_first(self, row: str, order: str) -> None:
        losers = TableName(self.name.schema, "towpath_superseded").sql
        # A sort looks only at the start of a long text.
        key = ", ".join(
            f"UNHEX(SHA2(s.{quote(column.name)}, 256))"
            if column.kind in (Kind.TEXT, Kind.BINARY, Kind.JSON)
            else f"s.{quote(column.name)}"
            for column in self.key
        )
        self.database.execute(
            f"CREATE TEMPORARY TABLE {losers} (PRIMARY KEY ({row})) ENGINE = InnoDB SELECT {row} FROM "
            f"(SELECT s.{row}, row_number() OVER (PARTITION BY {key} ORDER BY {order}) AS place "
            f"FROM {self.name.sql} s) ranked WHERE place > 1"
        )
        self.database.execute(f"DELETE s FROM {losers} l JOIN {self.name.sql} s USING ({row})")
        self.database.execute(f"DROP TEMPORARY TABLE {losers}")

    def update_target(self, names: Sequence[str], condition: str) -> int:
        return self.database.execute(
            f"UPDATE {self.target.sql} AS t JOIN {self.name.sql} AS s ON {self.same_key} "
            f"SET {', '.join(f't.{name} = s.{name}' for name in names)} WHERE {condition}"
        )

    def delete_from_target(self) -> int:
        return self.database.execute(
            f"DELETE t FROM {self.target.sql} AS t JOIN {self.name.sql} AS s ON {self.same_key}"
        )
