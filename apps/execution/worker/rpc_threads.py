"""The limit on the threads of a web process that wait for a worker's reply."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# The web server has this many threads on top of those that serve everything else.
MAX_WAITING_THREADS = 8
SLOW_SECONDS = 2  # No thread queues behind calls that have all waited this long.

_freed = threading.Condition()
_waiting: list[tuple[int, float]] = []  # the tenant id and start time of each waiting thread


@contextmanager
def reserve_thread(tenant_id: int, *, may_queue: bool = False) -> Iterator[bool]:
    """Yield whether this thread may wait. A tenant gets half of what the other tenants have left free."""
    arrived_at = time.monotonic()
    with _freed:
        while True:
            starts = [start for tenant, start in _waiting if tenant == tenant_id]
            may_wait = len(starts) < MAX_WAITING_THREADS - len(_waiting)
            seconds_left = max(starts, default=arrived_at) + SLOW_SECONDS - time.monotonic()
            if may_wait or not may_queue or seconds_left <= 0:
                break
            _freed.wait(seconds_left)
        if may_wait:
            _waiting.append(entry := (tenant_id, time.monotonic()))
    try:
        yield may_wait
    finally:
        if may_wait:
            with _freed:
                _waiting.remove(entry)
                _freed.notify_all()
