"""What each way of finding new rows provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from apps.engine.connectors.reader import Reader


class Selection(ABC):
    """Either ask `has_work`, or `open` it, read it to its end and `conclude`."""

    # The keys to delete before rows are written. Known once the selection is open.
    deletions: Reader | None = None

    @property
    def names(self) -> Sequence[str]:
        """The source's columns, if they are known before it is open."""
        return ()

    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def open(self) -> Reader | None:
        """The new rows, or None where there is nothing at all to read."""

    @abstractmethod
    def conclude(self) -> dict[str, Any]:
        """The state for the next run, with the `watermark` in words."""
