"""Alters a table. DuckDB changes no key, and no table that has an index, so the table is made again."""

from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.duckdb.catalog import bind_name
from apps.engine.connectors.sql.table_definition import redefine_table
from apps.engine.connectors.tables import Alteration, TableInfo, TableName, quote, quote_all
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.duckdb.database import DuckDB

THE_TABLE = "database_name = current_database() AND schema_name = :schema AND table_name = :name"


def render_castable(column: Column) -> str:
    """Return SQL for a value that is to be cast. A direct cast gives a float digits that it never had."""
    return quote(column.name) + ("::VARCHAR" if column.kind is Kind.FLOAT else "")


def alter_table(database: "DuckDB", table: TableInfo, alteration: Alteration) -> None:
    if alteration.retyped or alteration.nullable or alteration.key is not None:
        _remake(database, table, alteration)
    for column in alteration.added:
        database.add_column(table.name, column)


def _remake(database: "DuckDB", table: TableInfo, alteration: Alteration) -> None:
    name, which = table.name.sql, bind_name(table.name)
    if not (found := database.query(f"SELECT sql, comment FROM duckdb_tables() WHERE {THE_TABLE}", **which)):
        raise StepError("not_a_table", f"{table.name} is a view, so its columns cannot be changed.")
    [(creation, comment)] = found
    indexes = database.query(
        f"SELECT sql, index_name, comment FROM duckdb_indexes() WHERE {THE_TABLE}", **which
    )
    columns = database.query(f"SELECT column_name, comment FROM duckdb_columns() WHERE {THE_TABLE}", **which)
    comments = {
        f"TABLE {name}": comment,
        **{f"COLUMN {name}.{quote(column)}": text for column, text in columns},
        **{f"INDEX {TableName(table.name.schema, index).sql}": text for _, index, text in indexes},
    }
    # In the file and not among the temporary tables, which would have to fit in memory.
    old = TableName(table.name.schema, "towpath_old").sql
    types = {column.name: column.native_type for column in alteration.retyped}
    stored = [column for column in table.columns if column.name not in table.computed]
    values = (_render_cast(one, types[one.name]) if one.name in types else quote(one.name) for one in stored)
    database.execute(f"CREATE TABLE {old} AS SELECT * FROM {name}")
    database.execute(f"DROP TABLE {name}")
    database.execute(redefine_table(creation, database.dialect, table, alteration))
    database.execute(
        f"INSERT INTO {name} ({quote_all(one.name for one in stored)}) SELECT {', '.join(values)} FROM {old}"
    )
    database.execute(f"DROP TABLE {old}")
    for sql, *_ in indexes:
        database.execute(sql)
    for subject, text in comments.items():
        if text is not None:
            database.execute("COMMENT ON {} IS '{}'".format(subject, text.replace("'", "''")))


def _render_cast(column: Column, native_type: str) -> str:
    if column.kind is Kind.BINARY:
        # As a load writes bytes into text.
        return f"'\\x' || lower(hex({quote(column.name)}))"
    return f"CAST({render_castable(column)} AS {native_type})"
