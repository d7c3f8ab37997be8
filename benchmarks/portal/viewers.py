"""Stop and page loads while 100 people watch an active run. The aims at p95 are 1 s and 300 ms.

The viewers are different users, who poll as the browser's script does. Half have the run's page open, and the
rest are on Runs. Each round starts another run, loads each page as one more user, and stops that run during
its statement. A quiet poll finds nothing new; its CPU is the web server's and the portal database's.
"""

import argparse
import json
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from http.client import HTTPConnection
from itertools import cycle, product
from multiprocessing import get_context
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from apps.ops.startup import set_up_django
from benchmarks.harness import LASTING, STACKS, print_table, read_stat, stop_on_signals
from benchmarks.portal import fleet
from tests.support.open_page import OpenPage
from tests.support.processes import Towpath
from tests.support.servers import Postgres, Redis

ROLES = ("viewer", "operator", "editor", "admin")
SITE = "/t/tenant-00/"
WITH_RECORDS = "runs/?columns=id,workflow,started,status,duration,records"
QUIET_POLLS = 400
WATCHING_SECONDS = 15
SLOWDOWN = 4  # as in static/ui/live.js
SLOW_ROWS = "SELECT n FROM generate_series(1, 100) AS n, pg_sleep(0.5)"
WORKFLOWS = {
    "watched": {
        "for_each": {"connection": "pg", "query": "SELECT n FROM generate_series(1, 5000) AS n", "as": "n"},
        "copy": {
            "from": {"connection": "pg", "query": SLOW_ROWS},
            "to": {"connection": "pg", "table": "numbers", "mode": "append"},
        },
    },
    "sleeper": {"sql": {"connection": "pg", "run": "SELECT pg_sleep(300)", "writes": ["t"]}},
}


