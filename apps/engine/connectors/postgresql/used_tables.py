"""Checks the tables that a read has used against its snapshot.

TRUNCATE, a rewrite and a swap by renaming are not MVCC-safe. A snapshot from before one of them finds the
table empty, which a comparison would take for deleted rows. Once the read has its lock, none can happen.
"""

from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.postgresql.policies import USED
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.errors import SourceMoved

# The catalog's tables are read in the snapshot, and its functions see the present. A dropped column matters
# too, since a reader refers to columns by their place.
LIST_USED = Prepared(f"""
    SELECT used::bigint, relrowsecurity,
    CASE WHEN now.type = 'table' AND relpersistence IS DISTINCT FROM 't' AND (
        relfilenode IS DISTINCT FROM coalesce(pg_relation_filenode(used), 0)
        OR now.identity <> relnamespace::regnamespace || '.' || quote_ident(relname)
        OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = used AND attnum > 0 AND NOT attisdropped
                   AND has_column_privilege(used, attnum, 'SELECT') IS NULL)
    ) THEN now.identity END
    FROM unnest(ARRAY({USED} AND relation >= 16384)) used
    LEFT JOIN LATERAL (SELECT * FROM pg_class WHERE oid = used OFFSET 0) c ON true
    LEFT JOIN LATERAL (
        SELECT (pg_identify_object('pg_class'::regclass, used, 0)).*
        WHERE pg_table_is_visible(used) IS NOT NULL
    ) now ON true
""")


def check_used(database: SqlSource) -> set[int]:
    """Raise SourceMoved if a table is not as the snapshot has it. Return those with row-level security."""
    rows = database.query(LIST_USED)
    if moved := [name for _, _, name in rows if name]:
        raise SourceMoved(min(moved))
    return {oid for oid, is_secured, _ in rows if is_secured}
