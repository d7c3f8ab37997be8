"""Finds the rows that a deletion would change through a foreign key, which no undo or log restores."""

from collections import defaultdict
from collections.abc import Container

from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo, TableName, quote_all

LIST_CASCADES = {
    "postgresql": """
        SELECT nspname, relname, k.oid::bigint, own.attname, other.attname
        FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace
        CROSS JOIN unnest(conkey, confkey) pair(mine, theirs)
        JOIN pg_attribute own ON own.attrelid = conrelid AND own.attnum = mine
        JOIN pg_attribute other ON other.attrelid = confrelid AND other.attnum = theirs
        WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd') AND (confrelid = to_regclass(:name)
            OR confrelid IN (SELECT relid FROM pg_partition_tree(to_regclass(:name))))
    """,
    "sqlite": """
        SELECT '', m.name, f.id, f."from", f."to" FROM sqlite_master m, pragma_foreign_key_list(m.name) f
        WHERE m.type = 'table' AND f."table" = :name COLLATE NOCASE
          AND f.on_delete NOT IN ('NO ACTION', 'RESTRICT') ORDER BY f.seq
    """,
    "mysql": """
        SELECT k.table_schema, k.table_name, k.constraint_name, column_name, referenced_column_name
        FROM information_schema.referential_constraints r JOIN information_schema.key_column_usage k
            USING (constraint_schema, constraint_name, table_name)
        WHERE r.unique_constraint_schema = :schema AND r.referenced_table_name = :name
          AND k.referenced_table_name = :name AND delete_rule IN ('CASCADE', 'SET NULL')
    """,
}
COUNT_CHANGED = """
    SELECT sum(pg_stat_get_xact_tuples_deleted(member) + pg_stat_get_xact_tuples_updated(member))
    FROM (SELECT to_regclass(:name) UNION SELECT relid FROM pg_partition_tree(to_regclass(:name))) f(member)
"""


def find_cascade(
    database: Database, table: TableInfo, to_delete: str, among: Container[TableName] | None = None
) -> TableName | None:
    """Return a table that would change if the rows matching the condition `to_delete` were deleted."""
    name = table.name.sql if database.system == "postgresql" else table.name.name
    keys = defaultdict(list)
    found = database.query(LIST_CASCADES[database.system], schema=table.name.schema, name=name)
    for schema, child, number, own, other in found:
        if among is None or TableName(schema, child) in among:
            keys[TableName(schema, child), number].append((own, other))
    for (child, _), pairs in keys.items():
        own = quote_all(own for own, _ in pairs)
        other = quote_all([other for _, other in pairs if other] or table.key)
        exclusion = f"AND NOT ({to_delete})" if child == table.name else ""
        parents = f"SELECT {other} FROM {table.name.sql} WHERE {to_delete}"
        if database.query(f"SELECT 1 FROM {child.sql} WHERE ({own}) IN ({parents}) {exclusion} LIMIT 1"):
            return child
        if database.system == "postgresql" and _reaches_hidden(database, table.name, to_delete, child):
            return child
    return None


def _reaches_hidden(database: Database, name: TableName, to_delete: str, child: TableName) -> bool:
    """Try the deletion and roll it back, since a cascade also reaches rows that row-level security hides."""
    if not database.query("SELECT row_security_active(to_regclass(:name))", name=child.sql)[0][0]:
        return False
    [(before,)] = database.query(COUNT_CHANGED, name=child.sql)
    database.execute("SAVEPOINT towpath")
    deleted = database.execute(f"DELETE FROM {name.sql} WHERE {to_delete}")
    [(after,)] = database.query(COUNT_CHANGED, name=child.sql)
    database.roll_back_savepoint()
    return bool(after - before > (deleted if child == name else 0))
