"""Finds what a plain view reads without FINAL, which the keyword on the view itself does not reach."""

import re
from collections.abc import Iterator

from apps.engine.connectors.clickhouse.session import CLICKHOUSE, Session
from apps.engine.connectors.clickhouse.staging import quote_table
from apps.engine.connectors.sql.sql_lineage import list_possible_tables
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

FIND_VIEW = (
    "SELECT as_select FROM system.tables WHERE database = :schema AND name = :name AND engine = 'View'"
)
# The server stores a view's query in one format, with each table's database.
_NAME = r"(?:\w+|`(?:[^`\\]|\\.)*`)"
_STRING = re.compile(rf"({_NAME})|'(?:[^'\\]|\\.)*'")
_IN_TABLE = re.compile(rf"\bIN \(({_NAME}\.{_NAME})\)")
_WITH_FINAL = re.compile(rf"{_NAME}\.{_NAME}(?: AS {_NAME})? FINAL\b")
_OTHER_TABLES = re.compile(r"\b(?:merge|remote|remoteSecure|cluster|clusterAllReplicas|loop)\(")


def takes_final(session: Session, name: TableName) -> bool:
    """Ask the server whether a table takes FINAL, since it may be a materialized view or Distributed."""
    try:
        session.query(f"SELECT 1 FROM {quote_table(name.schema, name.name)} FINAL LIMIT 1")
    except StepError as error:
        if error.code != "illegal_final":
            raise
        return False
    return True


def find_unmerged(session: Session, view: TableName, above: tuple[TableName, ...] = ()) -> Iterator[str]:
    """Yield the tables behind a view that may hold old versions of rows. Yield nothing for a table."""
    for (stored,) in () if view in above else session.query(FIND_VIEW, schema=view.schema, name=view.name):
        sql = _IN_TABLE.sub(r"IN (SELECT * FROM \1)", _STRING.sub(lambda found: found[1] or "''", stored))
        if function := _OTHER_TABLES.search(sql):
            yield f"the tables of {function[0]})"
        without_final = list_possible_tables(_WITH_FINAL.sub("merged", sql), CLICKHOUSE)
        for name in list_possible_tables(sql, CLICKHOUSE):
            # A view with parameters is stored without its database.
            inner = TableName(name.schema or view.schema, name.name)
            if session.query(FIND_VIEW, schema=inner.schema, name=inner.name):
                yield from find_unmerged(session, inner, (*above, view))
            elif name.schema and name in without_final and _may_merge(session, name):
                yield str(name)


def _may_merge(session: Session, name: TableName) -> bool:
    try:
        return takes_final(session, name)
    except StepError as error:
        # The name may be a column's. A view may read a forbidden table with its definer's rights.
        if error.code not in ("unknown_database", "unknown_table", "access_denied"):
            raise
        return error.code == "access_denied"
