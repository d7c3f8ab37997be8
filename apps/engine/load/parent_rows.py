"""Remembers which of a load's rows its table now holds, with their arrays, for the child tables to follow."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from apps.engine.columns import Batch, Column, Reject, find_name
from apps.engine.connectors.database import Database
from apps.engine.definition.children import cut_at_array
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.files import SEPARATOR, KeyPath
from apps.engine.errors import StepError
from apps.engine.formats.read.spool import BatchFile
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope
from apps.engine.transform.reader import TransformedReader

Key = tuple[str | None, ...]


def list_keys(columns: pa.RecordBatch) -> Iterator[Key]:
    return zip(*(column.to_pylist() for column in columns.columns), strict=True)


class ParentRows:
    """Rows are numbered as the stage numbers them.

    A row is current unless it was rejected, or another version of it won: one in the same load, or a newer
    one in the table. Only current rows have their children loaded.
    """

    def __init__(self, spec: CopySpec) -> None:
        self.spec = spec
        self.was_read = False  # False if the run had nothing to read
        self.is_whole = False  # whether it has read all records, and not only some new ones
        self.added: list[str] = []  # the child tables that earlier loads have left out
        self.plan: Plan | None = None
        self.key: list[Column] = []  # the table's columns for the copy's `key`, without the scope
        self.files: dict[str, list[int]] = {}  # the numbers of each file's batches
        self._names: Sequence[str] = ()
        self._batches = BatchFile()
        self._starts = [0]
        self._current = np.zeros(0, np.bool_)
        self._refused: list[int] = []
        self._index = lru_cache(1)(self._make_index)
        self._last_found = 0

    def close(self) -> None:
        self._batches.close()

    def locate(self, keys: KeyPath) -> tuple[str, KeyPath] | None:
        """Return the source's column that holds a nested value, and the keys that lead on from there."""
        for end in range(len(cut_at_array(keys)), 0, -1):
            for separator in (SEPARATOR, "."):
                if column := find_name(separator.join(keys[:end]), self._names):
                    return column, keys[end:]
        return None

    def carry_arrays(self, reader: TransformedReader) -> None:
        """Have the reader select the arrays' columns too."""
        self._names, self.reader = reader.reader.names, reader
        for child in self.spec.children:
            for keys in (child.keys, *child.signs_of_more):
                if found := self.locate(keys):
                    reader.carried[found[0]] = reader.carried.get(found[0], False) or child.hides_values

    def begin(self, plan: Plan) -> None:
        found = {name: find_name(name, plan.names) for name in self.spec.parent_key}
        if missing := [name for name, match in found.items() if match is None]:
            message = f"The key column {', '.join(missing)} is not among those loaded into {plan.table.name}."
            raise StepError("missing_key", f"{message} Name the columns that identify a row with `key`.")
        self.places = [plan.names.index(name) for name in found.values() if name]
        self.plan, self.key = plan, [plan.targets[place] for place in self.places]

    def add(self, batch: Batch) -> None:
        """Keep the next rows that are staged."""
        keys = Batch(batch.data.select(self.places), batch.lines, batch.file, original=batch.source_rows)
        self.files.setdefault(batch.file, []).append(self._batches.put(keys))
        self._starts.append(self._starts[-1] + len(batch.data))

    def note_refused(self, row: int) -> None:
        self._refused.append(row)

    def conclude(self, rows: Iterable[pa.Array]) -> None:
        """Take the numbers of the rows that have won, which may include refused ones."""
        self._current = np.zeros(self._starts[-1], np.bool_)
        for numbers in rows:
            self._current[numbers.cast(pa.int64()).to_numpy()] = True
        self._current[self._refused] = False

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self._current))

    def count_others(self, target: Database) -> int:
        """Return how many more rows the table's scope has."""
        assert self.plan
        scope = match_scope(self.plan.scope)
        [(held,)] = target.query(
            f"SELECT count(*) FROM {self.plan.table.name.sql} WHERE {scope.sql}", **scope.values
        )
        return int(held) - self.count

    def read(self, file: str | None = None) -> Iterator[Batch]:
        """Yield the current rows: their keys as loaded, and as `source_rows` what the source gave."""
        for number in range(len(self._starts) - 1) if file is None else self.files[file]:
            yield self._read_batch(number)

    def _read_batch(self, number: int) -> Batch:
        is_current = self._current[self._starts[number] : self._starts[number + 1]]
        return self._batches.get(number).filter(pa.array(is_current))

    def _make_index(self, number: int) -> tuple[Batch, dict[Key, int]]:
        batch = self._read_batch(number)
        return batch, {key: index for index, key in enumerate(list_keys(batch.data))}

    def blame(self, reject: Reject, key: Key) -> Reject | None:
        """Return a child's rejected row as its whole record, so that loading that again brings the child."""
        count = len(self._starts) - 1
        # Rejected rows come in order, so the search goes on from the last one's batch.
        for number in ((self._last_found + step) % count for step in range(count)):
            batch, index = self._index(number)
            if key in index:
                self._last_found = number
                [row] = batch.source_rows.slice(index[key], 1).to_pylist()
                return replace(reject, row=self.reader.redact(Reject("", "", row=row)).row)
        return None
