"""Limits the time that a web process spends on rendering for polls."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Of a process's time. The rest is for pages that people ask for, and for their actions.
RENDERING_SHARE = 0.25
BURST_SECONDS = 2.0  # A tenant may use this much of its share at once.
YIELDING_SECONDS = 0.9  # While someone waits for another request, a tenant's turns are this far apart.
HELD_SECONDS = 0.2  # A poll waits this long at most for other requests to end.
MAX_HELD_POLLS = 12  # Each holds one of the web process's 20 threads.
RESERVED_SECONDS = 1.5  # A browser that is behind asks again within this time.


class Pace:
    """Lets each tenant render for one poll at a time, and for an equal part of RENDERING_SHARE.

    Time is counted on the clock, so a slow database or a busy machine makes the turns rarer.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._rendering: set[int | None] = set()
        self._next_turns: dict[int | None, float] = {}
        self._last_turns: dict[int | None, float] = {}
        self._reserved_until: dict[int | None, float] = {}
        self._other_requests = self._held_polls = 0

    @contextmanager
    def give_way(self) -> Iterator[None]:
        """Surround a request that is not a poll. Threads share Python's lock, so rendering would slow it."""
        with self._lock:
            self._other_requests += 1
        try:
            yield
        finally:
            with self._lock:
                self._other_requests -= 1
                self._lock.notify_all()

    def hold_poll(self) -> None:
        """Wait briefly for other requests, which would queue for Python's lock behind the poll."""
        with self._lock:
            if self._held_polls < MAX_HELD_POLLS:
                self._held_polls += 1
                self._lock.wait_for(lambda: not self._other_requests, HELD_SECONDS)
                self._held_polls -= 1

    @contextmanager
    def take_turn(self, tenant_id: int | None, *, is_behind: bool = False) -> Iterator[bool]:
        """Yield whether the caller may render. It never waits, since that would hold a thread.

        Callers that are behind go first, or a view that one person has open would lose to the popular ones.
        """
        began = time.monotonic()
        with self._lock:
            due = self._next_turns.get(tenant_id, began - BURST_SECONDS)
            if self._other_requests and tenant_id in self._last_turns:
                due = max(due, self._last_turns[tenant_id] + YIELDING_SECONDS)
            if not is_behind:
                due = max(due, self._reserved_until.get(tenant_id, due))
            if is_granted := due <= began and tenant_id not in self._rendering:
                self._rendering.add(tenant_id)
                self._last_turns[tenant_id] = began
            elif is_behind:
                self._reserved_until[tenant_id] = began + RESERVED_SECONDS
        try:
            yield is_granted
        finally:
            if is_granted:
                self._charge(tenant_id, began)

    def _charge(self, tenant_id: int | None, began: float) -> None:
        now = time.monotonic()
        with self._lock:
            rested = began - BURST_SECONDS
            turns = {tenant: due for tenant, due in self._next_turns.items() if due > rested}
            share = RENDERING_SHARE / len({*turns, *self._rendering})
            turns[tenant_id] = turns.get(tenant_id, rested) + (now - began) / share
            self._next_turns = turns
            self._rendering.remove(tenant_id)


pace = Pace()
