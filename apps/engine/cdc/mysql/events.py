"""Streams the events of a binary log, as a replica would, on a connection of its own.

The mysql-replication package is no help here. It decodes every value of every row, cannot read compressed
events, and connects again by itself.
"""

import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from struct import Struct, pack

import pyarrow as pa
import pymysql
from pymysql.constants import COMMAND

from apps.engine.cdc.mysql.position import FIRST_OFFSET, BinlogPosition, Place, parse_place
from apps.engine.connectors.mysql.errors import explain
from apps.engine.connectors.mysql.session import Session
from apps.engine.errors import StepError

STOP, ROTATE, FORMAT_DESCRIPTION, TRANSACTION_PAYLOAD = 3, 4, 15, 40
CRASH = -1  # in place of the stop or the rotation with which a file should end
# Heartbeats, and the start of encryption, which MariaDB sends wherever in a file the stream begins.
OUT_OF_PLACE = (27, 41, 164)
ARTIFICIAL = 0x20  # the flag of an event that is not in the file
# Its time, type, server id, size, end and flags.
HEADER = Struct("<IBIIIH")
OFFSETS = 2**32
NON_BLOCKING = 1
# A server disconnects any replica that has the same id as a new one, unless that is 0.
SERVER_ID = 0
CANNOT_READ, ACCESS_DENIED = 1236, 1045
ATTEMPTS, RETRY_SECONDS = 20, 0.1
INTRODUCTION = """
    SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4
"""

# Its type, its time, where it ends, and what follows its header.
Event = tuple[int, int, Place, bytes]


class LogUnreadable(Exception):
    """The server does not have that part of the log."""


class _DumpSession(Session):
    """Takes no statement once it streams, and has nothing to roll back."""

    def cancel(self) -> None:
        self._abort()

    def close(self) -> None:
        if self.connection:
            self.connection._force_close()


def read_events(like: Session, log: BinlogPosition, start: Place, end: Place) -> Generator[Event, None, None]:
    """Yield the events between two places, and each file's format description, which says when it began."""
    place = start
    for _ in range(ATTEMPTS):
        with closing(_DumpSession(like.endpoint, like.monitor)) as session:
            for event in _dump(session, log, place):
                if event[2] > place or event[0] == FORMAT_DESCRIPTION:
                    if event[0] == TRANSACTION_PAYLOAD:
                        yield from unpack_transaction(event)
                    else:
                        yield event
                    place = max(place, event[2])
                    if place >= end:
                        return
        # The server sends nothing that it has yet to write to disk.
        time.sleep(RETRY_SECONDS)
    message = f"Connection {like.endpoint.name} stopped sending its binary log. Check the server's error log."
    raise StepError("connection_failed", message, transient=True)


def _dump(session: Session, log: BinlogPosition, start: Place) -> Iterator[Event]:
    number, offset = start
    # The request has no room for a larger offset, which a file reaches by one huge transaction.
    offset = offset if offset < OFFSETS else FIRST_OFFSET
    session.query(INTRODUCTION)
    request = pack("<IHI", offset, NON_BLOCKING, SERVER_ID) + log.name_file(number).encode()
    with session.calling() as connection:
        connection._execute_command(COMMAND.COM_BINLOG_DUMP, request)
        checksum, has_stopped = 0, False
        while (packet := _receive(session))[0] == 0:
            at, kind, _, size, ends, flags = HEADER.unpack_from(packet, 1)
            if size != len(packet) - 1:
                raise LogUnreadable
            if kind == ROTATE:
                # It comes before the description that says whether there are checksums.
                has_checksum = zlib.crc32(packet[1:-4]).to_bytes(4, "little") == packet[-4:]
                name = packet[28 : -4 if has_checksum else None].decode(errors="replace")
                if (following := parse_place(name, FIRST_OFFSET))[0] != number:
                    number, offset = following
                    yield CRASH if flags & ARTIFICIAL and not has_stopped else kind, at, following, b""
            elif kind == FORMAT_DESCRIPTION:
                checksum = 4 if packet[-5] == 1 else 0
                offset = max(offset, FIRST_OFFSET + size)
                yield kind, at, (number, offset), b""
            elif not (flags & ARTIFICIAL or kind in OUT_OF_PLACE):
                # Offsets wrap round, and since 11.4 MariaDB gives none inside a transaction.
                step = (ends - offset) % OFFSETS if ends else size
                if step >= OFFSETS // 2:  # It ends before the last one, and would pass for the log's end.
                    raise LogUnreadable
                offset += step
                yield kind, at, (number, offset), packet[20 : size + 1 - checksum]
                has_stopped = kind == STOP


def _receive(session: Session) -> bytes:
    session.monitor.check()
    try:
        packet: bytes = session.connection._read_packet().get_all_data()
    except pymysql.Error as error:
        if error.args[:1] == (CANNOT_READ,):
            raise LogUnreadable from None
        if error.args[:1] == (ACCESS_DENIED,):
            raise explain(1227, "The user lacks REPLICATION SLAVE", session.endpoint) from None
        raise
    return packet


def read_number(data: bytes, at: int) -> tuple[int, int]:
    """Return an integer of variable length, and the offset after it."""
    if data[at] < 251:
        return data[at], at + 1
    end = at + {252: 3, 253: 4, 254: 9}[data[at]]
    return int.from_bytes(data[at + 1 : end], "little"), end


def inflate(data: bytes) -> bytes:
    """Return the statement or the rows of an event that MariaDB has compressed."""
    return zlib.decompress(data[1 + (data[0] & 7) :])


def unpack_transaction(event: Event) -> Iterator[Event]:
    """Yield the events of a transaction that MySQL has compressed, one at a time."""
    _, _, place, body = event
    at, is_compressed = 0, True
    while field := body[at]:
        size, at = read_number(body, at + 1)
        if field == 2:
            is_compressed = read_number(body, at)[0] == 0
        at += size
    stream = pa.input_stream(pa.py_buffer(body)[at + 1 :], compression="zstd" if is_compressed else None)
    while header := stream.read(HEADER.size):
        time_of, kind, _, size, _, _ = HEADER.unpack(header)
        yield kind, time_of, place, stream.read(size - HEADER.size)
