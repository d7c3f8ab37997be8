"""The deadline of a worker's or a remote agent's shutdown."""

import math
import mmap
import struct
import time


class Deadline:
    """When running steps must stop. The processes that are forked after it is made share it."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8)
        struct.pack_into("d", self._memory, 0, math.inf)

    def set(self, seconds: float) -> None:
        """Set it so many seconds from now, unless it is set already."""
        struct.pack_into("d", self._memory, 0, min(self._read(), time.monotonic() + seconds))

    def is_set(self) -> bool:
        return self._read() < math.inf

    def has_passed(self, by_seconds: float = 0) -> bool:
        return time.monotonic() > self._read() + by_seconds

    def _read(self) -> float:
        return float(struct.unpack_from("d", self._memory)[0])
