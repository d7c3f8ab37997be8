"""Runs a tenant's statements, and keeps their row counts, notices and first row."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg.errors import Diagnostic
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.types.string import TextLoader

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql.types import KINDS
from apps.engine.connectors.sql.statements import Statement, find_dates
from apps.engine.endpoints import scrub
from apps.engine.outputs import to_value
from apps.engine.values.casts import cast

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

MAX_NOTICES = 5_000
NOTICE_CHARACTERS = 2_000
# The server reports CREATE TABLE AS as SELECT.
CHANGING_COMMANDS = ("INSERT", "UPDATE", "DELETE", "MERGE", "SELECT", "COPY")


def run(database: "PostgreSQL", statement: Statement, parameters: Mapping[str, Any]) -> int:
    text = statement.text
    sql, values = database.number_parameters(text, adapt_dates(database, text, parameters))
    with database.calling() as connection, logging_notices(database, connection):
        cursor = connection.cursor()
        if statement.only_reads or ("RETURNING" in statement.words and statement.verb in CHANGING_COMMANDS):
            # Streamed, since the rows may not fit in memory.
            returned = sum(1 for _ in cursor.stream(sql, values, binary=True))
            database.end_stream()
            return 0 if statement.only_reads else returned
        with database.autocommit(statement):
            # Asking for binary results makes the server refuse a second statement hidden in this one.
            cursor.execute(sql, values, binary=True)
        return max(cursor.rowcount, 0) if (cursor.statusmessage or "").startswith(CHANGING_COMMANDS) else 0


def fetch_first_row(
    database: "PostgreSQL", statement: Statement, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    text = statement.text
    sql, values = database.number_parameters(text, adapt_dates(database, text, parameters))
    with database.calling() as connection, logging_notices(database, connection):
        cursor = open_text_cursor(connection)
        if statement.only_reads:
            first: dict[str, Any] = {}
            for row in cursor.stream(sql, values):
                first = first or name_row(cursor, row)
            database.end_stream()
            return first
        with database.autocommit(statement, in_pipeline=True):
            # In a pipeline the server refuses a second statement hidden in this one.
            cursor.execute(sql, values)
        return name_row(cursor, cursor.fetchall()[0]) if cursor.description else {}


def adapt_dates(database: "PostgreSQL", sql: str, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Pass dates as text if the server accepts the statement only so, as when a procedure takes text."""
    dated = {token[0][1:] for token, is_text in find_dates(sql, database.dialect, parameters) if not is_text}
    if not dated or _is_accepted(database, sql, parameters):
        return parameters
    texts = {name: str(value) if name in dated else value for name, value in parameters.items()}
    return texts if _is_accepted(database, sql, texts) else parameters


def _is_accepted(database: "PostgreSQL", sql: str, parameters: Mapping[str, Any]) -> bool:
    """Return whether the server can resolve the statement's names and types. Nothing is run."""
    quoted = database.quote_parameters(sql, parameters).encode()
    with database.calling() as connection:
        is_idle = connection.info.transaction_status == TransactionStatus.IDLE
        connection.execute("BEGIN" if is_idle else "SAVEPOINT towpath")
        status = connection.pgconn.prepare(b"", quoted).status
        connection.execute("ROLLBACK" if is_idle else "ROLLBACK TO towpath; RELEASE towpath")
        database.monitor.check()
        return status == ExecStatus.COMMAND_OK


@contextmanager
def logging_notices(database: "PostgreSQL", connection: psycopg.Connection[Any]) -> Iterator[None]:
    def log(notice: Diagnostic) -> None:
        database.notices += 1
        if database.notices <= MAX_NOTICES:
            text = scrub(f"{notice.severity}: {notice.message_primary}", [database.endpoint])
            level = logging.WARNING if notice.severity_nonlocalized == "WARNING" else logging.INFO
            database.monitor.log(text[:NOTICE_CHARACTERS], level)
        elif database.notices == MAX_NOTICES + 1:
            database.monitor.log(f"Notices after the first {MAX_NOTICES:,} are left out.")

    connection.add_notice_handler(log)
    try:
        yield
    finally:
        connection.remove_notice_handler(log)


def open_text_cursor(connection: psycopg.Connection[Any]) -> psycopg.Cursor[Any]:
    """Return a cursor whose rows are the server's own text, which unlike Python's types holds every value."""
    cursor = connection.cursor()
    for known in psycopg.postgres.types:
        for oid in (known.oid, known.array_oid):
            cursor.adapters.register_loader(oid, TextLoader)
    return cursor


def name_row(cursor: psycopg.Cursor[Any], row: tuple[str | None, ...]) -> dict[str, Any]:
    named = {}
    for field, text in zip(cursor.description or (), row, strict=True):
        known = psycopg.postgres.types.get(field.type_code)
        kind = KINDS.get(known.regtype, Kind.OTHER) if known and known.oid == field.type_code else Kind.OTHER
        value = text
        if text and kind is Kind.TIMESTAMPTZ:
            # The session formats it in its own zone.
            value = cast(pa.array([text]), Column(""), Column("", kind)).values[0].as_py() or text
        named[field.name] = to_value(value, kind)
    return named
