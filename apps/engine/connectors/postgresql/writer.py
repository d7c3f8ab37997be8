"""Writes rows with COPY, in its text format, which the server reads faster than CSV."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from apps.engine.columns import Column
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.tables import TableName, quote_all
from apps.engine.values.arrays import join, read_bytes

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

# The backslash comes first, since the others bring more of them.
ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
UNQUOTED = csv.WriteOptions(include_header=False, batch_size=8192, delimiter="\t", quoting_style="none")
# So many rows are sent ahead, for the server to work on while the rest of the first batch is formatted.
HEAD_ROWS = 4_000
# Recovers from the last row, if that was refused, and keeps this one.
OFFER = "ROLLBACK TO SAVEPOINT towpath; {}; RELEASE SAVEPOINT towpath; SAVEPOINT towpath"

_LINE = re.compile(r"^COPY .*?, line (\d+)", re.MULTILINE)
_KEY = re.compile(r'Key \("?(.*?)"?\)=\((.*)\) ', re.DOTALL)


def copy_in(
    database: "PostgreSQL", table: TableName, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]
) -> int:
    names = [column.name for column in columns]
    first, place = None, None
    try:
        with database.calling() as connection:
            cursor = connection.cursor()
            try:
                with cursor.copy(f"COPY {table.sql} ({quote_all(names)}) FROM STDIN".encode()) as copy:
                    for batch in batches:
                        parts = [batch] if first is not None else [batch[:HEAD_ROWS], batch[HEAD_ROWS:]]
                        first = batch if first is None else first
                        for part in filter(len, parts):
                            copy.write(format_rows(part))
            except psycopg.Error as error:
                place = _find_bad_row(error, names, first)
                raise
            return cursor.rowcount
    except RowRefused as refusal:
        refusal.place = place
        raise


def insert_each(
    database: "PostgreSQL", table: TableName, columns: Sequence[Column], rows: pa.RecordBatch
) -> list[int | RowRefused]:
    """Offer each row in one round trip. With a savepoint and a COPY of its own, it would take five."""
    names = quote_all(column.name for column in columns)
    insert = f"INSERT INTO {table.sql} ({names}) {database.insert_override} VALUES"
    literals = [_render_literals(values) for values in rows.columns]
    outcomes: list[int | RowRefused] = []
    # The savepoint is there before a row is sent. The server runs no part of a text that it cannot encode.
    database.execute("SAVEPOINT towpath")
    for row in pc.binary_join_element_wise(*literals, ", ").to_pylist():
        try:
            with database.calling() as connection:
                cursor = connection.execute(OFFER.format(f"{insert} ({row})").encode())
                cursor.nextset()
                outcomes.append(cursor.rowcount)
        except RowRefused as refusal:
            outcomes.append(refusal)
    database.roll_back_savepoint()
    return outcomes


def _render_literals(values: pa.StringArray) -> pa.StringArray:
    """An E string means the same whatever standard_conforming_strings is."""
    escaped = pc.replace_substring(pc.replace_substring(values, "\\", "\\\\"), "'", "''")
    return join("E'", escaped, "'").fill_null("NULL")


def format_rows(batch: pa.RecordBatch) -> memoryview:
    fields = [_escape(values) for values in batch.columns]
    text = pa.BufferOutputStream()
    try:
        csv.write_csv(pa.record_batch(fields, batch.schema.names), text, UNQUOTED)
        return memoryview(text.getvalue()).cast("B")
    except pa.ArrowInvalid:
        # A value holds a double quote. Joining takes three times as long.
        fields[-1] = pc.binary_join_element_wise(fields[-1], "\n", "")
        return read_bytes(pc.binary_join_element_wise(*fields, "\t"))


def _escape(values: pa.StringArray) -> pa.StringArray:
    held = bytes(read_bytes(values))
    for character, escape in ESCAPES.items():
        if ord(character) in held:
            values = pc.replace_substring(values, character, escape)
    return values.fill_null(r"\N") if values.null_count else values


def _find_bad_row(error: psycopg.Error, names: Sequence[str], first: pa.RecordBatch | None) -> int | None:
    if found := _LINE.search(error.diag.context or ""):
        return int(found[1]) - 1
    # Foreign keys are checked after the last line, so their error gives only a value.
    key = _KEY.match(error.diag.message_detail or "")
    if key and key[1] in names and first is not None:
        place: int = pc.index(first.column(names.index(key[1])), key[2]).as_py()
        return place if place >= 0 else None
    return None
