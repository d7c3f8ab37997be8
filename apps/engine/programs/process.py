"""Runs a program under the reaper, which ends whatever it leaves running, and reads what it prints."""

import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from apps.engine.errors import StepError
from apps.engine.programs.catalog import Program
from apps.engine.programs.transcript import Transcript
from apps.engine.ssh.tunnel import Tunnel

REAPER = str(Path(__file__).with_name("reaper.py"))
POLL_SECONDS = 0.05
CHUNK_BYTES = 65_536
# A program that flushes each line would otherwise wake the reader for every one.
GATHER_SECONDS = 0.002


def make_scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="towpath-", ignore_cleanup_errors=True)


def run_process(
    command: Sequence[str],
    name: str,
    program: Program,
    scratch: str,
    environment: dict[str, str],
    transcript: Transcript,
    *,
    files: Sequence[int] = (),
    take_output: Callable[[bytes], None] | None = None,
    tick: Callable[[], None] = lambda: None,
    tunnel: Tunnel | None = None,
) -> int:
    """Log the program's output, and return its exit code once all that it started has ended.

    With `take_output`, standard output goes there, and only standard error is logged. `tick` is called
    several times a second. If either raises, the program is ended.
    """
    transcript.monitor.check()
    try:
        reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", REAPER, scratch, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if take_output else subprocess.STDOUT,
            cwd=program.folder or scratch,
            env=environment,
            pass_fds=files,
            # A signal to the worker's whole group must leave the reaper alive to clear up.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        message = f"{name} cannot be started: {cause}. Ask a site admin to check how it is installed."
        raise StepError("program_failed", message) from None
    with reaper, closing(transcript):
        pipes = (reaper.stdout, take_output or transcript.add), (reaper.stderr, transcript.add)
        try:
            if tunnel:
                tunnel.admit(reaper.pid, with_descendants=True)
            _read_pipes(reaper, {pipe.fileno(): take for pipe, take in pipes if pipe}, transcript, tick)
        except BaseException:
            _tell_to_stop(reaper)
            reaper.wait()
            raise
        return reaper.wait()


def _tell_to_stop(reaper: "subprocess.Popen[bytes]") -> None:
    assert reaper.stdin
    with suppress(BrokenPipeError):
        reaper.stdin.write(b"stop")


def _read_pipes(
    reaper: "subprocess.Popen[bytes]",
    takers: dict[int, Callable[[bytes], None]],
    transcript: Transcript,
    tick: Callable[[], None],
) -> None:
    pipes = select.poll()
    for descriptor in takers:
        pipes.register(descriptor, select.POLLIN)
    is_told = False
    while takers:
        if transcript.monitor.stopped.is_set() and not is_told:
            is_told = True
            _tell_to_stop(reaper)
        tick()
        ended = reaper.poll() is not None
        ready, size = pipes.poll(POLL_SECONDS * 1000), 0
        if ended and not ready:
            break
        for descriptor, _ in ready:
            if chunk := os.read(descriptor, CHUNK_BYTES):
                size += len(chunk)
                takers[descriptor](chunk)
            else:
                pipes.unregister(descriptor)
                del takers[descriptor]
        if 0 < size < CHUNK_BYTES // 4:
            time.sleep(GATHER_SECONDS)
