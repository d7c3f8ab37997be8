"""Notices that someone has dropped, emptied or altered a copy, which the source's log cannot tell."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from apps.engine.cdc.positions import Follower, hash_table_options, split_for_queries
from apps.engine.compare.target_rows import match_live
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableName
from apps.engine.definition.copy import CopySpec
from apps.engine.job import Job
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_any

# Each returns a table's schema and name, and then what defines it, in any number of rows.
LIST_DEFINITIONS = {
    "postgresql": """
        SELECT nspname, relname, c.oid, relfilenode,
            ARRAY(SELECT concat_ws(' ', attnum, attname, atttypid, atttypmod) FROM pg_attribute
                  WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
            (SELECT indkey::text FROM pg_index WHERE indrelid = c.oid AND indisprimary)
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname IN ({schemas}) AND relname IN ({names})
    """,
    "mysql": """
        SELECT table_schema, table_name, column_name, column_type, column_key = 'PRI'
        FROM information_schema.columns WHERE table_schema IN ({schemas}) AND table_name IN ({names})
    """,
    "sqlite": "SELECT '', name, sql FROM sqlite_master WHERE '' IN ({schemas}) AND name IN ({names})",
    "duckdb": """
        SELECT * FROM (
            SELECT if(schema_name = 'main', '', schema_name) AS own, table_name, sql FROM duckdb_tables()
            WHERE database_name = current_database()
        ) WHERE own IN ({schemas}) AND table_name IN ({names})
    """,
}


def describe_load(
    copy: CopySpec, job: Job, target: Database, plan: Plan, seq: int, rows: int | None
) -> dict[str, Any]:
    """Return the state of a table that follows the log, after a load that is record `seq` of its stream.

    `rows` is the number of its live rows, unless they are to be counted.
    """
    assert copy.replica and copy.replica.log_state
    name = plan.table.name
    if rows is None:
        live = match_live(plan)
        [(rows,)] = target.query(f"SELECT count(*) FROM {name.sql} WHERE {live.sql}", **live.values)
    return {
        **copy.replica.log_state,
        "options": hash_table_options(copy, job),
        "seq": seq,
        "copy": _hash_definitions(target, [name]).get(name),
        "scope": dict(plan.scope),
        "rows": int(rows),
    }


def find_altered(target: Database, tables: Sequence[Follower]) -> list[Follower]:
    """Return the tables whose copies were dropped or altered since their last load."""
    found = _hash_definitions(target, [table.target for table in tables])
    return [table for table in tables if found.get(table.target) != table.state["copy"]]


def find_emptied(target: Database, tables: Sequence[Follower]) -> list[Follower]:
    """Return the tables whose copies have lost all their rows. Each copy must exist."""
    emptied = []
    for some in split_for_queries([table for table in tables if table.state["rows"]]):
        probes, values = [], dict[str, str]()
        for place, table in enumerate(some):
            rows = match_any({name: [one] for name, one in table.state["scope"].items()}, f"scope{place}_")
            probes.append(f"EXISTS (SELECT 1 FROM {table.target.sql} WHERE {rows.sql})")
            values |= rows.values
        [found] = target.query(f"SELECT {', '.join(probes)}", **values)
        emptied += [table for table, has_rows in zip(some, found, strict=True) if not int(has_rows)]
    return emptied


def _hash_definitions(target: Database, tables: Sequence[TableName]) -> dict[TableName, str]:
    found = defaultdict(set)
    for some in split_for_queries(tables):
        schemas = {f"schema{place}": one for place, one in enumerate({table.schema for table in some})}
        names = {f"name{place}": table.name for place, table in enumerate(some)}
        sql = LIST_DEFINITIONS[target.system].format(
            schemas=", ".join(f":{key}" for key in schemas), names=", ".join(f":{key}" for key in names)
        )
        for schema, name, *definition in target.query(sql, **schemas, **names):
            found[TableName(schema, name)].add(repr(definition))
    return {name: sha256(repr(sorted(parts)).encode()).hexdigest()[:16] for name, parts in found.items()}
