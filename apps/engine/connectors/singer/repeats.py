"""Finds the records whose key comes again later. The keys are sorted on disk, so memory stays flat."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

FIND = """
CREATE TABLE newest (key BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;
INSERT INTO newest SELECT key, max(line) FROM record GROUP BY key HAVING count(*) > 1;
CREATE TABLE older (line INTEGER PRIMARY KEY);
INSERT INTO older SELECT r.line FROM record r CROSS JOIN newest n ON n.key = r.key AND n.line > r.line;
"""


class Repeats:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.count = monitor, 0
        # With no name, it is a temporary file. A load reads it from its reader's thread.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.set_progress_handler(monitor.stopped.is_set, 100_000)

    def find(self, keys: Iterable[Batch]) -> None:
        """Take the key's columns of all records. A key with a NULL equals no other."""
        with self._explaining():
            self._database.execute("CREATE TABLE record (line INTEGER PRIMARY KEY, key BLOB)")
            for batch in keys:
                # UTF-8 never holds this byte, so no two values can run together.
                parts = (column.cast(pa.binary()) for column in batch.data.columns)
                joined = pc.binary_join_element_wise(*parts, b"\xff")
                rows = zip(
                    batch.lines.filter(joined.is_valid()).to_pylist(),
                    joined.drop_null().to_pylist(),
                    strict=True,
                )
                self._database.executemany("INSERT INTO record VALUES (?, ?)", rows)
            self._database.executescript(FIND)
            [[self.count]] = self._database.execute("SELECT count(*) FROM older")

    def mark_newest(self, lines: pa.Int64Array) -> pa.BooleanArray:
        older = []
        if self.count and len(lines):
            with self._explaining():
                between = lines[0].as_py(), lines[-1].as_py()
                older = self._database.execute(
                    "SELECT line FROM older WHERE line BETWEEN ? AND ?", between
                ).fetchall()
        return pc.invert(pc.is_in(lines, pa.array([line for (line,) in older], pa.int64())))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            self.monitor.check()
            message = f"The records' keys could not be sorted in the worker's temporary folder: {error}."
            raise StepError("spool_failed", message, transient=True) from None

    def close(self) -> None:
        self._database.close()
