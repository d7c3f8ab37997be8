"""The interfaces of the readers that connectors return."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol
from uuid import UUID

import pyarrow as pa

from apps.engine.columns import Batch, Column, Kind

SAMPLE_ROWS = 1_000
# The kinds that sort as a cursor must, each with a sample value.
ORDERED = {
    **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT), "0"),
    **dict.fromkeys((Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ), "2000-01-01 00:00:00"),
}
# Given rows as `CursorReader.scan` formats them, it returns which to keep.
RowFilter = Callable[[pa.RecordBatch], pa.BooleanArray]


class Reader(Protocol):
    """An open source: a table, a query or some files."""

    @property
    def names(self) -> Sequence[str]:
        """The source's column names, in its own order and spelling."""

    @property
    def key(self) -> Sequence[str]:
        """The source's primary key, which may be empty."""

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        """Choose the columns to read, and return the types in which they will come.

        Each name comes with its target column, or None where there is none yet. A file
        needs that: `1,234` is left alone on its way to a text column, but must be understood for a number.
        """

    def batches(self) -> Iterator[Batch]:
        """Yield the selected columns, in the order chosen."""


@dataclass(frozen=True)
class Writers:
    highest: str | None  # a column's highest value a moment ago
    still_open: frozenset[str]  # the transactions that were open then, and have not ended
    # Whether only the server assigns the column's values, so that no row can be written with an old one.
    is_row_version: bool = False


class CursorReader(Reader, Protocol):
    """A source that can be read from a watermark on."""

    names: Sequence[str] = ()
    key: Sequence[str] = ()
    sift: RowFilter | None = None  # if set, `batches` yields only the rows that this filter keeps
    keeps_snapshot: bool = False  # if set, the snapshot stays open for another reader after `batches` ends

    def sample(self, name: str, expected: Kind | None) -> tuple[Column, pa.StringArray]:
        """Return a column, and some of its values that are not NULL."""

    def narrow(self, name: str, kind: Kind, lowest: str) -> None:
        """Skip rows that are certainly below a value. Skipping none is slower, but still correct."""

    def narrow_to(self, name: str, values: Sequence[int]) -> None:
        """Skip rows whose integer column has none of these values. Skipping none is slower, but correct."""
        return

    def narrow_to_keys(self, keys: pa.RecordBatch) -> None:
        """Read only the rows that have these values, as canonical text, in the columns of those names."""
        raise TypeError(f"{type(self).__name__} reads no source that has a log.")

    def exceeds_digits(self, name: str, whole: int, scale: int) -> bool:
        """Return whether a decimal column is known to need more digits before or after the point."""
        return False

    def scan(self) -> Iterator[pa.RecordBatch]:
        """Yield all columns, as text whose format depends on neither the other rows nor the target."""

    def watch_writers(self, name: str, claim: UUID) -> Writers | None:
        """Wait briefly for open transactions, then take a new snapshot. Return None if they are hidden."""
        return None

    def database_now(self) -> datetime:
        return datetime.now(UTC)
