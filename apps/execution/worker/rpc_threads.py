"""The limit on the threads of a web process that wait for a worker's reply."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The web server has this many threads on top of those that serve everything else.
MAX_WAITING_THREADS = 8

_lock = threading.Lock()
_waiting_tenants: list[int] = []  # one id for each waiting thread


@contextmanager
def reserve_thread(tenant_id: int) -> Iterator[bool]:
    """Yield whether this thread may wait. A tenant gets half of what the other tenants have left free."""
    with _lock:
        may_wait = _waiting_tenants.count(tenant_id) < MAX_WAITING_THREADS - len(_waiting_tenants)
        if may_wait:
            _waiting_tenants.append(tenant_id)
    try:
        yield may_wait
    finally:
        if may_wait:
            with _lock:
                _waiting_tenants.remove(tenant_id)
