"""Tells from the transaction ids in a table's rows whether any has been written since a load."""

from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import Condition, TableName

# A trigger may store other values than it was sent. A view or a foreign table has no transaction ids.
STORES_AS_SENT = """
    SELECT 1 FROM pg_class c
    WHERE oid = CAST(CAST(:name AS text) AS regclass) AND has_table_privilege(oid, 'SELECT') AND NOT EXISTS (
        SELECT FROM pg_class part
        WHERE part.oid IN (SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT c.oid) AND (
            relkind NOT IN ('r', 'p')
            OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = part.oid AND NOT tgisinternal)
        )
    )
"""
# Renaming columns, or dropping one and adding it again, changes values and writes no row.
HASH_COLUMNS = """
    SELECT md5(array_agg(attname ORDER BY attnum)::text) FROM pg_attribute
    WHERE attrelid = CAST(CAST(:name AS text) AS regclass)
"""


def stores_as_sent(database: Database, table: TableName) -> bool:
    """Return whether rows that were just copied into a table can be read back unchanged."""
    return bool(database.query(STORES_AS_SENT, name=table.sql))


def find_writer(database: Database, table: TableName, rows: Condition) -> str | None:
    """Return the id of the transaction that wrote one of the rows, with a hash of the table's columns."""
    found = database.query(f"SELECT xmin::text FROM {table.sql} WHERE {rows.sql} LIMIT 1", **rows.values)
    return f"{found[0][0]} {_hash_columns(database, table)}" if found else None


def is_untouched(database: Database, table: TableName, rows: Condition, writer: str, count: int) -> bool:
    """Return whether there are `count` rows, and all are as `find_writer` found them."""
    transaction, _, columns = writer.partition(" ")
    [found] = database.query(
        f"SELECT count(*), count(*) FILTER (WHERE xmin = CAST(CAST(:writer AS text) AS xid)) "
        f"FROM {table.sql} WHERE {rows.sql}",
        writer=transaction,
        **rows.values,
    )
    return tuple(found) == (count, count) and columns == _hash_columns(database, table)


def _hash_columns(database: Database, table: TableName) -> str:
    return str(database.query(HASH_COLUMNS, name=table.sql)[0][0])
