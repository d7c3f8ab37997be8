"""Alters a table. PostgreSQL changes no type under a view, so such views are dropped and made again."""

from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql import views
from apps.engine.connectors.tables import Alteration, TableInfo, quote, quote_all

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

FIND_KEY = "SELECT conname FROM pg_constraint WHERE conrelid = to_regclass(:name) AND contype = 'p'"
# Those of some columns that take no NULL whose domain is the cause.
FIND_DOMAINS = """
    SELECT attname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = to_regclass(:name) AND attname = ANY(:columns::text[]) AND (typnotnull OR NOT attnotnull)
"""


def render_retyping(old: Column, new: Column) -> str:
    name = quote(old.name)
    # By way of text, since the server's direct cast from a float keeps only 15 digits.
    value = f"{name}::text"
    if new.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT) and old.kind is Kind.BOOLEAN:
        value = f"{name}::int"
    elif new.kind is Kind.INTEGER:
        value += "::numeric"
    return f"ALTER COLUMN {name} TYPE {new.native_type} USING {value}::{new.native_type}"


def alter_table(database: "PostgreSQL", table: TableInfo, alteration: Alteration) -> None:
    name, columns = table.name.sql, {column.name: column for column in table.columns}
    retyped = {column.name: column for column in alteration.retyped}
    if alteration.nullable:
        # A domain's NOT NULL cannot be dropped from one column, so the column gets the domain's base type.
        found = database.query(FIND_DOMAINS, name=name, columns=list(alteration.nullable))
        retyped = {column: columns[column] for (column,) in found} | retyped
    if retyped:
        views.reserve_views(database, table.name)
    # While the lock waits, so does every query behind it. A role's lock timeout is meant for that.
    database.execute(
        f"SET LOCAL lock_timeout TO DEFAULT; LOCK TABLE {name}; SET LOCAL lock_timeout = 0; "
        "SET LOCAL TimeZone = 'UTC'"
    )
    if alteration.key is not None:
        for (constraint,) in database.query(FIND_KEY, name=name):
            database.execute(f"ALTER TABLE {name} DROP CONSTRAINT {quote(constraint)}")
    actions = [
        *(f"ADD COLUMN {quote(column.name)} {column.native_type}" for column in alteration.added),
        *(render_retyping(columns[column.name], column) for column in retyped.values()),
        *(f"ALTER COLUMN {quote(column)} DROP NOT NULL" for column in alteration.nullable),
        *([f"ADD PRIMARY KEY ({quote_all(alteration.key)})"] if alteration.key else []),
    ]
    if actions:
        with views.remaking_views(database, table.name, list(retyped), database.unfilled_views):
            database.execute(f"ALTER TABLE {name} {', '.join(actions)}")
