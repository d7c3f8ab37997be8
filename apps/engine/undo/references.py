"""Finds the rows that a deletion would reach through a foreign key, and so could not give back."""

from collections import defaultdict

from apps.engine.connectors.database import Database, TableInfo, TableName, quote_all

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
}
COUNT_CHANGED = """
    SELECT sum(pg_stat_get_xact_tuples_deleted(member) + pg_stat_get_xact_tuples_updated(member))
    FROM (SELECT to_regclass(:name) UNION SELECT relid FROM pg_partition_tree(to_regclass(:name))) f(member)
"""


def find_cascade(database: Database, table: TableInfo, doomed: str) -> TableName | None:
    """A table that would change if the rows for which the condition `doomed` holds were deleted."""
    name = table.name.name if database.system == "sqlite" else table.name.sql
    keys = defaultdict(list)
    for schema, child, number, own, other in database.query(LIST_CASCADES[database.system], name=name):
        keys[TableName(schema, child), number].append((own, other))
    for (child, _), pairs in keys.items():
        own = quote_all(own for own, _ in pairs)
        other = quote_all([other for _, other in pairs if other] or table.key)
        spared = f"AND NOT ({doomed})" if child == table.name else ""
        parents = f"SELECT {other} FROM {table.name.sql} WHERE {doomed}"
        if database.query(f"SELECT 1 FROM {child.sql} WHERE ({own}) IN ({parents}) {spared} LIMIT 1"):
            return child
        if database.system == "postgresql" and _reaches_hidden(database, table.name, doomed, child):
            return child
    return None


def _reaches_hidden(database: Database, name: TableName, doomed: str, child: TableName) -> bool:
    """A foreign key also reaches the rows that row-level security hides, so only a trial shows them."""
    if not database.query("SELECT row_security_active(to_regclass(:name))", name=child.sql)[0][0]:
        return False
    [(before,)] = database.query(COUNT_CHANGED, name=child.sql)
    database.execute("SAVEPOINT towpath")
    deleted = database.execute(f"DELETE FROM {name.sql} WHERE {doomed}")
    [(after,)] = database.query(COUNT_CHANGED, name=child.sql)
    database.roll_back_savepoint()
    return bool(after - before > (deleted if child == name else 0))
