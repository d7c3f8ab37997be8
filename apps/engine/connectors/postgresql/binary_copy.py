"""Passes rows from one PostgreSQL table to another as the bytes of a binary COPY."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from apps.engine.columns import Column
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.postgresql import types
from apps.engine.connectors.postgresql.reader import HEADER, CopyReader, HashRow, copy_out
from apps.engine.connectors.tables import TableName, quote_all

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

TRAILER = b"\xff\xff"
# Less than a socket holds, so that both servers stay busy although one thread serves them in turn.
CHUNK_BYTES = 128 * 1024
# A refusal arrives only at the end of a statement, so the first is short, and each is twice the last.
FIRST_ROUND_CHUNKS, MAX_ROUND_CHUNKS = 2, 256
# Their bytes mean the same in every database. Those of money depend on the locale, and those of composites,
# of the reg* types and of arrays of a database's own types hold OIDs.
PORTABLE = frozenset(types.KINDS) | {"time with time zone", "inet", "cidr", "macaddr", "bit", "bit varying"}


def can_relay(
    reader: CopyReader, names: Sequence[str], target: "PostgreSQL", columns: Sequence[Column]
) -> bool:
    given = [reader.columns[reader.places[name]].native_type for name in names]
    if reader.sift or given != [column.native_type for column in columns]:
        return False
    (version, encoding), (other_version, other_encoding) = map(_read_build, (reader.database, target))
    # Version 17 took two ordinary intervals to stand for infinity.
    portable = PORTABLE | {"interval"} if version == other_version else PORTABLE
    bare = {types.strip_sizes(native).removesuffix("[]") for native in given}
    return encoding == other_encoding and bare <= portable


def _read_build(database: "PostgreSQL") -> tuple[int, str | None]:
    with database.calling() as connection:
        return connection.info.server_version // 10_000, connection.info.parameter_status("server_encoding")


def relay(
    reader: CopyReader,
    names: Sequence[str],
    target: "PostgreSQL",
    table: TableName,
    columns: Sequence[Column],
    count: Callable[[int, int], None],
    hashed_from: int | None,
) -> int:
    source = reader.database
    statement = (
        f"COPY {table.sql} ({quote_all(column.name for column in columns)}) FROM STDIN (FORMAT binary)"
    )
    source.execute("SAVEPOINT towpath_relay")
    try:
        with closing(_read_rows(reader, names, count, _choose_hash(hashed_from))) as chunks:
            added = _write_rows(target, statement, chunks)
    except RowRefused:
        # Cancelling the read has aborted the source's transaction. This restores it, and keeps its snapshot.
        source.execute("ROLLBACK TO SAVEPOINT towpath_relay")
        raise
    reader.finish()
    return added


def _choose_hash(hashed_from: int | None) -> HashRow | None:
    if hashed_from is None:
        return None

    def hash_rest(row: Any) -> int:
        # A row starts with its number of values, and each value with its length, which is -1 for NULL.
        at = 2
        for _ in range(hashed_from):
            at += 4 + max(int.from_bytes(row[at : at + 4], signed=True), 0)
        return xxh3_64_intdigest(row[at:])

    return hash_rest if hashed_from else xxh3_64_intdigest


def _read_rows(
    reader: CopyReader, names: Sequence[str], count: Callable[[int, int], None], hash_row: HashRow | None
) -> Generator[memoryview, None, None]:
    statement = f"COPY ({reader.render_select(names)}) TO STDOUT (FORMAT binary)"
    with closing(copy_out(reader.database, statement, CHUNK_BYTES, hash_row=hash_row)) as chunks:
        for number, (data, messages, hash_sum, is_last) in enumerate(chunks):
            rows = memoryview(data)[0 if number else len(HEADER) : -len(TRAILER) if is_last else None]
            count(messages - is_last, hash_sum)
            yield rows


def _write_rows(target: "PostgreSQL", statement: str, chunks: Iterator[memoryview]) -> int:
    added, size = 0, FIRST_ROUND_CHUNKS
    for first in chunks:
        with target.calling() as connection:
            cursor = connection.cursor()
            with cursor.copy(statement.encode()) as copy:
                copy.write(HEADER)
                for chunk in chain([first], islice(chunks, size - 1)):
                    copy.write(chunk)
                copy.write(TRAILER)
        added += cursor.rowcount
        size = min(2 * size, MAX_ROUND_CHUNKS)
    return added
