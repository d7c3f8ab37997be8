"""The limit on the threads of a web process that wait for a worker or an agent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The web server has this many threads on top of those that serve everything else.
MAX_WAITING_THREADS = 16

_lock = threading.Lock()
_waiting: list[int] = []  # the tenant id of each waiting thread


@contextmanager
def reserve_thread(tenant_id: int) -> Iterator[bool]:
    """Yield whether this thread may wait. A tenant gets half of what the other tenants have left free.

    There is no queue, because a call in a queue would hold a thread too.
    """
    with _lock:
        if may_wait := _waiting.count(tenant_id) < MAX_WAITING_THREADS - len(_waiting):
            _waiting.append(tenant_id)
    try:
        yield may_wait
    finally:
        if may_wait:
            with _lock:
                _waiting.remove(tenant_id)
