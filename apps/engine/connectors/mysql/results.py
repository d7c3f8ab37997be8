"""Reads a streamed result into Arrow arrays, a column at a time.

The driver makes a Python object of every value, which takes several times as long as all the rest of a copy.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pymysql
from pymysql.constants import CR

from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.monitor import Monitor

HEADER_BYTES = 4  # three for the packet's length, and one for its number
# A packet that starts with this byte or a higher one is the result's end, an error, or a very large row.
NOT_PLAIN = 254
# A value starts with its length. These first bytes stand for NULL, and for a length in so many more bytes.
NULL, LONG_LENGTHS = 251, {252: 2, 253: 3, 254: 8}


def read_columns(cursor: Any, monitor: Monitor) -> Iterator[list[pa.BinaryArray]]:
    """Yield batches of an unbuffered cursor's rows, each as a list of columns."""
    connection, result = cursor.connection, cursor._result
    data, starts = bytearray(), list[int]()
    # The driver reads every packet that takes waiting or judgement. The plain rows behind it go in bulk.
    while not result._check_packet_is_eof(packet := connection._read_packet()):
        monitor.check()
        starts.append(len(data) + HEADER_BYTES)
        data += bytes(HEADER_BYTES) + packet.get_all_data()
        _take_buffered(connection, data, starts)
        if len(data) >= BATCH_BYTES or len(starts) >= BATCH_ROWS:
            yield split_rows(data, starts, result.field_count)
            data, starts = bytearray(), []
    result.unbuffered_active, cursor.warning_count = False, result.warning_count
    if starts:
        yield split_rows(data, starts, result.field_count)


def _take_buffered(connection: Any, data: bytearray, starts: list[int]) -> None:
    """Move the whole rows in the driver's buffer to `data`, with their headers."""
    buffered = connection._rfile.peek()
    at, end, base, before = 0, len(buffered), len(data) + HEADER_BYTES, len(starts)
    while at + HEADER_BYTES < end and buffered[at + HEADER_BYTES] < NOT_PLAIN:
        stop = at + HEADER_BYTES + buffered[at] + 256 * (buffered[at + 1] + 256 * buffered[at + 2])
        if stop > end:
            break
        starts.append(base + at)
        at = stop
    data += connection._rfile.read(at)
    connection._next_seq_id = (connection._next_seq_id + len(starts) - before) % 256


def split_rows(data: bytearray, starts: list[int], width: int) -> list[pa.BinaryArray]:
    """Return the columns of rows that lie one after another, each behind a header."""
    raw, at = np.frombuffer(data, np.uint8), np.array(starts, np.int64)
    ends, places = np.append(at[1:] - HEADER_BYTES, len(data)), np.arange(0, 2 * len(starts), 2)
    columns = []
    for _ in range(width):
        marks = raw.take(at, mode="clip")
        at, sizes = at + 1, np.where(marks == NULL, 0, marks).astype(np.int64)
        for mark, count in LONG_LENGTHS.items() if marks.max() > NULL else ():
            rows, shifts = np.flatnonzero(marks == mark), np.arange(count)
            sizes[rows] = raw.take(at[rows, None] + shifts, mode="clip") @ 256**shifts
            at[rows] += count
        # Arrow trusts its offsets, and would read outside the buffer.
        if ((sizes < 0) | (sizes > ends - at)).any():
            raise pymysql.OperationalError(CR.CR_SERVER_LOST, "The server sent a malformed row")
        # In this array, the column's values alternate with all that lies between them.
        offsets = np.column_stack([at, at + sizes]).ravel()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        columns.append(pieces.take(pa.array(places, mask=marks == NULL)).cast(pa.binary()))
        at = at + sizes
    return columns
