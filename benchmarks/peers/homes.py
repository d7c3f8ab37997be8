"""A temporary home for an orchestrator, with the processes that run in it."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks.runs.shapes import WARM_UP, Ending, Runner, Shape, poll

DEFINITIONS = Path(__file__).with_name("definitions")

# Each way of running a peer, by its title.
Runners = dict[str, Runner]


class Home:
    def __init__(self, folder: Path, programs: Path, stack: ExitStack) -> None:
        self.folder, self._programs, self._stack = folder, programs, stack
        self._log = stack.enter_context((folder / "processes.log").open("a"))
        self._servers: list[subprocess.Popen[str]] = []
        # Nothing else is inherited: the shell may point to a real installation of the peer.
        self.env = {
            "PATH": os.pathsep.join([str(programs), os.defpath]),
            **dict.fromkeys(("HOME", "TMPDIR", "PYTHONPATH"), str(folder)),
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }

    def run(self, *command: object) -> None:
        with self._start(command) as process:
            if process.wait():
                raise SystemExit(f"{command[0]} failed.")

    def serve(self, *command: object) -> None:
        self._servers.append(self._stack.enter_context(self._start(command)))

    def call_directly(self, script: str, *arguments: str) -> "DirectCalls":
        process = self._start(("python", script, *arguments), talks=subprocess.PIPE)
        return DirectCalls(self._stack.enter_context(process))

    def connect(self, url: str) -> httpx.Client:
        hooks = {"response": [_check_response]}
        # A new connection each time, since servers close idle ones as the next request may be on its way.
        limits = httpx.Limits(max_keepalive_connections=0)
        client = httpx.Client(base_url=url, timeout=120, trust_env=False, event_hooks=hooks, limits=limits)
        return self._stack.enter_context(client)

    def wait_until(self, read: Callable[[], Any], what: str) -> Any:
        """Wait for `read` to give something true, while the servers start."""

        def attempt() -> Any:
            if any(server.poll() is not None for server in self._servers):
                raise SystemExit(f"A server ended while the benchmark waited for {what}.")
            with suppress(httpx.HTTPError):
                return read() or None
            return None

        return poll(attempt, what)

    @contextmanager
    def _start(self, command: Sequence[object], talks: int | None = None) -> Iterator[subprocess.Popen[str]]:
        program, *arguments = map(str, command)
        with subprocess.Popen(
            [self._programs / program, *arguments],
            env=self.env,
            cwd=self.folder,
            stdin=talks or subprocess.DEVNULL,
            stdout=talks or self._log,
            stderr=self._log,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                _kill_family(process)


class DirectCalls:
    """Runs workflows as library calls, in a process that has already imported them."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def start(self, workflow: str) -> str:
        assert self._process.stdin
        # Unbuffered: if the process has died, a buffer would fail again on closing and hide its log.
        os.write(self._process.stdin.fileno(), f"{workflow}\n".encode())
        return workflow

    def read_ending(self, run: str) -> Ending:
        assert self._process.stdout
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"The direct call of {run} failed.")
        return Ending(**json.loads(answer))


@contextmanager
def open_home(programs: Path, definitions: str, shapes: Sequence[Shape]) -> Iterator[Home]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="towpath-peer-")))
        for name in ("workload.py", definitions):
            shutil.copy(DEFINITIONS / name, folder)
        (folder / "shapes.json").write_text(
            json.dumps({each.name: each.needs for each in (WARM_UP, *shapes)})
        )
        try:
            yield Home(folder, programs, stack)
        except (Exception, SystemExit) as error:
            log = (folder / "processes.log").read_text(errors="replace")
            raise SystemExit(f"{log[-4000:]}\nAbove is the end of the peer's log. {error}") from error


def _check_response(response: httpx.Response) -> None:
    if response.is_error:
        raise httpx.HTTPError(f"{response.url} answered {response.status_code}: {response.read()[:500]!r}")


def _kill_family(process: subprocess.Popen[str]) -> None:
    """Its process group is not enough: orchestrators give runs and tasks groups of their own."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,sid="], text=True)
    rows = [tuple(map(int, line.split())) for line in listing.splitlines()]
    family = {pid for pid, _, session in rows if session == process.pid}
    while children := {pid for pid, parent, _ in rows if parent in family} - family:
        family |= children
    # Whole groups, which also hold whatever was started since the listing.
    for pid in family:
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(pid), signal.SIGKILL)
