"""Runs child processes as one: they are ready together, and none outlives the others or their parent."""

import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

POLL_SECONDS = 0.1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ChildEnded(Exception):
    """A child ended although nobody asked it to."""


@dataclass(frozen=True)
class Role:
    """What one child does: a function of config.processes.child, and its arguments."""

    title: str
    function: str
    arguments: tuple[str, ...] = ()
    sockets: tuple[int, ...] = ()


def web(listener: socket.socket, *, processes: int) -> list[Role]:
    return [Role("web server", "serve", (str(listener.fileno()), str(processes)), (listener.fileno(),))]


def workers(*, agent: str, concurrency: int) -> list[Role]:
    # Settling has a process of its own, so that Stop works while every other one is busy loading.
    return [
        Role("worker", "work", (f"work.{agent}", str(concurrency))),
        Role("settling worker", "work", (f"settle.{agent}", "2")),
    ]


def clock() -> list[Role]:
    return [Role("clock", "tick")]


class Child:
    def __init__(self, role: Role) -> None:
        self.role = role
        # The child writes here once it is ready, and learns from the end of the stream that we have died.
        self._lifeline, theirs = socket.socketpair()
        # Without -P, a config/ folder in the current directory would be imported in place of ours.
        python = [sys.executable, "-P", "-m", "config.processes.child"]
        with theirs:
            self.process = subprocess.Popen(
                [*python, str(theirs.fileno()), role.function, *role.arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # Logs go to stderr; this would only carry Celery's banners.
                pass_fds=(theirs.fileno(), *role.sockets),
            )

    def is_ready(self) -> bool:
        readable, _, _ = select.select([self._lifeline], [], [], 0)
        return bool(readable and self._lifeline.recv(1, socket.MSG_PEEK))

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


def supervise(
    roles: Sequence[Role], *, grace_seconds: float, on_ready: Callable[[], None], on_stop: Callable[[], None]
) -> None:
    """Run until a signal says to stop, or raise ChildEnded. A second signal cuts the grace period short."""
    received: list[int] = []
    for number in STOP_SIGNALS:
        # nohup asks us to ignore a hang-up.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: received.append(number))

    children: list[Child] = []
    try:
        children.extend(Child(role) for role in roles)
        announced = False
        while not received:
            if (ended := next((child for child in children if not child.is_alive()), None)) and not received:
                raise ChildEnded(f"{ended.describe_end()}, so Towpath has stopped.")
            if not announced and all(child.is_ready() for child in children):
                on_ready()
                announced = True
            time.sleep(POLL_SECONDS)
        with suppress(OSError):  # The terminal may have gone.
            on_stop()
    finally:
        _stop(children, grace_seconds=grace_seconds, is_urgent=lambda: len(received) > 1)


def _stop(children: Sequence[Child], *, grace_seconds: float, is_urgent: Callable[[], bool]) -> None:
    deadline = time.monotonic() + grace_seconds
    for child in children:
        child.process.terminate()
    while any(child.is_alive() for child in children) and time.monotonic() < deadline and not is_urgent():
        time.sleep(POLL_SECONDS / 4)
    for child in children:
        child.kill()
