"""Runs child processes as one: they are ready together, stop together, and none outlives its parent."""

import logging
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from apps.ops.supervisor.orphans import Orphans

POLL_SECONDS = 0.1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The wait before a restart doubles up to this, and is reset once a child has run this long.
MAX_BACKOFF_SECONDS = 30.0
# After its grace period, a worker needs this long to roll back and hand back what is still running.
HAND_BACK_SECONDS = 4.0

logger = logging.getLogger(__name__)


class ChildEnded(Exception):
    """A child ended although nobody asked it to."""


@dataclass(frozen=True)
class Role:
    """What one child does: a function of apps.ops.supervisor.child, and its arguments."""

    title: str
    function: str
    arguments: tuple[str, ...] = ()
    sockets: tuple[int, ...] = ()
    extra_grace_seconds: float = 0


def web(listener: socket.socket, *, processes: int) -> list[Role]:
    return [Role("web server", "serve", (str(listener.fileno()), str(processes)), (listener.fileno(),))]


def workers(*, agent: str, concurrency: int, spares: int) -> list[Role]:
    arguments = (f"work.{agent}", str(concurrency), str(spares))
    # Recovery has processes of its own, so that Stop works while all the others are busy loading.
    roles = [
        Role("worker", "work", arguments, extra_grace_seconds=HAND_BACK_SECONDS),
        Role("recovery worker", "work", (f"settle.{agent}", "2")),
    ]
    # Exports wait for no load, and delay no recovery. Other agents may lack the portal's storage.
    return [*roles, Role("export worker", "work", ("export.default", "1"))] if agent == "default" else roles


def scheduler() -> list[Role]:
    return [Role("scheduler", "tick")]


class Child:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.started_at = time.monotonic()
        self._was_ready = False
        # The child writes here once it is ready, and learns from the end of the stream that we have died.
        self._parent_socket, child_socket = socket.socketpair()
        # Without -P, a config/ folder in the current directory would be imported in place of ours.
        python = [sys.executable, "-P", "-m", "apps.ops.supervisor.child"]
        with child_socket:
            self.process = subprocess.Popen(
                [*python, str(child_socket.fileno()), role.function, *role.arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # Logs go to stderr; this would only carry Celery's banners.
                pass_fds=(child_socket.fileno(), *role.sockets),
            )

    def is_ready(self) -> bool:
        """Return whether the child has reported that it is ready, even if it has ended since."""
        if not self._was_ready and select.select([self._parent_socket], [], [], 0)[0]:
            self._was_ready = bool(self._parent_socket.recv(1))
        return self._was_ready

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def describe_end(self) -> str:
        code = self.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        return f"The {self.role.title} {how}"

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._parent_socket.close()


class Service:
    """Runs the child for one role, and restarts it if `restart` is set."""

    def __init__(self, role: Role, *, restart: bool) -> None:
        self.child = Child(role)
        self._restart = restart
        self._has_been_ready = False
        self._backoff_seconds = 0.5
        self._restart_at: float | None = None

    def is_working(self) -> bool:
        return self._restart_at is None and self.child.is_ready() and self.child.is_alive()

    def check(self) -> None:
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.child, self._restart_at = Child(self.child.role), None
            return
        if self.child.is_alive():
            return
        # A child that was never ready is most likely misconfigured, which no restart would fix.
        self._has_been_ready |= self.child.is_ready()
        if not (self._restart and self._has_been_ready):
            raise ChildEnded(f"{self.child.describe_end()}, so Towpath has stopped.")
        has_lasted = now - self.child.started_at > MAX_BACKOFF_SECONDS
        self._backoff_seconds = 1 if has_lasted else min(self._backoff_seconds * 2, MAX_BACKOFF_SECONDS)
        self._restart_at = now + self._backoff_seconds
        self.child.kill()
        logger.warning("%s. It starts again in %g s.", self.child.describe_end(), self._backoff_seconds)


def supervise(
    roles: Sequence[Role],
    *,
    grace_seconds: float,
    restart: bool,
    on_ready: Callable[[], None],
    on_poll: Callable[[list[Role]], None],
    on_stop: Callable[[], None],
) -> None:
    """Run until a signal says to stop, or raise ChildEnded. A second signal cuts the grace period short.

    `on_poll` is told which roles are working.
    """
    received: list[int] = []
    for number in STOP_SIGNALS:
        # nohup asks us to ignore a hang-up.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: received.append(number))

    services: list[Service] = []
    orphans = Orphans()
    try:
        services.extend(Service(role, restart=restart) for role in roles)
        announced = False
        while not received:
            for service in services:
                # Ctrl-C ends the children too, which is not an error.
                if service.child.is_alive() or not received:
                    service.check()
            orphans.reap(except_for={service.child.process.pid for service in services})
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
