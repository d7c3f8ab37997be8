"""Describes tables as far as reading their changes needs, in a few statements for any number of them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from apps.engine.cdc.log import LoggedTable
from apps.engine.cdc.mysql.keys import choose_decoder
from apps.engine.cdc.mysql.server import Server
from apps.engine.connectors.mysql.types import ROW_ID
from apps.engine.connectors.tables import TableName

# Other engines hold their rows elsewhere, or lose them when the server restarts.
LOGGED_ENGINES = ("innodb", "myisam", "aria", "rocksdb", "archive")
VERSIONED = "SYSTEM VERSIONED"
COLUMNS = """
    lower(column_name), column_name, ordinal_position, column_type, character_set_name, generation_expression
"""


@dataclass(frozen=True)
class LoggedColumn:
    name: str
    place: int  # in a row, from 0
    native_type: str
    charset: str
    expression: str


@dataclass
class Definition:
    sort: str
    engine: str
    # It shows that a table was made again by a session that logs nothing, as when a dump is loaded.
    created_at: str
    columns: dict[str, LoggedColumn] = field(default_factory=dict)  # by their names in lower case
    primary_key: list[str] = field(default_factory=list)

    @property
    def key(self) -> list[LoggedColumn]:
        """The primary key, if the log gives its values."""
        # A versioned table has hidden columns in its key, and may have them between the others.
        if self.sort == VERSIONED or not self.columns.keys() - {ROW_ID} >= set(self.primary_key):
            return []
        key = [self.columns[name] for name in self.primary_key]
        is_known = all(choose_decoder(column.native_type, column.charset) for column in key)
        return key if is_known and not any(column.expression for column in key) else []

    def describe(self, unlogged: str) -> LoggedTable:
        """`unlogged` is text that changes whenever the server applies changes without logging them."""
        obstacle = ""
        if self.sort not in ("BASE TABLE", VERSIONED):
            obstacle = f"it is a {self.sort.lower()}"
        elif self.engine.lower() not in LOGGED_ENGINES:
            obstacle = f"the binary log does not show all changes to a {self.engine} table"
        columns = sorted((column.place, *vars(column).values()) for column in self.columns.values())
        shape = repr((self.sort, self.engine, self.created_at, columns, self.primary_key, unlogged))
        return LoggedTable(sha256(shape.encode()).hexdigest()[:32], [one.name for one in self.key], obstacle)


def read_definitions(server: Server, tables: Collection[TableName]) -> dict[TableName, Definition]:
    """Return those of the tables that the user can see, by their folded names."""
    found = {
        table: Definition(sort, engine, created_at)
        for table, (sort, engine, created_at) in select(
            server, tables, "tables", "table_type, engine, create_time"
        )
    }
    for table, (lowered, name, position, *details) in select(server, tables, "columns", COLUMNS):
        if table in found:
            found[table].columns[lowered] = LoggedColumn(name, int(position) - 1, *details)
    keys = select(server, tables, "statistics", "seq_in_index, lower(column_name)", "index_name = 'PRIMARY'")
    for table, (_, name) in sorted(keys, key=lambda row: int(row[1][0])):
        if table in found:
            found[table].primary_key.append(name)
    return found


def find_merged(server: Server, definitions: Mapping[TableName, Definition]) -> set[TableName]:
    """Return the tables that may be part of a MERGE table, whose name the log gives in place of theirs."""
    parts = {table for table, definition in definitions.items() if definition.engine.lower() == "myisam"}
    sql = "SELECT 1 FROM information_schema.tables WHERE engine = 'MRG_MyISAM' AND table_schema = {} LIMIT 1"
    session, schemas = server.session, {table.schema for table in parts}
    merging = {
        one for one in schemas if session.send(sql.format(session.render_literal(one)).encode()).rowcount
    }
    return {table for table in parts if table.schema in merging}


def select(
    server: Server, tables: Collection[TableName], view: str, columns: str, condition: str = "TRUE"
) -> Iterator[tuple[TableName, list[str]]]:
    """Yield the rows of an information_schema view that are about these tables, as text."""
    session, wanted = server.session, {server.fold_table(table.schema, table.name) for table in tables}
    names: dict[str, list[str]] = {}
    for table in tables:
        names.setdefault(table.schema, []).append(session.render_literal(table.name))
    # Unless it is given one database, MariaDB looks through them all.
    parts = [
        f"SELECT table_schema, table_name, {columns} FROM information_schema.{view} WHERE {condition} "
        f"AND table_schema = {session.render_literal(schema)} AND table_name IN ({', '.join(listed)})"
        for schema, listed in names.items()
    ]
    for row in session.send(" UNION ALL ".join(parts).encode()).fetchall() if parts else ():
        schema, name, *details = map(_to_text, row)
        if (table := server.fold_table(schema, name)) in wanted:
            yield table, details


def _to_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
