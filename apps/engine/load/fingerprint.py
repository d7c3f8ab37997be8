"""Hashes the rows that a copy reads, to tell whether they are the ones that it loaded last time."""

from collections import defaultdict
from collections.abc import Generator, Iterable

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64, xxh3_64_intdigest

from apps.engine.columns import Batch
from apps.engine.compare.hashes import hash_values
from apps.engine.compare.varying import list_varying
from apps.engine.connectors.base import Connector
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec
from apps.engine.transform.reader import TransformedReader
from apps.engine.values.arrays import read_bytes


class Fingerprint:
    """The sum of the rows' hashes, since a query without ORDER BY may return them in any order.

    Files have an order of their own, so their columns are hashed whole, which is several times faster.
    """

    def __init__(self, spec: CopySpec, source: Connector) -> None:
        self.spec, self.source = spec, source
        self._rows = self._sum = 0
        self._columns: dict[tuple[int, str], xxh3_64] = defaultdict(xxh3_64)

    @property
    def value(self) -> str:
        """The hash so far, or "" if no row has passed."""
        total = self._sum + xxh3_64_intdigest(b"".join(one.digest() for one in self._columns.values()))
        return f"{self._rows}:{total % 2**64:x}" if self._rows else ""

    def list_ignored(self, reader: TransformedReader) -> set[str]:
        """Return the stamps, and the columns that vary with the run or the clock and not with the source."""
        return {*self.spec.stamps, *list_varying(reader, self.spec, self.source, only_clock=True)}

    def add(self, rows: int, hash_sum: int) -> None:
        self._rows += rows
        self._sum += hash_sum

    def watch(self, reader: TransformedReader, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Hash batches that have the reader's selected columns, once they are cast."""
        self._rows = self._sum = 0  # of a relay that was given up
        self._columns.clear()
        ignored = self.list_ignored(reader)
        places = [place for place, column in enumerate(reader.selected) if column.name not in ignored]
        for batch in batches:
            if places and len(batch.data):
                self._add_columns([batch.data.column(at) for at in places])
            yield batch

    def _add_columns(self, columns: list[pa.StringArray]) -> None:
        if not isinstance(self.source, FileStore):
            self.add(len(columns[0]), int(hash_values(columns).sum()))
            return
        self._rows += len(columns[0])
        for place, values in enumerate(columns):
            self._columns[place, "lengths"].update(pc.binary_length(values).fill_null(-1).to_numpy())
            self._columns[place, "bytes"].update(read_bytes(values.drop_null()))
