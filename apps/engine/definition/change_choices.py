"""The answers that people gave when a copy was changed. The next write carries them out."""

from collections.abc import Callable
from dataclasses import dataclass

from apps.engine.endpoints import Endpoint


@dataclass(frozen=True)
class Turn:
    # A stream's state names the last turn that it has taken, so each is taken once. Later ones are higher.
    epoch: int
    # The target whose watermark is kept. Without a connection, the watermark is reset.
    connection: str | None = None
    table: str | None = None
    # The target's connection was given another address, and `connection` leads to the former one.
    is_moved: bool = False


@dataclass(frozen=True)
class Turns:
    turns: tuple[Turn, ...]  # oldest first
    prefix: str  # of the workflow's streams
    find_endpoint: Callable[[str], Endpoint]
    # When the watermark was last kept through a change that may alter the source's values. Later is higher.
    altered_at: int = 0
