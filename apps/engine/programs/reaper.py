"""A script that stands between a worker and a program, so that nothing of the program outlives its step.

Its input is a pipe that only the worker holds. The worker writes to it on Stop, and it closes when the
worker is killed. Arguments: a scratch folder to delete if the worker has gone, then the program and its
own arguments.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 0.5
CANNOT_START = 127


def list_children() -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(stat.parent.name))
    return children


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def end_all(program: "subprocess.Popen[bytes]") -> None:
    signal_group(program.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        program.wait(GRACE_SECONDS)
    signal_group(program.pid, signal.SIGKILL)
    program.wait()
    # Those that left the group become this process's children as their parents die.
    with suppress(ChildProcessError, PermissionError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in list_children():
                    os.kill(child, signal.SIGKILL)
                time.sleep(0.005)


def die_with_parent() -> None:
    """On Linux, have the kernel kill this process when the thread that forked it ends."""
    _set_option(PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """On Linux, become the parent of every descendant whose own parent has died."""
    _set_option(PR_SET_CHILD_SUBREAPER, 1)


def _set_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def supervise(command: list[str]) -> int:
    adopt_orphans()
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: received.append(number))
    try:
        program = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            close_fds=False,
            process_group=0,
            preexec_fn=die_with_parent,
        )
    except OSError as error:
        sys.stderr.write(f"{command[0]} cannot be started: {error.strerror}.\n")
        return CANNOT_START
    try:
        while program.poll() is None and not received and not select.select([sys.stdin], [], [], 0.02)[0]:
            pass
    finally:
        end_all(program)
    if received:  # A program may answer the signal by exiting with 0, with its work half done.
        return 128 + received[0]
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


def is_orphaned() -> bool:
    os.set_blocking(0, False)
    with suppress(BlockingIOError):
        while os.read(0, 64):
            pass
        return True
    return False


if __name__ == "__main__":
    try:
        sys.exit(supervise(sys.argv[2:]))
    finally:
        if is_orphaned():  # Otherwise the worker may yet read what the program left there.
            shutil.rmtree(sys.argv[1], ignore_errors=True)
