"""Limits the time that a web process spends on rendering for polls."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection

# Of a process's time. The rest is for pages that people ask for, and for their actions.
RENDERING_SHARE = 0.25
BURST_SECONDS = 2.0  # A tenant may use this much of its share at once.
HELD_SECONDS = 0.2  # A poll waits this long at most for other requests to end, before it begins.
PAUSED_SECONDS = 1.0  # If it renders, it waits this much more in all, between its queries.
MAX_HELD_POLLS = 12  # Each holds one of the web process's 20 threads.
MAX_PAUSED_POLLS = 2  # These may wait even when that many are held.
RESERVED_SECONDS = 1.5  # A browser that is behind asks again within this time.


class Pace:
    """Lets each tenant render for one poll at a time, and for an equal part of RENDERING_SHARE.

    Time is counted on the clock, so a slow database or a busy machine makes the turns rarer.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._rendering: set[int | None] = set()
        self._next_turns: dict[int | None, float] = {}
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
        self._wait(HELD_SECONDS, MAX_HELD_POLLS)

    def _wait(self, seconds: float, max_waiting: int) -> float:
        began = time.monotonic()
        with self._lock:
            if self._held_polls < max_waiting:
                self._held_polls += 1
                self._lock.wait_for(lambda: not self._other_requests, seconds)
                self._held_polls -= 1
        return time.monotonic() - began

    @contextmanager
    def take_turn(self, tenant_id: int | None, *, is_behind: bool = False) -> Iterator[bool]:
        """Yield whether the caller may render. It does not queue, since that would hold a thread.

        Callers that are behind go first, or a view that one person has open would lose to the popular ones.
        """
        began = time.monotonic()
        with self._lock:
            due = self._next_turns.get(tenant_id, began - BURST_SECONDS)
            if not is_behind:
                due = max(due, self._reserved_until.get(tenant_id, due))
            if is_granted := due <= began and tenant_id not in self._rendering:
                self._rendering.add(tenant_id)
            elif is_behind:
                self._reserved_until[tenant_id] = began + RESERVED_SECONDS
        if not is_granted:
            yield False
            return
        paused = 0.0

        def pause_and_execute(execute: Callable[..., Any], *query: Any) -> Any:
            nonlocal paused
            paused += self._wait(PAUSED_SECONDS - paused, MAX_HELD_POLLS + MAX_PAUSED_POLLS)
            return execute(*query)

        try:
            with connection.execute_wrapper(pause_and_execute):
                yield True
        finally:
            self._charge(tenant_id, began + paused)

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
