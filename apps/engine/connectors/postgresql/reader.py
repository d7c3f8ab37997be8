"""Reads a table or a query with COPY."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from selectors import EVENT_READ, PollSelector
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

import pyarrow as pa
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn
from pyarrow import csv

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.base import BATCH_BYTES, number_rows
from apps.engine.connectors.postgresql import key_lookup
from apps.engine.connectors.postgresql.session import READER
from apps.engine.connectors.postgresql.types import plan_conversion
from apps.engine.connectors.reader import ORDERED, SAMPLE_ROWS, CursorReader, RowFilter, Writers
from apps.engine.connectors.sql.ledger import tag
from apps.engine.connectors.sql.pushdown import Syntax, find_bound, render_among
from apps.engine.monitor import Monitor

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL


MOMENT_SECONDS = 0.3
WAIT_SECONDS = 0.1
# A transaction has its now() before it writes, and so before any snapshot lists it. Its lock shows it to all.
LIST_OPEN = """
    SELECT l.pid || ' ' || virtualxid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE locktype = 'virtualxid' AND granted AND virtualxid = virtualtransaction AND pid <> pg_backend_pid()
      AND datname = current_database() AND usesysid IS NOT NULL AND application_name NOT IN (:reader, :own)
    UNION ALL
    SELECT 'prepared' FROM pg_prepared_xacts WHERE database = current_database()
"""
# Of a binary COPY: the signature, no flags and no extension. It comes in the first row's message.
HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
HashRow = Callable[[Any], int]  # is given a message's bytes


class Chunk(NamedTuple):
    data: bytearray
    messages: int  # the server sends one for each row
    hash_sum: int  # of the messages, if it was asked for
    is_last: bool


def copy_out(
    database: "PostgreSQL", statement: str, size: int, *, hash_row: HashRow | None = None
) -> Generator[Chunk, None, None]:
    """Yield whole messages, about `size` bytes at a time. Closing the generator cancels the statement."""
    return database.track(_copy_out(database, statement, size, hash_row))


def _copy_out(
    database: "PostgreSQL", statement: str, size: int, hash_row: HashRow | None
) -> Generator[Chunk, None, None]:
    with database.calling() as connection, ExitStack() as limit, connection.cursor().copy(statement.encode()):
        try:
            yield from _receive(connection.pgconn, database.monitor, size, hash_row)
        except BaseException:
            # On its way out, the driver cancels and then waits for the server's last message.
            limit.enter_context(connection.expecting_answer())
            raise


def _receive(link: PGconn, monitor: Monitor, size: int, hash_row: HashRow | None) -> Iterator[Chunk]:
    """Read from libpq directly, since the driver's own loop takes longer over a row than either server."""
    with PollSelector() as waiter:
        waiter.register(link.socket, EVENT_READ)
        take = link.get_copy_data
        data, messages, hash_sum = bytearray(), 0, 0
        while True:
            length, message = take(1)
            if length > 0:
                if len(data) >= size:
                    yield Chunk(data, messages, hash_sum, is_last=False)
                    data, messages, hash_sum = bytearray(), 0, 0
                if hash_row:
                    hash_sum += hash_row(message if data else bytes(message).removeprefix(HEADER))
                data += message
                messages += 1
            elif length == 0:
                monitor.check()
                waiter.select(WAIT_SECONDS)
                link.consume_input()
            else:
                break
        for result in list(iter(link.get_result, None)):
            if result.status != ExecStatus.COMMAND_OK:
                raise error_from_result(result)
        if messages:
            yield Chunk(data, messages, hash_sum, is_last=True)


