"""Hashes the rows that a copy reads, to tell whether they are the ones that it loaded last time."""

from collections.abc import Generator, Iterable

from apps.engine.columns import Batch
from apps.engine.compare.hashes import hash_values
from apps.engine.compare.varying import list_varying
from apps.engine.connectors.base import Connector
from apps.engine.definition.copy import CopySpec
from apps.engine.transform.reader import TransformedReader


class Fingerprint:
    """The sum of the rows' hashes, since a query without ORDER BY may return them in any order."""

    def __init__(self, spec: CopySpec, source: Connector) -> None:
        self.spec, self.source = spec, source
        self._rows = self._sum = 0

    @property
    def value(self) -> str:
        """The hash so far, or "" if no row has passed."""
        return f"{self._rows}:{self._sum % 2**64:x}" if self._rows else ""

    def list_ignored(self, reader: TransformedReader) -> set[str]:
        """Return the stamps, and the columns that vary with the run or the clock and not with the source."""
        return {*self.spec.stamps, *list_varying(reader, self.spec, self.source, only_clock=True)}

    def add(self, rows: int, hash_sum: int) -> None:
        self._rows += rows
        self._sum += hash_sum

    def watch(self, reader: TransformedReader, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Hash batches that have the reader's selected columns, once they are cast."""
        self._rows = self._sum = 0  # of a relay that was given up
        ignored = self.list_ignored(reader)
        places = [place for place, column in enumerate(reader.selected) if column.name not in ignored]
        for batch in batches:
            if places and len(batch.data):
                self.add(len(batch.data), int(hash_values([batch.data.column(at) for at in places]).sum()))
            yield batch
