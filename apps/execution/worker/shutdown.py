"""The shutdown deadline that a worker shares with its processes."""

import mmap
import struct
import time

from django.conf import settings

# The monotonic time at which running nodes must stop, or 0 before a shutdown.
_deadline = mmap.mmap(-1, 8)


def share() -> None:
    """Give this worker a deadline of its own. Call it before the worker forks its processes."""
    global _deadline
    _deadline = mmap.mmap(-1, 8)


def announce() -> None:
    if not is_announced():
        struct.pack_into("d", _deadline, 0, time.monotonic() + settings.TOWPATH_SHUTDOWN_SECONDS)


def is_announced() -> bool:
    return _read_deadline() > 0


def is_time_up() -> bool:
    return is_announced() and time.monotonic() > _read_deadline()


def _read_deadline() -> float:
    return float(struct.unpack_from("d", _deadline)[0])
