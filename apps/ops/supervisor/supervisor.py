"""Runs child processes as one: they are ready together, stop together, and none outlives its parent."""

import gc
import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Lock

from apps.core.temp_folders import delete_abandoned_folders
from apps.ops.supervisor.child import STOP_SIGNALS, Child
from apps.ops.supervisor.orphans import Orphans
from apps.ops.supervisor.roles import Role

POLL_SECONDS = 0.1
# The wait before a restart doubles up to this, and is reset once a child has run this long.
MAX_BACKOFF_SECONDS = 30.0

logger = logging.getLogger(__name__)


class ChildEnded(Exception):
    """A child ended although nobody asked it to."""


class Service:
    """Runs the child for one role, and restarts it if `restart` is set."""

    def __init__(self, role: Role, *, restart: bool) -> None:
        self.child, self._started_at = Child(role), time.monotonic()
        self._restart = restart
        self._has_been_ready = False
        self._backoff_seconds = 0.5
        self._restart_at: float | None = None

    def is_working(self) -> bool:
        return self._restart_at is None and self.child.is_ready() and self.child.is_alive()

    def check(self, fork_lock: Lock) -> None:
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at and fork_lock.acquire(blocking=False):
                self.child, self._started_at, self._restart_at = Child(self.child.role), now, None
                fork_lock.release()
            return
        if self.child.is_alive():
            return
        # A child that was never ready is most likely misconfigured, which no restart would fix.
        self._has_been_ready |= self.child.is_ready()
        if not (self._restart and self._has_been_ready):
            raise ChildEnded(f"{self.child.describe_end()}, so Towpath has stopped.")
        has_lasted = now - self._started_at > MAX_BACKOFF_SECONDS
        self._backoff_seconds = 1 if has_lasted else min(self._backoff_seconds * 2, MAX_BACKOFF_SECONDS)
        self._restart_at = now + self._backoff_seconds
        self.child.kill()
        logger.warning("%s. It starts again in %g s.", self.child.describe_end(), self._backoff_seconds)


def supervise(
    roles: Sequence[Role],
    *,
    grace_seconds: float,
    restart: bool,
    fork_lock: Lock,
    on_ready: Callable[[], None],
    on_poll: Callable[[list[Role]], None],
    on_stop: Callable[[], None],
) -> None:
    """Run until a signal says to stop, or raise ChildEnded. A second signal cuts the grace period short.

    `on_poll` is told which roles are working. No child is forked while another thread holds `fork_lock`.
    """
    received: list[int] = []
    for number in STOP_SIGNALS:
        # nohup asks us to ignore a hang-up.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: received.append(number))

    services: list[Service] = []
    orphans = Orphans()
    gc.freeze()  # The garbage collector would otherwise write to every shared page, and so copy it.
    try:
        services.extend(Service(role, restart=restart) for role in roles)
        announced = False
        while not received:
            for service in services:
                # Ctrl-C ends the children too, which is not an error.
                if service.child.is_alive() or not received:
                    service.check(fork_lock)
            orphans.reap(except_for={service.child.process.pid or 0 for service in services})
            working = [service.child.role for service in services if service.is_working()]
            on_poll(working)
            if not announced and len(working) == len(services):
                on_ready()
                announced = True
            time.sleep(POLL_SECONDS)
        with suppress(OSError):  # The terminal may have gone.
            on_stop()
    finally:
        _stop(
            [service.child for service in services],
            grace_seconds=grace_seconds,
            is_urgent=lambda: len(received) > 1,
        )
        orphans.end_all()
        delete_abandoned_folders()


def _stop(children: Sequence[Child], *, grace_seconds: float, is_urgent: Callable[[], bool]) -> None:
    deadline = time.monotonic() + grace_seconds
    for child in children:
        child.process.terminate()
    while not is_urgent() and any(
        child.is_alive() and time.monotonic() < deadline + child.role.extra_grace_seconds
        for child in children
    ):
        time.sleep(POLL_SECONDS / 4)
    for child in children:
        child.kill()
