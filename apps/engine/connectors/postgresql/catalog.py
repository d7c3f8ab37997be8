"""Reads a table's definition from PostgreSQL's catalog."""

from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.connectors.postgresql.types import read_type
from apps.engine.connectors.tables import TableInfo, TableName
from apps.engine.errors import StepError

FIND_SCHEMA = Prepared("""
    SELECT nspname FROM pg_namespace WHERE lower(nspname) = lower(:schema) ORDER BY nspname <> :schema, 1
""")
# The tables in the schema `asked`, or on the search path if that is empty.
_CANDIDATES = """
    SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
      AND (nspname = {asked} OR {asked} = '' AND nspname = ANY(current_schemas(false)))
"""
_PATH_ORDER = "array_position(current_schemas(false), nspname)"
# This can use an index, which matters among thousands of tables.
FIND_EXACT = Prepared(f"{_CANDIDATES.format(asked=':schema')} AND relname = :name ORDER BY {_PATH_ORDER}")
# It always returns a row, which for a missing table says where it would be created.
FIND_ANY_CASE = Prepared(f"""
    SELECT coalesce(nspname, nullif(asked, ''), current_schema(), 'public'), coalesce(relname, :name)
    FROM coalesce(({FIND_SCHEMA} LIMIT 1), :schema) asked LEFT JOIN LATERAL (
        {_CANDIDATES.format(asked="asked")} AND lower(relname) = lower(:name)
        ORDER BY relname <> :name, relname <> lower(:name), {_PATH_ORDER} LIMIT 1
    ) found ON true
""")
FIND_OID = Prepared("""
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = :schema AND relname = :name
""")
# A domain is followed down to its base type, whose length or scale would otherwise cut values unseen.
LIST_COLUMNS = """
    WITH RECURSIVE layer(number, type, modifier, required, defaulted) AS (
        SELECT attnum, atttypid, atttypmod, attnotnull, atthasdef OR attidentity <> ''
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT number, typbasetype, typtypmod, required OR typnotnull, defaulted OR typdefault IS NOT NULL
        FROM layer JOIN pg_type t ON t.oid = type WHERE typtype = 'd'
    )
    SELECT json_build_array(
        attname, format_type(type, modifier), required, defaulted, attgenerated <> '', attidentity = 'a'
    )
    FROM layer JOIN pg_type t ON t.oid = type AND typtype <> 'd'
    JOIN pg_attribute ON attrelid = c.oid AND attnum = number
    ORDER BY number
"""
LIST_KEY = """
    SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY(conkey)
    WHERE conrelid = c.oid AND contype = 'p' ORDER BY array_position(conkey, attnum)
"""
# Deleting from a table also deletes from its partitions and heirs.
LIST_REFERRERS = """
    WITH RECURSIVE family(member) AS (
        SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member
    )
    SELECT json_build_array(name, itself, cascades) FROM (
        SELECT DISTINCT conrelid::regclass::text, conrelid IN (TABLE family), confdeltype IN ('c', 'n', 'd')
        FROM pg_constraint WHERE contype = 'f' AND confrelid IN (TABLE family)
    ) referrer(name, itself, cascades) ORDER BY name
"""
INSPECT = Prepared(f"""
    SELECT to_json(ARRAY({LIST_COLUMNS})), to_json(ARRAY({LIST_KEY})), to_json(ARRAY({LIST_REFERRERS}))
    FROM ({FIND_OID}) c
""")
LIST_TABLES = """
    SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
      AND nspname <> 'information_schema' AND nspname !~ '^pg_'
      AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
"""
LIST_UNIQUE = """
    SELECT array_agg(attname::text ORDER BY attnum) FROM pg_index
    JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])
    WHERE indrelid = to_regclass(:name) AND indisunique AND indisvalid
      AND indpred IS NULL AND indexprs IS NULL
    GROUP BY indexrelid ORDER BY indexrelid
"""
LIST_REFERENCED = """
    SELECT nspname, relname FROM pg_constraint
    JOIN pg_class c ON c.oid = confrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE contype = 'f' AND conrelid = to_regclass(:name)
"""
# Through to_jsonb, since servers before version 14 have no rngmultitypid.
DESCRIBE_TYPE = """
    SELECT CASE WHEN typtype = 'c' THEN 'composite' WHEN typtype IN ('r', 'm') THEN 'range'
                WHEN typtype = 'd' THEN 'domain'
                WHEN typtype = 'b' AND typcategory <> 'S' AND t.oid >= 16384 THEN 'extension' END,
           name, format_type(part, modifier)
    FROM pg_type t LEFT JOIN LATERAL (
        SELECT 0, '', typbasetype, typtypmod WHERE typtype = 'd'
        UNION ALL SELECT 0, '', rngsubtype, -1 FROM pg_range r
        WHERE t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid')
        UNION ALL SELECT attnum, attname::text, atttypid, atttypmod FROM pg_attribute
        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
    ) parts(place, name, part, modifier) ON true
    WHERE t.oid = (
        SELECT oid FROM pg_type WHERE format_type(oid, NULL) IN (:type, regexp_replace(:type, '[(].*', ''))
        LIMIT 1
    ) ORDER BY place
"""
MAX_NAME_BYTES = 63


def check_length(name: str) -> None:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise StepError(
            "name_too_long",
            f"The name {name} is longer than PostgreSQL's {MAX_NAME_BYTES} bytes. Shorten it.",
        )


def describe_type(database: SqlSource, native: str) -> tuple[str | None, dict[str, str]]:
    """Return a type's family (composite, range, domain or extension), and its inner types by field."""
    rows = database.query(DESCRIBE_TYPE, type=native)
    return rows[0][0] if rows else None, {name: part for _, name, part in rows if part}


def locate(database: SqlSource, table: str) -> TableName:
    """Resolve a table name. An exact match wins, and otherwise letter case is ignored."""
    asked = TableName.parse(table)
    check_length(asked.schema)
    check_length(asked.name)
    names = {"schema": asked.schema, "name": asked.name}
    found = database.query(FIND_EXACT, **names) or database.query(FIND_ANY_CASE, **names)
    return TableName(*found[0])


def inspect(database: SqlSource, name: TableName) -> TableInfo | None:
    if not (found := database.query(INSPECT, schema=name.schema, name=name.name)):
        return None
    [(columns, key, referrers)] = found
    return TableInfo(
        name,
        [read_type(column, native, nullable=not required) for column, native, required, *_ in columns],
        key=key,
        defaulted=frozenset(column for column, *_, defaulted, _, _ in columns if defaulted),
        computed=frozenset(column for column, *_, computed, _ in columns if computed),
        insert_only=frozenset(column for column, *_, identity in columns if identity),
        refers_to_itself=any(itself for _, itself, _ in referrers),
        cascades_to=[table for table, itself, cascades in referrers if cascades and not itself],
    )
