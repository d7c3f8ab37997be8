"""The user's keep-or-reset choices after a copy's source or target changed. The next write applies them."""

from collections.abc import Callable
from dataclasses import dataclass

from apps.engine.endpoints import Endpoint


@dataclass(frozen=True)
class WatermarkChoice:
    # A stream's state holds the last epoch applied, so each choice is applied once. Later ones are higher.
    epoch: int
    # The target whose watermark is kept. Without a connection, the watermark is reset.
    connection: str | None = None
    table: str | None = None
    # The target's connection was given another address, and `connection` leads to the former one.
    is_moved: bool = False


@dataclass(frozen=True)
class WatermarkChoices:
    made: tuple[WatermarkChoice, ...]  # oldest first
    prefix: str  # of the workflow's streams
    find_endpoint: Callable[[str], Endpoint]
    # When the watermark was last kept through a change that may alter the source's values. Later is higher.
    altered_at: int = 0
