"""What every benchmark needs: a database of its own, a running Towpath, and a table of results."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.processes import Towpath
from tests.support.servers import Postgres, Redis

TENANT = ("--tenant", "bench")
STACKS = ("embedded", "production")
# Figures are read from a site's processes, so they must not end when they are idle.
LASTING = {"TOWPATH_IDLE_SECONDS": 86400}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float = 0
    cpu_seconds: float = 0
    rows: dict[str, int] = field(default_factory=dict)


class Site:
    """`towpath up` with one tenant, which has the connection `lite` and any in `urls`."""

    def __init__(self, folder: Path, towpath: Any, *up_options: object, **urls: str) -> None:
        self.towpath, self.up_options = towpath, up_options
        self.files = folder / "files"
        self.files.mkdir(exist_ok=True)
        self.sqlite_path = self.files / "lite.db"
        towpath.run("tenant", "add", "bench")
        towpath.run("user", "add", "bench", *TENANT, "--role", "admin")
        self.token = towpath.run("token", "add", "bench", *TENANT).stdout.strip()
        for name, url in {"lite": f"sqlite:///{self.sqlite_path}", **urls}.items():
            towpath.run("connection", "add", name, url, *TENANT)
        self.server = towpath.up(*up_options, **LASTING)

    def apply(self, workflows: dict[str, list[dict[str, Any]]], **keys: Any) -> None:
        """Save workflows, given as each name's steps."""
        for name, steps in workflows.items():
            self.call("POST", "workflows/", definition=json.dumps({"name": name, "steps": steps, **keys}))

    def call(self, method: str, path: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        content = json.dumps(body).encode() if body else None
        request = Request(f"{self.server.url}/api/v1/{path}", content, headers, method=method)
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return json.load(response)
        except HTTPError as error:
            raise SystemExit(f"{method} {path} answered {error.code}: {error.read().decode()}") from None

    def run(
        self, workflow: str, *endings: str, action: str = "run", limit_seconds: float = 3600
    ) -> Measurement:
        """Time a run on the workers, from the request that starts it to its end, by default as Success."""
        cpu_before, started = self.read_cpu_seconds(), time.time()
        run = self.call("POST", f"workflows/{workflow}/{action}/")
        while not run["finished_at"]:
            if time.time() - started > limit_seconds:
                self.call("POST", f"runs/{run['id']}/stop/")
                raise SystemExit(f"{workflow} was stopped after {limit_seconds:g} seconds.")
            time.sleep(0.25)
            run = self.call("GET", f"runs/{run['id']}/")
        if run["status"] not in (endings or ["success"]):
            raise SystemExit(f"{workflow} ended as {run['status']}: {run['error']}")
        seconds = datetime.fromisoformat(run["finished_at"]).timestamp() - started
        return Measurement(seconds, self.read_peak_mb(), self.read_cpu_seconds() - cpu_before, run["rows"])

    def restart(self, *, lasting: bool = True) -> None:
        """Replace every process, so that none holds memory from earlier runs."""
        self.server.stop()
        self.server = self.towpath.up(*self.up_options, **(LASTING if lasting else {}))

    def list_workers(self) -> list[int]:
        return [pid for pid, command in self.server.members().items() if "towpath-worker" in command]

    def read_peak_mb(self) -> float:
        return max(map(read_peak_mb, self.list_workers()))

    def read_cpu_seconds(self) -> float:
        """What the workers have used so far. Other work on the machine disturbs it less than the clock."""
        return sum(map(read_cpu_seconds, self.list_workers()))


class Bench(Site):
    """A site with one worker process, and the connections `pg`, `lite` and `files`."""

    def __init__(self, folder: Path, postgres_url: str, towpath: Any) -> None:
        self.postgres_url = postgres_url
        super().__init__(folder, towpath, "--concurrency", 1, pg=postgres_url, files=f"file://{folder}/files")

    def psql_command(self, *statements: str) -> list[str]:
        return render_psql(self.postgres_url, *statements)

    def psql(self, *statements: str) -> float:
        return time_pipe(self.psql_command(*statements))

    def find_pool_process(self) -> int:
        """The one that runs nodes. The other worker process is its parent."""
        workers = self.list_workers()
        [pid] = [pid for pid in workers if int(read_stat(pid)[1]) in workers]
        return pid


def read_stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the program's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def read_cpu_seconds(pid: int) -> float:
    """The processor time of a process and of its children that have ended, or 0 once it has ended itself."""
    with suppress(OSError):
        # This is the id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
        own = time.clock_gettime(~pid << 3 | 2)
        return own + sum(map(int, read_stat(pid)[13:15])) / os.sysconf("SC_CLK_TCK")
    return 0


def weigh(pids: Iterable[int], size: str = "Pss") -> float:
    """The MB of some processes together. Rss counts a shared page in each process, and Pss divides it."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.findall(rf"^{size}:\s*(\d+)", text, re.MULTILINE)[0]) for text in texts) / 1024


def read_peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def stop_on_signals() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C. Servers are stopped only when an exception leaves their `with`."""

    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # A second signal would cut the cleaning up short.
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)


