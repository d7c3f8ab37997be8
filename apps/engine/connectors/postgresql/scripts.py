"""What a tenant's statement says besides its count: notices, and a first row."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg.errors import Diagnostic
from psycopg.types.string import TextLoader

from apps.engine.columns import Column, Kind
from apps.engine.connectors.postgresql.types import KINDS
from apps.engine.endpoints import scrub
from apps.engine.outputs import to_value
from apps.engine.values.casts import cast

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

MAX_NOTICES = 5_000
NOTICE_CHARACTERS = 2_000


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
    """Its rows are the server's own text, which unlike Python's types holds every value."""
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
            # The session spells it in its own zone.
            value = cast(pa.array([text]), Column(""), Column("", kind)).values[0].as_py() or text
        named[field.name] = to_value(value, kind)
    return named
