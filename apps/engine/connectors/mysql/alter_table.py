"""Alters a table in one statement, from a second session, since DDL would commit the load."""

import re
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.mysql import catalog
from apps.engine.connectors.mysql.alter_column import redefine
from apps.engine.connectors.mysql.session import backquote
from apps.engine.connectors.mysql.types import ROW_ID, ROW_ID_KEY
from apps.engine.connectors.tables import Alteration, TableInfo, quote_all
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.mysql.database import MySQL

HAS_ROW_ID = (
    f"SELECT 1 FROM information_schema.columns WHERE {catalog.THE_TABLE} AND column_name = '{ROW_ID}'"
)
# In MariaDB, JSON is text with this check.
_JSON_CHECK = re.compile(r" CHECK \(json_valid\(.*\)\)$")


def alter_table(database: "MySQL", table: TableInfo, alteration: Alteration) -> None:
    session = database.side_session
    actions = _render_columns(database, table, alteration)
    if alteration.key is not None and table.key:
        actions.append("DROP PRIMARY KEY")
    if alteration.key:
        if session.query(HAS_ROW_ID, schema=table.name.schema, name=table.name.name):
            actions.append(f"DROP COLUMN {ROW_ID}")
        actions.append(session.from_standard(f"ADD PRIMARY KEY ({quote_all(alteration.key)})", {}))
    sql = f"ALTER TABLE {session.from_standard(table.name.sql, {})} {', '.join(actions)}"
    # While it waits for the table, everyone else waits behind it.
    session.query("SET SESSION lock_wait_timeout = 10")
    try:
        session.send_own(sql.encode())
    except StepError as error:
        if error.code != "needs_primary_key":
            raise
        session.send_own(f"{sql}, ADD COLUMN {ROW_ID_KEY} INVISIBLE".encode())


def _render_columns(database: "MySQL", table: TableInfo, alteration: Alteration) -> list[str]:
    session, actions = database.side_session, []
    charset, tag = catalog.choose_charset(session, table.name), session.render_literal(database.tag)
    for column in alteration.added:
        rendered = column.native_type + (charset if column.kind is Kind.TEXT else "")
        actions.append(f"ADD COLUMN {backquote(column.name)} {rendered} COMMENT {tag}")
    retyped = {
        column.name: column for column in (*_fit_key(database, table, alteration), *alteration.retyped)
    }
    for old in table.columns:
        if old.name not in retyped and old.name not in alteration.nullable:
            continue
        new_type, attributes = redefine(session, table.name, old, retyped.get(old.name, old))
        if old.name in alteration.nullable:
            attributes = attributes.removeprefix(" NOT NULL")
        if old.name in retyped:
            attributes = _JSON_CHECK.sub("", attributes)
        actions.append(f"MODIFY {backquote(old.name)} {new_type}{attributes}")
    return actions


def _fit_key(database: "MySQL", table: TableInfo, alteration: Alteration) -> list[Column]:
    """Return the key's columns that are too long to index, with a length. A longer value is an error."""
    key = table.key if alteration.key is None else alteration.key
    retyped = {column.name: column for column in alteration.retyped}
    if alteration.key is None and retyped.keys().isdisjoint(key):
        return []
    columns = [retyped.get(one.name, one) for one in table.columns if one.name in key]
    fitted = database.choose_types([replace(column, length=None) for column in columns], key)
    return [
        new
        for old, new in zip(columns, fitted, strict=True)
        if old.kind in (Kind.TEXT, Kind.BINARY, Kind.JSON) and (old.length or inf) > (new.length or inf)
    ]
