"""Changes a column's type."""

from collections import deque
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import TableInfo, quote
from apps.engine.connectors.duckdb.reader import DuckReader
from apps.engine.connectors.duckdb.types import read_type
from apps.engine.connectors.sql.alter_column import check_conversion, convert_column

if TYPE_CHECKING:
    from apps.engine.connectors.duckdb.database import DuckDB


class _OwnTextReader(DuckReader):
    """DuckDB's own cast makes its own text of a list, not JSON."""

    def choose(self, column: Column) -> Column:
        return column


def retype(database: "DuckDB", table: TableInfo, old: Column, new: Column) -> None:
    name = quote(old.name)
    deque(convert_column(database, _OwnTextReader(database, table.name.sql, {}, [old]), new), maxlen=0)
    # By way of text, since a direct cast from a float gives digits that it never had.
    value = f"{name}::VARCHAR" if old.kind is Kind.FLOAT else name
    pairs = f"(SELECT {name} AS a, TRY_CAST({value} AS {new.native_type}) AS b FROM {table.name.sql})"
    columns = [read_type("a", old.native_type), read_type("b", new.native_type)]
    check_conversion(database, _OwnTextReader(database, pairs, {}, columns), old, new)
    database.execute(
        f"ALTER TABLE {table.name.sql} ALTER COLUMN {name} TYPE {new.native_type} "
        f"USING CAST({value} AS {new.native_type})"
    )
