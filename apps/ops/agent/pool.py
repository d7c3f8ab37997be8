"""The agent's child processes. They are forked when there is work, and ended when they have been idle."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

from apps.core.temp_folders import delete_abandoned_folders
from apps.engine.connection_pool import ConnectionPool
from apps.engine.programs.reaper import die_with_parent
from apps.engine.worker.wire import Claim, Question
from apps.ops.supervisor.child import STOP_SIGNALS, Child
from apps.ops.supervisor.orphans import Orphans
from apps.ops.supervisor.roles import Ready, Role

PROCESS_NAME = "towpath-step"  # as `top` shows it
IDLE_SECONDS = 10.0
# A replicate step's next table comes well within this. No customer's server keeps an idle session longer.
KEEP_CONNECTIONS_SECONDS = 2.0

Task = Claim | Question
# Does a task in a child, and returns whether the portal knows how it ended.
Perform = Callable[[Task, ConnectionPool], bool]

logger = logging.getLogger(__name__)


class Process:
    """One child, which does one task at a time."""

    def __init__(self, serve: Callable[[Connection, Ready], None]) -> None:
        self.task: Task | None = None
        self.idle_since = time.monotonic()
        self.channel, theirs = multiprocessing.Pipe()
        with theirs:
            self.child = Child(Role("step's process", PROCESS_NAME, partial(serve, theirs)))

    def describe_end(self) -> str:
        if self.child.process.exitcode == -signal.SIGALRM:
            return "The step's process hung, so the agent ended it."
        is_killed = self.child.process.exitcode == -signal.SIGKILL
        return f"{self.child.describe_end()}{', perhaps for lack of memory' if is_killed else ''}."


class Pool:
    def __init__(self, perform: Perform, on_fork: Callable[[], None]) -> None:
        self._serve = partial(_serve, perform, on_fork)
        self._processes: list[Process] = []
        self._orphans = Orphans()
        delete_abandoned_folders()

    @property
    def tasks(self) -> list[Task]:
        return [one.task for one in self._processes if one.task]

    def start(self, task: Task) -> None:
        """Give the task to a child. Raise OSError if none can be forked."""
        idle = [one for one in self._processes if not one.task and one.child.is_alive()]
        if idle:
            # The last to finish may hold this step's connections, and the others can then end.
            process = max(idle, key=lambda one: one.idle_since)
        else:
            self._processes.append(process := Process(self._serve))
        process.task = task
        with suppress(OSError):  # It has just died, as `collect` will report.
            process.channel.send(task)

    def collect(self, seconds: float) -> Iterator[tuple[Task, bool, str]]:
        """Wait at most so long, and yield each task that is over.

        With it come whether the portal knows how it ended, and what became of its process if that died.
        """
        ready = wait([one.channel for one in self._processes], seconds)
        for process in list(self._processes):
            task = process.task
            if process.channel in ready:
                try:
                    is_reported, death = process.channel.recv(), ""
                    process.task, process.idle_since = None, time.monotonic()
                except (EOFError, OSError):
                    self._end(process)
                    is_reported, death = False, process.describe_end()
                if task:
                    yield task, is_reported, death
            elif not task and time.monotonic() - process.idle_since > IDLE_SECONDS:
                self._end(process)
        self._orphans.reap(except_for={one.child.process.pid or 0 for one in self._processes})

    def close(self) -> None:
        """End every child, and whatever their programs left running."""
        for process in list(self._processes):
            self._end(process)
        self._orphans.end_all()
        delete_abandoned_folders()

    def _end(self, process: Process) -> None:
        self._processes.remove(process)
        process.child.kill()
        process.channel.close()
        delete_abandoned_folders()


def _serve(perform: Perform, on_fork: Callable[[], None], channel: Connection, ready: Ready) -> None:
    # `Child` watches its parent from a thread, which a call that holds the interpreter would stall.
    die_with_parent()
    with suppress(OSError):  # Short of memory, Linux then ends a step, and not the agent.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A terminal or a service manager sends these to every process, but only the agent decides when to stop.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    on_fork()
    with closing(ConnectionPool()) as connections:
        while True:
            if not channel.poll(KEEP_CONNECTIONS_SECONDS):
                connections.close()
            channel.send(perform(channel.recv(), connections))
