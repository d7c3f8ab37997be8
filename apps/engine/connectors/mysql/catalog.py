"""Reads a table's definition from information_schema."""

from apps.engine.connectors.mysql.session import Session
from apps.engine.connectors.mysql.types import ROW_ID, read_type
from apps.engine.connectors.tables import Condition, TableInfo, TableName, quote_all
from apps.engine.errors import StepError

THE_TABLE = "table_schema = :schema AND table_name = :name"
LIST_TABLES = """
    SELECT table_schema, table_name FROM information_schema.tables
    WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')
"""
FIND_TABLE = """
    SELECT table_schema, table_name FROM information_schema.tables
    WHERE table_schema = :schema AND lower(table_name) = lower(:name)
"""
LIST_COLUMNS = f"""
    SELECT column_name, column_type, is_nullable = 'YES',
           coalesce(column_default, 'NULL') <> 'NULL' OR extra LIKE '%auto_increment%',
           coalesce(generation_expression, '') <> '', extra LIKE '%auto_increment%invisible%'
    FROM information_schema.columns WHERE {THE_TABLE} AND column_name <> '{ROW_ID}' ORDER BY ordinal_position
"""
# In MariaDB, JSON is text with a check.
LIST_JSON = """
    SELECT constraint_name FROM information_schema.check_constraints
    WHERE constraint_schema = :schema AND table_name = :name AND check_clause LIKE 'json_valid(%'
"""
LIST_UNIQUE = f"""
    SELECT index_name, column_name FROM information_schema.statistics
    WHERE {THE_TABLE} AND non_unique = 0 AND NOT (column_name <=> '{ROW_ID}')
    ORDER BY index_name, seq_in_index
"""
LIST_REFERRERS = """
    SELECT constraint_schema, table_name, delete_rule IN ('CASCADE', 'SET NULL')
    FROM information_schema.referential_constraints
    WHERE unique_constraint_schema = :schema AND referenced_table_name = :name
"""
LIST_REFERENCED = f"""
    SELECT DISTINCT referenced_table_schema, referenced_table_name FROM information_schema.key_column_usage
    WHERE {THE_TABLE} AND referenced_table_name IS NOT NULL
"""
LIST_OWN_REFERENCES = f"""
    SELECT constraint_name, column_name, referenced_column_name FROM information_schema.key_column_usage
    WHERE {THE_TABLE} AND referenced_table_schema = :schema AND referenced_table_name = :name
"""
FIND_ENGINE = f"""
    SELECT t.engine, e.transactions = 'YES' AND e.savepoints = 'YES'
    FROM information_schema.tables t LEFT JOIN information_schema.engines e ON e.engine = t.engine
    WHERE {THE_TABLE}
"""


def locate(session: Session, table: str) -> TableName:
    """Resolve a table name. An exact match wins, and otherwise letter case is ignored."""
    asked = TableName.parse(table if '"' in table else table.replace("`", '"'))
    asked = TableName(asked.schema or session.endpoint.database, asked.name)
    found = [TableName(*row) for row in session.query(FIND_TABLE, schema=asked.schema, name=asked.name)]
    # The server's comparison also ignores accents.
    alike = [name for name in found if name.name.lower() == asked.name.lower()]
    return asked if asked in alike or not alike else min(alike, key=str)


def inspect(session: Session, name: TableName, *, is_target: bool) -> TableInfo | None:
    which = {"schema": name.schema, "name": name.name}
    if not (columns := session.query(LIST_COLUMNS, **which)):
        return None
    checked = {column for (column,) in session.query(LIST_JSON, **which)} if session.is_mariadb else set()
    # This one opens every table on the server.
    referring = session.query(LIST_REFERRERS, **which) if is_target else []
    children = [(TableName(schema, table), cascades) for schema, table, cascades in referring]
    session.unique_keys = list_unique(session, name)
    key = session.unique_keys.get("PRIMARY", [])
    # A key that the server made up for the table matches no source's rows.
    generated = [column for column, *_, is_generated in columns if is_generated]
    return TableInfo(
        name,
        [
            read_type(column, "json" if column in checked else _text(native), nullable=bool(nullable))
            for column, native, nullable, *_ in columns
        ],
        key=[] if is_target and key == generated else key,
        defaulted=frozenset(column for column, *_, defaulted, _, _ in columns if defaulted),
        computed=frozenset(column for column, *_, computed, _ in columns if computed),
        refers_to_itself=any(child == name for child, _ in children),
        cascades_to=sorted({child.text for child, cascades in children if cascades and child != name}),
    )


def _text(value: str | bytes) -> str:
    """Decode a column's type, which some versions of MySQL return as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def choose_charset(session: Session, name: TableName) -> str:
    """Return what a new text column must say to hold every character, which its table may not."""
    sql = f"SELECT 1 FROM information_schema.tables WHERE {THE_TABLE} AND table_collation LIKE 'utf8mb4%'"
    return "" if session.query(sql, schema=name.schema, name=name.name) else " CHARACTER SET utf8mb4"


def list_unique(session: Session, name: TableName) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for index, column in session.query(LIST_UNIQUE, schema=name.schema, name=name.name):
        keys.setdefault(index, []).append(column)
    return {index: columns for index, columns in keys.items() if all(columns)}


def is_referred_to(session: Session, name: TableName, rows: Condition) -> bool:
    """Return whether any other row of the same table refers to one of these."""
    keys: dict[str, dict[str, str]] = {}
    for key, child, parent in session.query(LIST_OWN_REFERENCES, schema=name.schema, name=name.name):
        keys.setdefault(key, {})[child] = parent
    return any(
        session.query(
            f"SELECT 1 FROM {name.sql} WHERE ({rows.sql}) IS NOT TRUE AND ({quote_all(pairs)}) IN "
            f"(SELECT {quote_all(pairs.values())} FROM {name.sql} WHERE {rows.sql}) LIMIT 1 FOR UPDATE",
            **rows.values,
        )
        for pairs in keys.values()
    )


def check_engine(session: Session, name: TableName) -> None:
    for engine, rolls_back in session.query(FIND_ENGINE, schema=name.schema, name=name.name):
        if engine is None:
            raise StepError("not_transactional", f"{name} is a view. Write to the table behind it.")
        if not rolls_back:
            raise StepError(
                "not_transactional",
                f"{name} uses the {engine} engine, which cannot roll back a failed step, so nothing was "
                f"written. Convert it with ALTER TABLE {name} ENGINE = InnoDB.",
            )
