"""The panels that this process has rendered for polls."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from apps.ui.live.pieces import Pieces
from apps.ui.live.watches import Stamp, Watch

MAX_RENDERINGS = 500
MAX_CHARACTERS = 8_000_000


@dataclass
class Rendering:
    pieces: Pieces
    made_at: float  # just before its rows were read
    checked_at: float  # when it was last known to be current
    max_age_seconds: float
    watches: tuple[Watch, ...]
    stamp: Stamp  # of the watches that answered alike before and after its rows were read


class Renderings:
    """Past its limits, it drops those that were least recently used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Rendering] = OrderedDict()
        self._characters = 0

    def find(self, key: Hashable) -> Rendering | None:
        with self._lock:
            if found := self._entries.get(key):
                self._entries.move_to_end(key)
            return found

    def store(self, key: Hashable, rendering: Rendering) -> None:
        with self._lock:
            self._drop(key)
            self._entries[key] = rendering
            self._characters += len(rendering.pieces.html)
            while len(self._entries) > MAX_RENDERINGS or self._characters > MAX_CHARACTERS:
                self._drop(next(iter(self._entries)))

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: Hashable) -> None:
        if dropped := self._entries.pop(key, None):
            self._characters -= len(dropped.pieces.html)


renderings = Renderings()
