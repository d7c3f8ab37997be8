"""Notices when a merge rejects a row that a later row with the same key would have replaced."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Kind
from apps.engine.compare.hashes import Hashes
from apps.engine.compare.last_load import hash_batch
from apps.engine.compare.normalize import RowFormat
from apps.engine.compare.rejected_keys import RejectedKeys, narrow_to_key
from apps.engine.connectors.database import Database
from apps.engine.formats.read.spool import BatchFile
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader


class RejectOrder:
    """Keeps the keys of a load's rows, to compare with those that are rejected as they are read or cast."""

    def __init__(self, reader: TransformedReader, plan: Plan, target: Database) -> None:
        self.keys, self.plan = RejectedKeys(reader, plan, target), narrow_to_key(plan)
        self.count = 0  # of the rejected rows that could be loaded again under a key
        self._batches = BatchFile()
        self._files: dict[str, int] = {}

    def close(self) -> None:
        self._batches.close()

    def add(self, batch: Batch) -> None:
        """Take the next rows, once they are cast."""
        rejects = tuple(one for one in batch.rejects if one.column and one.code != "null_key")
        self.count += len(rejects)
        keys = batch.data.select([column.name for column in self.plan.sources])
        self._batches.put(replace(batch, data=keys, rejects=rejects, original=None))

    def may_be_superseded(self, *, has_refusals: bool) -> bool:
        """Return whether a rejected row has the key of a later row, or a key that cannot be worked out.

        `has_refusals` says that the target or a child table may have refused rows too. Such a row was the
        last good one with its key, but is loaded again after all others. So an earlier row counts too.
        """
        if not self.count:
            return False
        found = list(map(self._describe, self.keys.read(one.rejects for one in self._read() if one.rejects)))
        if sum(len(keys) for keys, _ in found) < self.count:
            return True
        keys, places = (np.concatenate(side) for side in zip(*found, strict=True))
        keys, order = np.unique(keys, return_index=True)
        if len(keys) < self.count:
            return True
        for batch in self._read():
            if len(batch.data):
                own_keys, own_places = self._describe(batch)
                at = np.searchsorted(keys, own_keys).clip(max=len(keys) - 1)
                # Several records of a JSON file can be on one line.
                if np.any((keys[at] == own_keys) & (has_refusals | (own_places >= places[order[at]]))):
                    return True
        return False

    def _read(self) -> Iterator[Batch]:
        for batch in map(self._batches.get, range(len(self._batches.offsets))):
            self.keys.target.monitor.check()
            self._files.setdefault(batch.file, len(self._files))
            yield batch

    def _describe(self, batch: Batch) -> tuple[Hashes, Hashes]:
        """Return the hashes of the rows' keys, and numbers that rise with their files and lines."""
        row_format = RowFormat(self.plan, is_target=False)
        # The target may take a and A for the same key.
        columns = [
            pc.utf8_lower(values) if column.kind in (Kind.TEXT, Kind.OTHER) else values
            for values, column in zip(batch.data.columns, self.plan.targets, strict=True)
        ]
        places = batch.lines.cast(pa.uint64()).to_numpy() + np.uint64(self._files[batch.file] << 40)
        return hash_batch(row_format, row_format.normalize(columns))[0], places
