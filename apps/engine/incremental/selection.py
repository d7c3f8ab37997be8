"""Defines the interface of every strategy for finding new rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from apps.engine.connectors.reader import Reader
from apps.engine.monitor import Monitor


class Selection(ABC):
    """Finds new rows. Either call `has_work`, or call `open`, read to the end and call `conclude`."""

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
        """Return a reader of the new rows, or None if there is nothing at all to read."""

    @abstractmethod
    def conclude(self) -> dict[str, Any]:
        """Return the state for the next run, with the `watermark` as text."""


def make_quiet_monitor(monitor: Monitor) -> Monitor:
    """Return a monitor for reading a source twice. It stops with the step, but counts and logs nothing."""
    quiet = Monitor()
    quiet.stopped = monitor.stopped
    return quiet