class Browser:
    """One connection that is kept alive. It counts the bytes of its answers, headers included."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self.connection, self.headers = HTTPConnection(urlsplit(url).netloc, timeout=120), headers
        self.requests = self.bytes = 0

    def get(self, path: str, headers: dict[str, str] | None = None, method: str = "GET") -> Any:
        for may_retry in True, False:
            try:
                self.connection.request(method, path, headers=self.headers | (headers or {}))
                response = self.connection.getresponse()
                break
            except ConnectionError:  # The server closes a connection that has been idle.
                self.connection.close()
                if not may_retry:
                    raise
        body = response.read()
        self.requests += 1
        self.bytes += (
            20 + len(body) + sum(len(name) + len(value) + 4 for name, value in response.getheaders())
        )
        return SimpleNamespace(status_code=response.status, text=body.decode())

    def call(self, method: str, path: str) -> Any:
        response = self.get(f"/api/v1/{path}", method=method)
        if response.status_code >= 400:
            raise SystemExit(f"{path}: {response.text}")
        return json.loads(response.text)


class Viewer:
    """Polls on the timetable of static/ui/live.js."""

    def __init__(self, browser: Browser, url: str) -> None:
        self.browser, self.page = browser, OpenPage(browser.get, url)
        self.updates = 0  # of the run's summary

    def watch(self, is_over: threading.Event) -> None:
        panels, not_before = self.page.panels, 0.0
        due = dict.fromkeys(panels, time.monotonic() + random.random())
        while not is_over.wait(max(min(due.values()), not_before) - time.monotonic()):
            began = time.monotonic()
            names = [name for name in panels if due[name] < began + 0.5]
            answer = self.page.poll(names)
            not_before = began + (1 + SLOWDOWN) * (time.monotonic() - began)
            if answer.keys() - {"panels"}:
                raise SystemExit(f"A viewer was sent away: {answer}")
            for name in names:
                news = answer.get("panels", {}).get(name, {})
                due[name] = began + (
                    0 if "changed" in news else 1 if "behind" in news else panels[name].every
                )
                not_before = 0 if "changed" in news else not_before
                self.updates += name == "summary" and "patches" in news


class Site:
    def __init__(self, towpath: Any, source_url: str, viewers: int) -> None:
        from django.contrib.auth.models import User
        from django.test import Client

        from apps.connections.services import add_connection
        from apps.permissions.members import command_line_member, set_member
        from apps.tenants.models import Tenant
        from apps.workflows.services import apply_workflow

        admin = command_line_member(Tenant.objects.get(slug="tenant-00"))
        add_connection(member=admin, name="pg", url=source_url)
        for name, step in WORKFLOWS.items():
            apply_workflow(member=admin, source=json.dumps({"name": name, "steps": [{"id": name, **step}]}))
        self.cookies = []
        for number, role in zip(range(viewers + 1), cycle(ROLES)):
            user, client = User.objects.create(username=f"viewer-{number}"), Client()
            set_member(member=admin, user=user, role=role)
            client.force_login(user)
            self.cookies.append({"Cookie": f"sessionid={client.cookies['sessionid'].value}"})
        token = towpath.run("token", "add", "analyst", "--tenant", "tenant-00").stdout.strip()
        self.server = towpath.up(**LASTING)
        self.api = Browser(self.server.url, {"Authorization": f"Bearer {token}"})
        self.reader = Browser(self.server.url, self.cookies.pop())

    def read_cpu_ms(self, *, with_database: bool = False) -> float:
        """What the web server has used so far, and perhaps its sessions on the portal's PostgreSQL."""
        from django.db import connection

        pids = [pid for pid, command in self.server.members().items() if "towpath-web" in command]
        if with_database and connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pid FROM pg_stat_activity WHERE datname = current_database()")
                pids += [pid for (pid,) in cursor.fetchall() if Path(f"/proc/{pid}").exists()]
        return (
            1000
            * sum(int(ticks) for pid in pids for ticks in read_stat(pid)[11:13])
            / os.sysconf("SC_CLK_TCK")
        )

    def wait(self, run: int, is_there: Callable[[Any], object], path: str = "") -> None:
        deadline = time.monotonic() + 120
        while not is_there(found := self.api.call("GET", f"runs/{run}/{path}")):
            if time.monotonic() > deadline:
                raise SystemExit(f"Run {run} is stuck: {found}")
            time.sleep(0.05)

    def time_stop(self, run: int) -> float:
        began = time.monotonic()
        self.api.call("POST", f"runs/{run}/stop/")
        self.wait(run, lambda found: found["status"] == "cancelled")
        return time.monotonic() - began

    def measure_quiet_polls(self, pages: dict[str, str]) -> dict[str, str]:
        figures = {}
        for name, url in pages.items():
            page = OpenPage(self.reader.get, url)
            for _ in range(QUIET_POLLS // 4):  # until each of the server's threads is warm
                page.catch_up()
            cpu, size = self.read_cpu_ms(with_database=True), self.reader.bytes
            answers = [page.poll() for _ in range(QUIET_POLLS)]
            cpu, size = self.read_cpu_ms(with_database=True) - cpu, self.reader.bytes - size
            print(name, "had news in", sum(map(bool, answers)), "quiet polls")
            figures[f"a quiet poll of {name}: CPU ms / bytes"] = (
                f"{cpu / QUIET_POLLS:.1f} / {size // QUIET_POLLS}"
            )
        return figures

    def measure_actions(self, pages: dict[str, str], rounds: int, label: str) -> dict[str, str]:
        """In each round, start a run, load each page twice, and stop the run during its statement."""
        stops, loads = [], {name: list[float]() for name in pages}
        for _ in range(rounds):
            run = self.api.call("POST", "workflows/sleeper/run/")["id"]
            self.wait(run, lambda found: found["status"] == "running")
            for _, (name, url) in product(range(2), pages.items()):
                began = time.monotonic()
                if (status := self.reader.get(url).status_code) != 200:
                    raise SystemExit(f"{url} answered {status}.")
                loads[name].append(1000 * (time.monotonic() - began))
            stops.append(self.time_stop(run))
        figures = {f"{label}: {name}, p95 ms": f"{find_p95(times):.0f}" for name, times in loads.items()}
        return {f"{label}: Stop, p95 s": f"{find_p95(stops):.2f}", **figures}

    @contextmanager
    def open_viewers(self, urls: list[str]) -> Iterator[list[Viewer]]:
        # Each role opens each address.
        viewers = [
            Viewer(Browser(self.server.url, cookie), urls[number // len(ROLES) % len(urls)])
            for number, cookie in enumerate(self.cookies)
        ]
        is_over = threading.Event()
        with ThreadPoolExecutor(len(viewers)) as pool:
            watching = [pool.submit(viewer.watch, is_over) for viewer in viewers]
            try:
                time.sleep(5)
                yield viewers
            finally:
                is_over.set()
        for one in watching:
            one.result()

    def measure_watching(self, viewers: list[Viewer]) -> dict[str, str]:
        on_run = [one for one in viewers if "summary" in one.page.panels]

        def read() -> list[float]:
            polls, size = (
                sum(getattr(one.browser, name) for one in viewers) for name in ("requests", "bytes")
            )
            return [time.monotonic(), self.read_cpu_ms(), polls, size, sum(one.updates for one in on_run)]

        before = read()
        time.sleep(WATCHING_SECONDS)
        seconds, cpu, polls, size, updates = (new - old for old, new in zip(before, read(), strict=True))
        pause = seconds * len(on_run) / updates if updates else math.inf
        return {
            "watched: polls a second": f"{polls / seconds:.0f}",
            "watched: a poll's CPU ms / bytes": f"{cpu / polls:.1f} / {size / polls:,.0f}",
            "watched: seconds between a viewer's new counts": f"{pause:.1f}",
        }


def find_p95(values: list[float]) -> float:
    return quantiles(values, n=20, method="inclusive")[-1]


def fill(runs: int, workflows: int) -> None:
    from django.utils import timezone

    from apps.nodes.models import Node
    from apps.ops import database
    from apps.runs.models import Run

    database.migrate()
    fleet.generate(runs, tenants=2, workflows=workflows)
    for model in Run, Node:
        model.objects.filter(status="running").update(status="success", finished_at=timezone.now())
    fleet.fail(5)


def measure(stack: str, workflows: int, options: argparse.Namespace) -> dict[str, str]:
    """Django's settings are fixed once they are read, so each call needs a process of its own."""
    with redirect_stdout(sys.stderr), ExitStack() as exits:
        folder = exits.enter_context(TemporaryDirectory(prefix="towpath-bench-"))
        postgres = exits.enter_context(Postgres().running())
        os.environ.update(TOWPATH_HOME=folder, DATABASE_URL="", REDIS_URL="")
        if stack == "production":
            os.environ["DATABASE_URL"] = postgres.create_database()
            os.environ["REDIS_URL"] = exits.enter_context(Redis().running()).url
        set_up_django()
        fill(options.runs, workflows)
        site = Site(exits.enter_context(Towpath(cwd=folder)), postgres.create_database(), options.viewers)

        def list_pages(run: int) -> dict[str, str]:
            return {"Runs": f"{SITE}runs/", "a run's page": f"{SITE}runs/{run}/", "home": SITE}

        ended = site.api.call("POST", "workflows/sleeper/run/")["id"]
        site.time_stop(ended)
        figures = site.measure_quiet_polls(list_pages(ended))

        run = site.api.call("POST", "workflows/watched/run/")["id"]
        site.wait(run, lambda found: found["rows"]["loaded"])
        pages = list_pages(run)
        figures |= site.measure_actions(pages, options.rounds, "unwatched")
        own = pages["a run's page"]
        with site.open_viewers([pages["Runs"], own, SITE + WITH_RECORDS, own]) as viewers:
            figures |= site.measure_actions(pages, options.rounds, "watched")
            figures |= site.measure_watching(viewers)
            figures["watched: Stop of the watched run, s"] = f"{site.time_stop(run):.2f}"
        print(stack, workflows, figures, flush=True)
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--viewers", type=int, default=100, help="8 at least")
    parser.add_argument("--workflows", type=int, nargs="+", default=[20, 2000])
    parser.add_argument("--runs", type=int, default=100_000, help="of history, three in ten in the tenant")
    parser.add_argument("--rounds", type=int, default=20, help="each has a Stop and two loads of each page")
    parser.add_argument("--stack", choices=STACKS, help="both, unless given")
    options = parser.parse_args()
    columns = {}
    for stack, workflows in product([options.stack] if options.stack else STACKS, options.workflows):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            columns[f"{stack}, {workflows:,}"] = pool.submit(measure, stack, workflows, options).result()
    rows = [[name, *(one[name] for one in columns.values())] for name in next(iter(columns.values()))]
    print_table([f"{options.viewers} viewers; stack, workflows", *columns], rows)


if __name__ == "__main__":
    stop_on_signals()
    main()
