"""Changes a column's type."""

from collections import deque
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import TableInfo, quote
from apps.engine.connectors.postgresql.reader import CopyReader
from apps.engine.connectors.sql.alter_column import convert_column

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL


def retype(database: "PostgreSQL", table: TableInfo, old: Column, new: Column) -> None:
    name = quote(old.name)
    # The lock comes first, so that no row arrives between the check and the change.
    # With row security off, a policy that would hide rows from the check is an error.
    database.execute(
        # While the lock waits, so does every query behind it, and a role's lock timeout is meant for that.
        f"SET LOCAL lock_timeout TO DEFAULT; LOCK TABLE {table.name.sql}; "
        "SET LOCAL TimeZone = 'UTC'; SET LOCAL row_security = off"
    )
    reader = CopyReader(database, f"(SELECT {name} FROM {table.name.sql})", [old])
    deque(convert_column(database, reader, new), maxlen=0)
    # By way of text, since the server's direct cast from a float keeps only 15 digits.
    value = f"{name}::text"
    if new.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT) and old.kind is Kind.BOOLEAN:
        value = f"{name}::int"
    elif new.kind is Kind.INTEGER:
        value += "::numeric"
    database.execute(
        f"ALTER TABLE {table.name.sql} ALTER COLUMN {name} TYPE {new.native_type} "
        f"USING {value}::{new.native_type}"
    )
