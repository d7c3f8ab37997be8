"""A file that a connector has found, and its unpacked bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO


@dataclass(frozen=True)
class SourceFile:
    path: str  # relative to the connection's folder
    size: int
    open: Callable[[], BinaryIO]  # called once for each pass over the file
