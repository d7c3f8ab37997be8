"""The reading half of the connector interface."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from apps.engine.columns import Batch, Column


class Reader(Protocol):
    """An open source: a table, a query or some files."""

    @property
    def names(self) -> Sequence[str]:
        """The source's column names, in its own order and spelling."""

    @property
    def key(self) -> Sequence[str]:
        """The source's primary key, or nothing."""

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        """Choose the columns to read, and learn the types in which they will come.

        Each name comes with the target column that it is bound for, or None where there is none yet. A file
        needs that: `1,234` is left alone on its way to a text column, but must be understood for a number.
        """

    def batches(self) -> Iterator[Batch]:
        """The selected columns, in the order chosen."""