@contextmanager
def _open_command(*, production: bool) -> Iterator[tuple[Path, Any]]:
    """A folder, and the `towpath` command. With `production`, it has a PostgreSQL and a Redis of its own."""
    # On closing, each process prints its log, which must stay out of the results.
    with (
        redirect_stdout(sys.stderr),
        TemporaryDirectory(prefix="towpath-bench-") as folder,
        ExitStack() as servers,
        Towpath(cwd=folder, TOWPATH_HOME=Path(folder, "home")) as towpath,
    ):
        # The portal must be the temporary one, whatever the shell points to.
        for name in ("DATABASE_URL", "REDIS_URL"):
            towpath.env.pop(name, None)
        if production:
            towpath.env["DATABASE_URL"] = servers.enter_context(Postgres().running()).create_database()
            towpath.env["REDIS_URL"] = servers.enter_context(Redis().running()).url
            towpath.run("migrate")
        yield Path(folder), towpath


@contextmanager
def open_site(*, production: bool = False, **urls: str) -> Iterator[Site]:
    with _open_command(production=production) as (folder, towpath):
        yield Site(folder, towpath, **urls)


@contextmanager
def open_bench(*, production: bool = False) -> Iterator[Bench]:
    with Postgres().running() as postgres, _open_command(production=production) as (folder, towpath):
        yield Bench(folder, postgres.create_database(), towpath)


def render_psql(url: str, *statements: str) -> list[str]:
    return ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", url, *(f"-c{sql}" for sql in statements)]


def time_pipe(*commands: Sequence[str]) -> float:
    """The seconds that some commands take, each reading the output of the one before."""
    started = time.monotonic()
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        for command in commands:
            feed = processes[-1].stdout if processes else None
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdin=feed, stdout=subprocess.PIPE))
            )
            stack.callback(processes[-1].kill)
            if feed:
                feed.close()
        processes[-1].communicate()
        codes = [process.wait() for process in processes]
    if any(codes):
        raise SystemExit(f"{commands[0][0]} failed.")
    return time.monotonic() - started


def rate(theirs: float, ours: float, limit: float) -> list[str]:
    """Return the cells for two timings, their ratio, the highest ratio allowed, and whether it is met."""
    ratio = ours / theirs
    return [f"{theirs:.2f}", f"{ours:.2f}", f"{ratio:.2f}", f"{limit:g}", "yes" if ratio <= limit else "NO"]


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0]}, {memory_gb:.0f} GB, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: TextIO | None = None) -> None:
    print(f"{describe_machine()}\n", file=file)
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cell.replace("|", r"\|") for cell in row), "|", file=file)
    print(file=file, flush=True)
