"""Telling a worker's pool that it is shutting down. Import this before the pool forks."""

import mmap
import struct
import time

from django.conf import settings

# Shared with the forked processes: when the running nodes' time is up, or 0.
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
