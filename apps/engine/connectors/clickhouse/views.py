"""Finds what a plain view reads without FINAL, which the keyword on the view itself does not reach."""

import re
from collections.abc import Iterator

from apps.engine.connectors.clickhouse.session import Session
from apps.engine.connectors.database import TableName
from apps.engine.connectors.sql.sql_lineage import list_names
from apps.engine.errors import StepError

FIND_VIEW = (
    "SELECT as_select FROM system.tables WHERE database = :schema AND name = :name AND engine = 'View'"
)
# The server keeps a view's query in one spelling, with each table's database.
_NAME = r"(?:\w+|`[^`]*`)"
_WITH_FINAL = re.compile(rf"{_NAME}\.{_NAME}(?: AS {_NAME})? FINAL\b")
_OTHER_TABLES = re.compile(r"\b(?:merge|remote|remoteSecure|cluster|clusterAllReplicas)\(")


def takes_final(session: Session, name: TableName) -> bool:
    """Only the server knows what stands behind a materialized view or a Distributed table."""
    try:
        session.query(f"SELECT 1 FROM {name.sql} FINAL LIMIT 1")
    except StepError as error:
        if error.code != "illegal_final":
            raise
        return False
    return True


def find_unfolded(session: Session, view: TableName) -> Iterator[str]:
    """The tables behind a view that may hold old versions of rows. Nothing for any other table."""
    for (sql,) in session.query(FIND_VIEW, schema=view.schema, name=view.name):
        if function := _OTHER_TABLES.search(sql):
            yield f"the tables of {function[0]})"
        plain = list_names(_WITH_FINAL.sub("folded", sql), "clickhouse")
        for text in list_names(sql, "clickhouse"):
            if not (name := TableName.parse(text)).schema:
                continue
            if session.query(FIND_VIEW, schema=name.schema, name=name.name):
                yield from find_unfolded(session, name)
            elif text in plain and _may_fold(session, name):
                yield str(name)


def _may_fold(session: Session, name: TableName) -> bool:
    try:
        return takes_final(session, name)
    except StepError as error:
        # ARRAY JOIN names a column where a table would stand. A view may read with its definer's rights.
        if error.code not in ("unknown_database", "unknown_table", "access_denied"):
            raise
        return error.code == "access_denied"
