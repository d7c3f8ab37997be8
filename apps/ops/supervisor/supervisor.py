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
# The wait before a restart doubles up to this, and starts afresh once a child has lasted as long.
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


def workers(*, agent: str, concurrency: int) -> list[Role]:
    # Settling has a process of its own, so that Stop works while every other one is busy loading.
    roles = [
        Role("worker", "work", (f"work.{agent}", str(concurrency)), extra_grace_seconds=HAND_BACK_SECONDS),
        Role("settling worker", "work", (f"settle.{agent}", "2")),
    ]
    # Exports wait for no load, and hold up no settling. Other agents may lack the portal's storage.
    return [*roles, Role("export worker", "work", ("export.default", "1"))] if agent == "default" else roles


def clock() -> list[Role]:
    return [Role("clock", "tick")]


class Child:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.started_at = time.monotonic()
        self._was_ready = False
        # The child writes here once it is ready, and learns from the end of the stream that we have died.
        self._lifeline, theirs = socket.socketpair()
        # Without -P, a config/ folder in the current directory would be imported in place of ours.
        python = [sys.executable, "-P", "-m", "apps.ops.supervisor.child"]
        with theirs:
            self.process = subprocess.Popen(
                [*python, str(theirs.fileno()), role.function, *role.arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # Logs go to stderr; this would only carry Celery's banners.
                pass_fds=(theirs.fileno(), *role.sockets),
            )

    def is_ready(self) -> bool:
        """Whether it has said so, even if it has ended since."""
        if not self._was_ready and select.select([self._lifeline], [], [], 0)[0]:
            self._was_ready = bool(self._lifeline.recv(1))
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
        self._lifeline.close()


class Post:
    """Keeps one role filled."""

    def __init__(self, role: Role, *, restart: bool) -> None:
        self.child = Child(role)
        self._restart = restart
        self._has_been_ready = False
        self._backoff_seconds = 0.5
        self._restart_at: float | None = None

    def is_working(self) -> bool:
        return self._restart_at is None and self.child.is_ready() and self.child.is_alive()

    def tend(self) -> None:
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.child, self._restart_at = Child(self.child.role), None
            return
        if self.child.is_alive():
            return
        # One that has never worked is most likely set up wrongly, which no restart would mend.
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

    posts: list[Post] = []
    orphans = Orphans()
    try:
        posts.extend(Post(role, restart=restart) for role in roles)
        announced = False
        while not received:
            for post in posts:
                # Ctrl-C ends the children too, which is no fault.
                if post.child.is_alive() or not received:
                    post.tend()
            orphans.reap(except_for={post.child.process.pid for post in posts})
            working = [post.child.role for post in posts if post.is_working()]
            on_poll(working)
            if not announced and len(working) == len(posts):
                on_ready()
                announced = True
            time.sleep(POLL_SECONDS)
        with suppress(OSError):  # The terminal may have gone.
            on_stop()
    finally:
        _stop(
            [post.child for post in posts], grace_seconds=grace_seconds, is_urgent=lambda: len(received) > 1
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
