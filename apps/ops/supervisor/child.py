"""Forks a supervisor's children, which share what it has imported instead of each importing it again."""

import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from apps.core.temp_folders import claim_scratch_folder
from apps.engine.programs.reaper import die_with_parent
from apps.ops.supervisor.roles import Role

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# A child closes these, or its siblings would not notice the supervisor's death.
_parent_sockets: WeakSet[socket.socket] = WeakSet()


class Child:
    def __init__(self, role: Role) -> None:
        self.role = role
        self._was_ready = False
        # The child writes here once it is ready, and learns from the end of the stream that we have died.
        self._parent_socket, child_socket = socket.socketpair()
        _parent_sockets.add(self._parent_socket)
        self.process = multiprocessing.get_context("fork").Process(target=_run, args=(role, child_socket))
        # Until the child has handlers of its own, ours would swallow a signal that is meant for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            child_socket.close()

    def is_ready(self) -> bool:
        """Return whether the child has reported that it is ready, even if it has ended since."""
        if not self._was_ready and select.select([self._parent_socket], [], [], 0)[0]:
            self._was_ready = bool(self._parent_socket.recv(1))
        return self._was_ready

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def describe_end(self) -> str:
        code = self.process.exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        return f"The {self.role.title} {how}"

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._parent_socket.close()


def name_process(name: str) -> None:
    """Set the name that `top` shows, on Linux. It keeps 15 characters."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def run_apart(prepare: Callable[[], object]) -> None:
    """Call a function in a forked process, so that no child inherits its connections, threads or garbage.

    If it raises, that process reports the error as the command would, and this one exits with its code.
    """
    if not (pid := os.fork()):
        die_with_parent()
        prepare()
        sys.exit()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both.
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.signal(signal.SIGINT, handler)
    if code:
        sys.exit(code if code > 0 else 128 - code)


def _run(role: Role, supervisor: socket.socket) -> None:
    name_process(role.process_name)
    for number in STOP_SIGNALS:
        # Ctrl-C reaches us as well as the supervisor, and should not print a traceback while we start.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for inherited in _parent_sockets:
        inherited.close()
    threading.Thread(target=_watch_parent, args=(supervisor,), daemon=True).start()
    with Path(os.devnull).open("r+") as nothing:
        for descriptor in (0, 1):  # Logs go to stderr; stdout would only carry Celery's banners.
            os.dup2(nothing.fileno(), descriptor)
    claim_scratch_folder()
    role.run(lambda: supervisor.send(b"."))


def _watch_parent(supervisor: socket.socket) -> None:
    try:
        supervisor.recv(1)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)
