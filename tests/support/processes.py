"""The real `towpath` command, in processes of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import stack
from tests.support.waiting import wait_for

PROGRAM = Path(sys.executable).with_name("towpath")


class Process:
    """A command that keeps running. It leads a process group, which holds everything that it starts."""

    def __init__(self, command, *, env, cwd=None):
        self._log = tempfile.NamedTemporaryFile("ab", prefix="towpath-log-")  # noqa: SIM115 (see close)
        self.popen = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def url(self):
        return re.search(r"is ready at (\S+)/", self.output)[1]

    def wait_until_ready(self):
        wait_for(lambda: " is ready" in self.output or self.popen.poll() is not None, timeout=120)
        assert self.popen.poll() is None, self.output
        return self

    def members(self):
        """The name and command line of each living process in the group, by process id."""
        listing = subprocess.check_output(
            ["ps", "-A", "-ww", "-o", "pgid=,pid=,stat=,comm=,args="], text=True
        )
        rows = (line.split(maxsplit=3) for line in listing.splitlines())
        return {int(row[1]): row[3] for row in rows if int(row[0]) == self.popen.pid and row[2][0] != "Z"}

    def signal(self, number):
        """Signal the whole group, as a terminal does. SIGSTOP freezes a worker and SIGCONT wakes it."""
        os.killpg(self.popen.pid, number)

    def stop(self):
        """Press Ctrl-C and return the exit code."""
        self.signal(signal.SIGINT)
        return self.popen.wait(timeout=60)

    def kill(self):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.popen.wait()

    def close(self):
        self.kill()
        # pytest shows this when the test has failed.
        print(f"--- {' '.join(map(str, self.popen.args))}\n{self.output}")
        self._log.close()


class Towpath:
    """Drives the command with the given environment, and ends what it started on leaving `with`."""

    def __init__(self, *, program=PROGRAM, cwd=None, **env):
        self.program, self.cwd = program, cwd
        self.env = os.environ | {name: str(value) for name, value in env.items()}
        # With this set, every process would compile every module again.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._started:
            process.close()

    def run(self, *arguments, input="", expect=0):
        """Run a command to its end and check its exit code."""
        command = [self.program, *map(str, arguments)]
        result = subprocess.run(
            command, env=self.env, cwd=self.cwd, input=input, capture_output=True, text=True
        )
        assert result.returncode == expect, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def start(self, *arguments, **env):
        env = self.env | {name: str(value) for name, value in env.items()}
        self._started.append(Process([self.program, *map(str, arguments)], env=env, cwd=self.cwd))
        return self._started[-1]

    def up(self, *arguments, **env):
        return self.start("up", "--port", 0, *arguments, **env).wait_until_ready()


def start_agent_process(url, token, home, *arguments, prefix=(), **env):
    """Start an agent that has none of the portal's environment. `home` is its HOME, and holds its TMPDIR."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    own = {
        "HOME": home,
        "TMPDIR": home / "tmp",
        "TOWPATH_AGENT_TOKEN": token,
        "TOWPATH_FILE_QUIET_SECONDS": 0,
    }
    command = [*prefix, PROGRAM, "agent", "run", "--url", url, *map(str, arguments)]
    return Process(command, env=kept | {name: str(value) for name, value in (own | env).items()}, cwd=home)


@pytest.fixture
def towpath(request, tmp_path):
    """The command with an empty home, and on the production stack an empty database and broker."""
    env = {"TOWPATH_HOME": tmp_path / "home"}
    if stack.PRODUCTION:
        env["DATABASE_URL"] = request.getfixturevalue("postgres_url")
        env["REDIS_URL"] = request.getfixturevalue("redis_url")
    with Towpath(cwd=tmp_path, **env) as command:
        yield command


@pytest.fixture
def portal_command(transactional_db):
    """The command on the test's own database and broker."""
    with Towpath() as command:
        yield command


@pytest.fixture
def start_worker(portal_command):
    """`start_worker("--concurrency", 1, TOWPATH_LEASE_SECONDS=2)` returns a Process that is ready."""
    return lambda *arguments, **env: portal_command.start("worker", *arguments, **env).wait_until_ready()


@pytest.fixture
def start_scheduler(portal_command):
    return lambda **env: portal_command.start("beat", **env).wait_until_ready()


@pytest.fixture
def worker(start_worker):
    return start_worker("--concurrency", 2)
