"""Runs a tenant's statements."""

import logging
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from apps.engine.columns import Kind
from apps.engine.connectors.mysql.reader import to_text
from apps.engine.connectors.mysql.session import Session
from apps.engine.connectors.mysql.types import read_field
from apps.engine.connectors.mysql.vectors import is_vector
from apps.engine.connectors.sql.statements import Statement
from apps.engine.errors import StepError
from apps.engine.outputs import to_value

CHANGING = ("INSERT", "UPDATE", "DELETE", "REPLACE")
HARMLESS = (*CHANGING, "SELECT", "VALUES", "TABLE", "CALL", "DO", "SHOW", "EXPLAIN", "SIGNAL")
SAVEPOINTS = ("SAVEPOINT", "RELEASE", "ROLLBACK")


def commits(statement: Statement) -> bool:
    """Return whether a statement may commit, as nearly all do except those on rows."""
    words = statement.words
    if statement.text.startswith("/*"):
        return True
    if statement.verb in ("CREATE", "DROP"):
        return "TEMPORARY" not in words[1:4]
    if statement.verb == "SET":
        return not {"AUTOCOMMIT", "PASSWORD", "STATEMENT", "ROLE"}.isdisjoint(words[1:3])
    return statement.verb not in (*HARMLESS, *SAVEPOINTS)


def run(session: Session, statement: Statement, parameters: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """Run a statement, and return the number of rows changed and the first row returned."""
    session.prepare_for_script()
    try:
        return _run(session, statement, parameters)
    except StepError as error:
        if session.in_transaction and session.atomic and not session.roll_back():
            # Trying again by itself would repeat those changes.
            stays = "Its changes to tables that cannot roll back, such as MyISAM's, stay."
            raise StepError(error.code, f"{error.message} {stays}") from None
        raise


def _run(session: Session, statement: Statement, parameters: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    first: dict[str, Any] = {}
    with session.streaming(session.from_tenant(statement.text, parameters)) as cursor:
        rows = 0 if cursor.description else cursor.rowcount
        for row in cursor:
            session.monitor.check()
            first = first or _name_row(cursor._result.fields, row)
            rows += 1
        warned = cursor.warning_count
    for level, _, text in session.query("SHOW WARNINGS LIMIT 10") if warned else ():
        # What is quoted may be a row's value.
        session.monitor.log(f"{level}: {text.partition(chr(39))[0].strip()}", logging.WARNING)
    if session.atomic and not session.in_transaction:
        raise StepError(
            "commits_by_itself",
            "It committed the step's transaction, so the work up to here stays. "
            "Add `transaction: false` to the step.",
        )
    changes = statement.verb in CHANGING or (statement.verb == "CREATE" and "SELECT" in statement.words)
    return rows if changes else 0, first


def _name_row(fields: list[Any], row: tuple[Any, ...]) -> dict[str, Any]:
    named = {}
    for column, value in zip(map(read_field, fields), row, strict=True):
        if isinstance(value, bytes) and column.native_type.startswith("bit"):
            value = int.from_bytes(value)
        if isinstance(value, str) and is_vector(column):
            value = value.encode()  # the driver knows no such type, and takes it for ASCII
        sent = pa.array([str(value) if isinstance(value, int) else value], pa.binary())
        text = to_text(sent, column)[0].as_py()
        named[column.name] = to_value(
            text, Kind.INTEGER if isinstance(value, int) and column.kind is Kind.DECIMAL else column.kind
        )
    return named
