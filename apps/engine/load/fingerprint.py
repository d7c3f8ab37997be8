"""Hashes the rows that a copy reads, to tell whether they are the ones that it loaded last time."""

from collections import defaultdict
from collections.abc import Generator, Iterable

import pyarrow.compute as pc
from xxhash import xxh3_128

from apps.engine.columns import Batch
from apps.engine.compare.varying import list_varying
from apps.engine.connectors.base import Connector
from apps.engine.definition.copy import CopySpec
from apps.engine.transform.reader import TransformedReader
from apps.engine.values.arrays import read_bytes


class Fingerprint:
    """The hash depends on the rows' order, which makes it nearly free. Batch sizes do not matter."""

    def __init__(self, spec: CopySpec, source: Connector) -> None:
        self.spec, self.source = spec, source
        self._hashes: dict[object, xxh3_128] = defaultdict(xxh3_128)

    @property
    def value(self) -> str:
        """The hash so far, or "" if no row has passed."""
        parts = b"".join(one.digest() for one in self._hashes.values())
        return xxh3_128(parts).hexdigest() if parts else ""

    def list_ignored(self, reader: TransformedReader) -> set[str]:
        """Return the stamps, and the columns that vary with the run or the clock and not with the source."""
        return {*self.spec.stamps, *list_varying(reader, self.spec, self.source, only_clock=True)}

    def add_relayed(self, rows: memoryview) -> None:
        self._hashes["relayed"].update(rows)

    def watch(self, reader: TransformedReader, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Hash batches that have the reader's selected columns, once they are cast."""
        self._hashes.clear()  # of a relay that was given up
        ignored = self.list_ignored(reader)
        places = [place for place, column in enumerate(reader.selected) if column.name not in ignored]
        for batch in batches:
            for place in places if len(batch.data) else ():
                values = batch.data.column(place)
                self._hashes[place, "lengths"].update(pc.binary_length(values).fill_null(-1).to_numpy())
                self._hashes[place, "bytes"].update(read_bytes(values.drop_null()))
            yield batch
