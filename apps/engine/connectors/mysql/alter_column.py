"""Changes a column's type. That cannot be rolled back, so it is first tried on a copy of the column."""

import re
from collections import deque
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.mysql.catalog import choose_charset
from apps.engine.connectors.mysql.connect import STRICT
from apps.engine.connectors.mysql.reader import RowReader
from apps.engine.connectors.mysql.session import Session, backquote
from apps.engine.connectors.mysql.types import ROW_ID_KEY, read_type
from apps.engine.connectors.sql.alter_column import check_conversion, convert_column, refuse_retyping
from apps.engine.connectors.tables import TableInfo, TableName, quote
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.mysql.database import MySQL

# A type as SHOW CREATE TABLE writes it, with what belongs to it alone.
_TYPE = re.compile(
    r"\w+(?:\((?:'(?:[^'\\]|\\.)*'|[^')])*\))?(?: unsigned| zerofill)*"
    r"(?P<charset>(?: CHARACTER SET \w+)?(?: COLLATE \w+)?)"
)


def retype(database: "MySQL", table: TableInfo, old: Column, new: Column) -> None:
    session, name = database.session, quote(old.name)
    held = session.from_standard(table.name.sql, {})
    database.query("SET SESSION sql_mode = :mode", mode=STRICT)
    # So that no row arrives between the check and the change. After a failure, disconnecting unlocks it.
    database.query(f"LOCK TABLES {table.name.sql} WRITE, {table.name.sql} AS source READ")
    deque(convert_column(database, RowReader(database, held, [old]), new), maxlen=0)

    new_type, attributes = redefine(session, table.name, old, new)
    database.query(
        f"CREATE TEMPORARY TABLE towpath_trial ({ROW_ID_KEY}) "
        f"SELECT {name} AS a, {name} AS b FROM {table.name.sql}"
    )
    try:
        database.query(f"ALTER TABLE towpath_trial MODIFY b {new_type}")
    except StepError as error:
        if error.transient:
            raise
        raise refuse_retyping(new, f"The server would not convert it ({error.code}).") from None
    columns = [read_type("a", old.native_type), read_type("b", new.native_type)]
    check_conversion(database, RowReader(database, "towpath_trial", columns), old, new)

    session.send(f"ALTER TABLE {held} MODIFY {backquote(old.name)} {new_type}{attributes}".encode())
    database.query("UNLOCK TABLES")


def drop_not_null(database: "MySQL", table: TableInfo, column: Column) -> None:
    session = database.session
    own_type, attributes = redefine(session, table.name, column, column)
    # Without the word NULL, a TIMESTAMP column may stay NOT NULL.
    definition = f"{backquote(column.name)} {own_type}{attributes.replace(' NOT NULL', ' NULL', 1)}"
    session.send(f"ALTER TABLE {session.from_standard(table.name.sql, {})} MODIFY {definition}".encode())


def redefine(session: Session, table: TableName, old: Column, new: Column) -> tuple[str, str]:
    """Return the new type, and the rest of the column's definition, which MODIFY would otherwise drop."""
    creation = session.query(f"SHOW CREATE TABLE {table.sql}")[0][1]
    line = creation.partition(f"\n  {backquote(old.name)} ")[2].partition("\n")[0].removesuffix(",")
    if not (found := _TYPE.match(line)):
        raise StepError("not_a_table", f"{table} is not an ordinary table, so its columns cannot be changed.")
    charset = ""
    if new.kind is Kind.TEXT:
        charset = found["charset"] if old.kind is Kind.TEXT else choose_charset(session, table)
    return new.native_type + charset, line[found.end() :]
