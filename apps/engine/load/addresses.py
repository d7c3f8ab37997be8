"""Deletes or marks single rows that no key identifies: in a table with no key, or with a NULL or a repeat."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import Condition, TableInfo, TableName, quote, quote_all
from apps.engine.load.deletes import refuse_unchanged
from apps.engine.load.key_owners import ROW
from apps.engine.load.plan import Plan

ADDRESS = "towpath_address"
IS_POSTGRESQL_TABLE = "SELECT 1 FROM pg_class WHERE oid = to_regclass(:name) AND relkind IN ('r', 'p')"
# A table WITHOUT ROWID is its own index.
HAS_SQLITE_ROWID = """
    SELECT 1 FROM sqlite_master
    WHERE name = :name AND rootpage > 0 AND NOT EXISTS (SELECT 1 FROM pragma_index_info(:name))
"""


@dataclass(frozen=True)
class Address:
    """SQL that identifies a row until the transaction ends. In MySQL, identical rows share an address."""

    sql: str
    column: Column


@dataclass(frozen=True)
class Assignment:
    name: str  # quoted
    value: str  # SQL


def choose_address(database: Database, plan: Plan) -> Address | None:
    """Return how to address the table's rows, or None if their key does it, or if nothing else can."""
    table, system = plan.table, database.system
    names = {fold_name(column.name) for column in table.columns}
    number, text = Column(ADDRESS, Kind.INTEGER), Column(ADDRESS, length=64)
    if system == "sqlite":
        # Even a primary key may hold NULL here, or a value in a form that a load would not write.
        name = next((name for name in ("_rowid_", "rowid", "oid") if name not in names), None)
        return (
            Address(name, number) if name and database.query(HAS_SQLITE_ROWID, name=table.name.name) else None
        )
    if table.key and set(table.key) <= set(plan.key):
        return None
    if system == "postgresql" and database.query(IS_POSTGRESQL_TABLE, name=table.name.sql):
        return Address("tableoid::text || ctid::text", text)
    if system == "duckdb" and "rowid" not in names:
        return Address("rowid", number)
    if system == "mysql":
        return Address(
            f"SHA2(CONCAT_WS(',', {', '.join(map(_render_mysql_value, table.columns))}), 256)", text
        )
    return None


def _render_mysql_value(column: Column) -> str:
    # The server prints only six digits of a FLOAT.
    value = f"CAST({quote(column.name)}{' + 0e0' if column.kind is Kind.FLOAT else ''} AS BINARY)"
    return f"IFNULL(SHA2({value}, 256), '')"


def change_addressed(
    database: Database, table: TableInfo, address: Address, rows: Iterable[Batch], change: Assignment | None
) -> int:
    """Update the rows at these addresses, or delete them if there is no `change`. Return their number."""
    name = TableName(database.temporary_schema, "towpath_addresses")
    temp_table = database.open_temp_table(name, table.name, [])
    columns, count = [Column(ROW, Kind.INTEGER), address.column], 0
    temp_table.create([], columns)
    for batch in rows:
        numbers = number_rows(count, len(batch.data)).cast(pa.string())
        count += database.insert(
            name, columns, [pa.record_batch([numbers, batch.data[ADDRESS]], [ROW, ADDRESS])]
        )
    database.prepare_stage(name, [ADDRESS])
    if database.system == "mysql":
        _change_copies(database, table, address, name, change)
    else:
        chosen = f"{address.sql} IN (SELECT {ADDRESS} FROM {name.sql})"
        if _change(database, table, chosen, change) < count and database.has_rows(
            table.name, Condition(chosen)
        ):
            raise refuse_unchanged(table.name, "updated" if change else "deleted")
    temp_table.drop()
    return count


def _change(database: Database, table: TableInfo, chosen: str, change: Assignment | None) -> int:
    target, recorder = table.name.sql, database.recorder
    if change:
        sql = f"UPDATE {database.on_conflict} {target} AS t SET {change.name} = {change.value} WHERE {chosen}"
        return (
            recorder.update(sql, f"FROM {target} AS t WHERE {chosen}") if recorder else database.execute(sql)
        )
    if recorder and recorder.load.key:
        recorder.check_cascades(f"(SELECT * FROM {target} WHERE {chosen}) AS chosen")
    elif recorder and table.cascades_to:
        children = ", ".join(table.cascades_to)
        recorder.load.obstacle = f"Its deletions may have changed rows of {children}, through a foreign key."
    return database.change_rows(f"DELETE FROM {target} WHERE {chosen}", -1)


def _change_copies(
    database: Database, table: TableInfo, address: Address, listed: TableName, change: Assignment | None
) -> None:
    """Change rows in MySQL. Where only some copies of a row change, all are deleted and written again."""
    target, saved = table.name.sql, TableName(listed.schema, "towpath_copies").sql
    names = [column.name for column in table.columns if column.name not in table.computed]

    def join(addresses: str) -> str:
        grouped = f"SELECT {ADDRESS}, count(*) AS towpath_listed FROM {addresses} GROUP BY {ADDRESS}"
        return f"{target} AS t STRAIGHT_JOIN ({grouped}) AS s ON s.{ADDRESS} = {address.sql}"

    copies = f"OVER (PARTITION BY s.{ADDRESS})"
    has_saved = database.execute(
        f"CREATE TEMPORARY TABLE {saved} (PRIMARY KEY ({ADDRESS}, towpath_copy)) ENGINE = InnoDB "
        f"SELECT * FROM (SELECT {quote_all(names)}, s.*, row_number() {copies} AS towpath_copy, "
        f"count(*) {copies} AS towpath_held FROM {join(listed.sql)}) c WHERE towpath_held > towpath_listed"
    )
    if change:
        if has_saved:
            database.execute(f"DELETE t FROM {join(saved)}")
        database.execute(f"UPDATE {join(listed.sql)} SET t.{change.name} = {change.value}")
        database.execute(
            f"UPDATE {saved} SET {change.name} = {change.value} WHERE towpath_copy <= towpath_listed"
        )
    else:
        database.execute(f"DELETE t FROM {join(listed.sql)}")
        database.execute(f"DELETE FROM {saved} WHERE towpath_copy <= towpath_listed")
    database.execute(f"INSERT INTO {target} ({quote_all(names)}) SELECT {quote_all(names)} FROM {saved}")
    database.execute(f"DROP TEMPORARY TABLE {saved}")