class CopyReader(CursorReader):
    def __init__(
        self, database: "PostgreSQL", relation: str, columns: Sequence[Column], key: Sequence[str] = ()
    ) -> None:
        self.database = database
        self.source = f"{relation} AS source({', '.join(f'c{index}' for index in range(len(columns)))})"
        self.condition = "true"
        self.places = {column.name: index for index, column in enumerate(columns)}
        self.columns = columns
        self.names: Sequence[str] = [column.name for column in columns]
        self.key = key
        self.chosen: dict[str, str] = {}  # the SQL for each selected column
        self._needs_index = False

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen, given = {}, []
        for name, target in wanted.items():
            column = self.columns[self.places[name]]
            sql, column = plan_conversion(column, target) or ("{}", column)
            self.chosen[name] = sql.format(self._refer(name))
            given.append(column)
        return given

    def exceeds_digits(self, name: str, whole: int, scale: int) -> bool:
        if self.columns[self.places[name]].kind is not Kind.DECIMAL:
            return False
        value = self._refer(name)
        # NaN counts as larger than any number.
        is_beyond = f"{value} <> round({value}, {scale}) OR abs({value}) >= 1e{whole}"
        sql = f"SELECT 1 FROM {self.source} WHERE ({self.condition}) AND ({is_beyond}) LIMIT 1"
        return bool(self.database.query(sql))

    def batches(self) -> Iterator[Batch]:
        names, values = list(self.chosen), list(self.chosen.values())
        batches = self._read_filtered(names, values, self.sift) if self.sift else self._read(names, values)
        position = 1
        for data in filter(len, batches):
            yield Batch(data, number_rows(position, len(data)))
            position += len(data)
        self.finish()

    def finish(self) -> None:
        self.database.policy_watch.check_run()
        if not self.keeps_snapshot:
            self.database.execute("ROLLBACK")

    def scan(self) -> Iterator[pa.RecordBatch]:
        return self._read(self.names, list(map(self._refer, self.names)))

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        column = self.columns[self.places[name]]
        if column.kind in ORDERED:
            # The type is enough, and a query need not be run to learn it.
            return column, pa.array([ORDERED[column.kind]])
        alias = f"c{self.places[name]}"
        sql = f"SELECT {alias}::text FROM {self.source} WHERE {alias} IS NOT NULL LIMIT {SAMPLE_ROWS}"
        return column, pa.array([text for (text,) in self.database.query(sql)], pa.string())

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        bound = find_bound(self.columns[self.places[name]], kind, lowest)
        if isinstance(bound, datetime | int) and self.columns[self.places[name]].kind is not Kind.FLOAT:
            self.condition = Syntax("timestamp '{}'".format).render_condition(self._refer(name), bound)

    def narrow_to(self, name: str, values: Sequence[int]) -> None:
        self.condition = render_among(self._refer(name), values)

    def narrow_to_keys(self, keys: pa.RecordBatch) -> None:
        names = keys.schema.names
        columns = [self.columns[self.places[name]] for name in names]
        self.condition = key_lookup.render_lookup(self.database, list(map(self._refer, names)), columns, keys)
        self._needs_index = len(keys) > key_lookup.MANY_KEYS

    def watch_writers(self, name: str, claim: UUID) -> Writers:
        database, place = self.database, self.places[name]
        value = f"c{place}"
        if self.columns[place].kind is Kind.BINARY:
            highest = f"'0x' || max(encode({value}, 'hex') COLLATE \"C\")"
        elif self.columns[place].kind in ORDERED:
            highest = f"max({value})::text"
        else:
            # Numbers sort by their length first. Times in unusual formats only hold the floor lower.
            highest = f'(max(ARRAY[lpad(length({value}::text)::text, 9), {value}::text] COLLATE "C"))[2]'
        [(noted,)] = database.query(f"SELECT {highest} FROM {self.source} WHERE {self.condition}")
        database.execute("ROLLBACK")
        deadline = time.monotonic() + MOMENT_SECONDS
        still_open = self._list_open(claim)
        while still_open and time.monotonic() < deadline:
            database.monitor.stopped.wait(0.02)
            still_open &= self._list_open(claim)
        database.begin_reading()
        return Writers(noted, still_open)

    def database_now(self) -> datetime:
        # As JSON it is in ISO 8601 also outside a transaction, where the role's DateStyle holds.
        return datetime.fromisoformat(self.database.query("SELECT to_json(clock_timestamp())")[0][0])

    def _list_open(self, claim: UUID) -> frozenset[str]:
        found = self.database.query(LIST_OPEN, reader=READER, own=tag(claim))
        return frozenset(name for (name,) in found)

    def render_select(self, names: Sequence[str]) -> str:
        return self._render_values(list(map(self._refer, names)))

    def _refer(self, name: str) -> str:
        return f"c{self.places[name]}"

    def _render_values(self, values: Sequence[str]) -> str:
        return f"SELECT {', '.join(values)} FROM {self.source} WHERE {self.condition}"

    def _read_filtered(
        self, names: list[str], values: list[str], sift: RowFilter
    ) -> Iterator[pa.RecordBatch]:
        """Read and filter rows. The filter needs them as `scan` formats them, and converted ones too."""
        plain = list(map(self._refer, self.names))
        read = plain + [value for value in values if value not in plain]
        places = [read.index(value) for value in values]
        for rows in self._read(read, read):
            chosen = sift(rows.select(range(len(plain))).rename_columns(self.names))
            yield rows.select(places).rename_columns(names).filter(chosen)

    def _read(self, names: Sequence[str], values: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if not self.database.in_transaction:
            self.database.begin_reading()
        # Quoting every value keeps a leading U+FEFF from being taken for a byte-order mark.
        statement = f"COPY ({self._render_values(values)}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)"
        if self._needs_index:
            self.database.execute(key_lookup.PREFER_INDEX)
        with closing(copy_out(self.database, statement, BATCH_BYTES)) as chunks:
            for chunk in chunks:
                yield from self._parse(chunk.data, list(names)).to_batches()
        if self._needs_index:
            self.database.execute(key_lookup.PREFER_NOTHING)

    def _parse(self, chunk: bytearray, names: list[str]) -> pa.Table:
        return csv.read_csv(
            pa.py_buffer(chunk),
            csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
