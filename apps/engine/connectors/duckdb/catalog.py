"""Reads a table's definition from DuckDB's catalog."""

from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.duckdb.types import read_type
from apps.engine.connectors.tables import TableInfo, TableName

# A constraint's type, its columns, and its expression if it is a check.
Constraint = tuple[str, list[str], str | None]

LIST_TABLES = (
    "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = current_database()"
)
FIND_TABLE = f"{LIST_TABLES} AND lower(table_schema) = lower(:schema) AND lower(table_name) = lower(:name)"
LIST_COLUMNS = """
    SELECT column_name, data_type, is_nullable = 'YES', column_default IS NOT NULL, is_generated = 'ALWAYS'
    FROM information_schema.columns
    WHERE table_catalog = current_database() AND table_schema = :schema AND table_name = :name
    ORDER BY ordinal_position
"""
CONSTRAINTS = """
    FROM duckdb_constraints()
    WHERE database_name = current_database() AND schema_name = :schema AND table_name = :name
"""


def shorten(schema: str, name: str) -> TableName:
    return TableName("" if schema.lower() == "main" else schema, name)


def list_constraints(database: SqlSource, name: TableName) -> list[Constraint]:
    return database.query(
        f"SELECT constraint_type, constraint_column_names, expression {CONSTRAINTS}", **bind_name(name)
    )


def inspect(database: SqlSource, name: TableName) -> TableInfo | None:
    if not (described := database.query(LIST_COLUMNS, **bind_name(name))):
        return None
    return TableInfo(
        name,
        [read_type(column, native, nullable=free) for column, native, free, *_ in described],
        next((columns for kind, columns, _ in list_constraints(database, name) if kind == "PRIMARY KEY"), ()),
        defaulted=frozenset(column for column, *_, defaulted, _ in described if defaulted),
        computed=frozenset(column for column, *_, computed in described if computed),
    )


def bind_name(name: TableName) -> dict[str, str]:
    return {"schema": name.schema or "main", "name": name.name}
