"""The limit on how many nodes the processes of one worker run at once.

Below the worker's concurrency a process may claim any node. From there on it may only claim for a tenant that
has nothing running on the agent. A slot is a lock on one byte of a file, so a killed process frees its slot.
"""

import fcntl
import tempfile
from functools import cache
from itertools import cycle
from typing import IO

from apps.engine.connection_pool import ConnectionPool
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.nodes.models import Node

CLAIM_LOCK = 0  # the byte that is locked during a claim; the slots follow it

_concurrency, _slots = 1, range(1, 2)


def configure(*, concurrency: int, spares: int) -> None:
    """Set the limits. Call this before the worker forks, so that all its processes lock the same file."""
    global _concurrency, _slots
    _concurrency, _slots = concurrency, range(1, concurrency + spares + 1)
    _open_lock_file()


def are_full(*, spares: int = 0) -> bool:
    """Return whether as many nodes run as the concurrency plus `spares`, and no process is claiming."""
    try:
        return _try_lock(CLAIM_LOCK, fcntl.LOCK_EX) and _count_taken() >= _concurrency + spares
    finally:
        _unlock(CLAIM_LOCK)


def run_next_node(agent: str, pool: ConnectionPool | None = None) -> bool:
    """Claim a node and run it. Return False if there is none that this process may claim."""
    try:
        if node := _claim(agent):
            work_on(node, may_exit=True, pool=pool)
        return node is not None
    finally:
        _unlock_all()


def _claim(agent: str) -> Node | None:
    # Processes claim in parallel until the slots look full. That count includes the processes that are still
    # claiming, so it is repeated under the exclusive lock, once each of them has a node or has given up.
    if is_full := _take_slot(fcntl.LOCK_SH):
        _unlock_all()
        is_full = _take_slot(fcntl.LOCK_EX)
    if node := claim_node(agent, idle_tenants_only=is_full):
        _unlock(CLAIM_LOCK)
    return node


def _take_slot(claim_lock_mode: int) -> bool:
    """Take the claim lock and a slot, and return whether the slots were full without that one."""
    fcntl.lockf(_open_lock_file(), claim_lock_mode, 1, CLAIM_LOCK)
    # Every process has a slot to itself, but another process may lock it for a moment to count.
    own_slot = next(slot for slot in cycle(_slots) if _try_lock(slot, fcntl.LOCK_EX))
    return _count_taken(own_slot) >= _concurrency


def _count_taken(own_slot: int | None = None) -> int:
    """Count the slots that other processes hold."""
    taken = 0
    for slot in _slots:
        if slot != own_slot:
            taken += not _try_lock(slot, fcntl.LOCK_SH)
            _unlock(slot)
    return taken


def _try_lock(byte: int, mode: int) -> bool:
    try:
        fcntl.lockf(_open_lock_file(), mode | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _unlock(byte: int) -> None:
    fcntl.lockf(_open_lock_file(), fcntl.LOCK_UN, 1, byte)


def _unlock_all() -> None:
    fcntl.lockf(_open_lock_file(), fcntl.LOCK_UN)


@cache
def _open_lock_file() -> IO[bytes]:
    return tempfile.TemporaryFile()
