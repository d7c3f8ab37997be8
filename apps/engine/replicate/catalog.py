"""Reads what a database holds, and says which of it a wildcard may take."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.alchemy.source import AlchemySource

# A wildcard takes only a table. A view stands for whatever else gets its rows from elsewhere.
Sort = Literal["table", "view", "partition", "system"]
IsWanted = Callable[[str], bool]

TOWPATH_TABLE = re.compile(r"towpath_(ledger|undo|(undo|stage|token)_[0-9a-f]{32}\w*)", re.IGNORECASE)
MYSQL_SCHEMAS = ("information_schema", "performance_schema", "mysql", "sys")

# Privileges are not tested: a table that the user may not read must fail, and not go missing.
POSTGRESQL = """
    SELECT nspname, relname,
           CASE WHEN nspname = 'information_schema' OR nspname ~ '^(pg_|_timescaledb_)' THEN 'system'
                WHEN c.oid IN (
                    SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'
                ) THEN 'system'
                WHEN relispartition THEN 'partition' WHEN relkind IN ('r', 'p') THEN 'table' ELSE 'view' END
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
"""
POSTGRESQL_PARENTS = """
    SELECT cn.nspname, c.relname, pn.nspname, p.relname FROM pg_inherits
    JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE p.relkind = 'r'
"""
MYSQL = """
    SELECT table_schema, table_name,
           CASE WHEN table_type NOT IN ('BASE TABLE', 'SYSTEM VERSIONED') THEN 'view'
                WHEN upper(engine) IN ('FEDERATED', 'CONNECT', 'SPIDER', 'MRG_MYISAM') THEN 'view'
                ELSE 'table' END
    FROM information_schema.tables WHERE table_schema = :schema
"""
SQLITE = """
    SELECT 'main', name,
           CASE WHEN type = 'shadow' OR name GLOB 'sqlite_*' THEN 'system'
                WHEN type = 'table' THEN 'table' ELSE 'view' END
    FROM pragma_table_list WHERE schema = 'main'
    UNION SELECT 'main', 'sqlite_master', 'system'
"""
# A full-text index is a schema of tables.
DUCKDB = """
    SELECT table_schema, table_name,
           CASE WHEN table_schema GLOB 'fts_main_*' THEN 'system'
                WHEN table_type = 'BASE TABLE' THEN 'table' ELSE 'view' END
    FROM information_schema.tables WHERE table_catalog = current_database()
"""
# Reading some engines, such as Kafka, consumes their rows, so only those that store rows count as tables.
CLICKHOUSE = """
    SELECT database, name,
           CASE WHEN lower(database) IN ('system', 'information_schema') OR startsWith(name, '.inner')
                THEN 'system'
                WHEN endsWith(engine, 'MergeTree')
                     OR engine IN ('Log', 'TinyLog', 'StripeLog', 'Memory', 'Join', 'EmbeddedRocksDB')
                THEN 'table' ELSE 'view' END
    FROM system.tables WHERE NOT is_temporary
"""
QUERIES = {"sqlite": SQLITE, "duckdb": DUCKDB, "clickhouse": CLICKHOUSE}


@dataclass(frozen=True)
class SourceTable:
    schema: str
    name: str
    sort: Sort = "table"
    parents: tuple[tuple[str, str], ...] = ()  # the schema and name of each table that it inherits from

    @property
    def folded(self) -> tuple[str, str]:
        """The schema and name, for comparing without regard to letter case."""
        return self.schema.lower(), self.name.lower()


class Catalog:
    """The tables of one source."""

    def __init__(self, source: Connector) -> None:
        self.source = source
        self.system = source.system if isinstance(source, SqlSource) else ""
        if source.source_key != "table":
            SqlSource.require(source)
        self.own_schema = self._find_own_schema()

    def _find_own_schema(self) -> str:
        if self.system in ("sqlite", "duckdb"):
            return "main"
        if isinstance(self.source, SqlSource):
            return self.source.locate("towpath_no_such_table").schema
        if hasattr(self.source, "find_own_schema"):
            return cast("AlchemySource", self.source).find_own_schema()
        return ""

    def format_name(self, table: SourceTable) -> str:
        """Return a table's name as a copy takes it."""
        is_bare = self.system in ("sqlite", "duckdb", "clickhouse") and table.schema == self.own_schema
        return TableName("" if is_bare else table.schema, table.name).text

    def read(self, is_wanted: IsWanted) -> list[SourceTable]:
        """Return the tables and views of at least the schemas that are wanted."""
        return [
            replace(table, sort="system") if TOWPATH_TABLE.fullmatch(table.name) else table
            for table in self._read(is_wanted)
        ]

    def _read(self, is_wanted: IsWanted) -> Iterable[SourceTable]:
        source = self.source
        if isinstance(source, SqlSource):
            if self.system == "postgresql":
                return _read_postgresql(source.query)
            if self.system == "mysql":
                return _read_mysql(source.query, is_wanted)
            if self.system in QUERIES:
                return (SourceTable(*row) for row in source.query(QUERIES[self.system]))
        elif hasattr(source, "find_own_schema"):
            return _read_alchemy(cast("AlchemySource", source), is_wanted)
        # An added connector does not tell its tables from its views.
        names = map(TableName.parse, source.list_sources())
        return (SourceTable(name.schema or self.own_schema, name.name) for name in names)

    def hides_tables(self, schema: str) -> bool:
        """Return whether MySQL lists only the tables of a database on which the user has a privilege."""
        if self.system != "mysql" or not isinstance(self.source, SqlSource):
            return False
        try:
            self.source.query(f"SELECT 1 FROM {TableName(schema, 'towpath_no_such_table').sql}")
        except StepError as error:
            # Only a user who may read the whole database is told that the table is missing.
            return error.code == "insufficient_privilege"
        return False


def _read_postgresql(query: Callable[..., list[Any]]) -> Iterator[SourceTable]:
    parents: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for schema, name, parent_schema, parent in query(POSTGRESQL_PARENTS):
        parents.setdefault((schema, name), []).append((parent_schema, parent))
    for schema, name, sort in query(POSTGRESQL):
        yield SourceTable(schema, name, sort, tuple(parents.get((schema, name), ())))


def _read_mysql(query: Callable[..., list[Any]], is_wanted: IsWanted) -> Iterator[SourceTable]:
    # The server opens each table that it lists, so the other databases on it are left alone.
    for (schema,) in query("SELECT schema_name FROM information_schema.schemata"):
        for _, name, sort in query(MYSQL, schema=schema) if is_wanted(schema) else ():
            yield SourceTable(schema, name, "system" if schema.lower() in MYSQL_SCHEMAS else sort)


def _read_alchemy(source: "AlchemySource", is_wanted: IsWanted) -> Iterator[SourceTable]:
    if source.dialect_name == "postgresql":
        # This connector cannot read a parent without its children, so they count as its partitions.
        for table in _read_postgresql(source.query):
            yield replace(table, sort="partition", parents=()) if table.parents else table
    elif source.dialect_name in ("mysql", "mariadb"):
        yield from _read_mysql(source.query, is_wanted)
    else:
        for schema, name, is_view in source.reflect_tables(is_wanted):
            yield SourceTable(schema, name, "view" if is_view else "table")
