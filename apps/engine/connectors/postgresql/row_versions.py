"""Tells from the transaction ids in a table's rows whether any has been written since a load."""

from apps.engine.connectors.database import Condition, Database, TableName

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


def stores_as_sent(database: Database, table: TableName) -> bool:
    """Return whether rows that were just copied into a table can be read back unchanged."""
    return bool(database.query(STORES_AS_SENT, name=table.sql))


def find_writer(database: Database, table: TableName, rows: Condition) -> str | None:
    """Return the id of the transaction that wrote one of the rows."""
    found = database.query(f"SELECT xmin::text FROM {table.sql} WHERE {rows.sql} LIMIT 1", **rows.values)
    return found[0][0] if found else None


def is_untouched(database: Database, table: TableName, rows: Condition, writer: str, count: int) -> bool:
    """Return whether there are `count` rows, and all were last written by this transaction."""
    [found] = database.query(
        f"SELECT count(*), count(*) FILTER (WHERE xmin = CAST(CAST(:writer AS text) AS xid)) "
        f"FROM {table.sql} WHERE {rows.sql}",
        writer=writer,
        **rows.values,
    )
    return tuple(found) == (count, count)
