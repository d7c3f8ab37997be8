"""The servers, processes and tenants under test."""

import json
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psycopg

from benchmarks.soak.services import AgentMachine, AgentService, Service
from benchmarks.soak.workflows import (
    AGENT,
    ARCHIVE,
    ARCHIVE_TENANTS,
    SOURCE_TABLES,
    Tenant,
    define_stream,
    define_workflows,
)
from tests.support.processes import Towpath
from tests.support.programs import free_port
from tests.support.servers import Postgres, Redis

ROOT = Path(__file__).parents[2]
COUNT_RUNS = "SELECT count(finished_at) FROM runs_run WHERE status NOT IN ('skipped', 'no_work')"


@dataclass(frozen=True)
class Size:
    tenants: int = 50
    runs: int = 2000
    workers: int = 3
    agents: int = 2  # processes of the one remote agent
    concurrency: int = 4
    clocks: int = 2  # schedulers
    lease_seconds: float = 20  # Towpath's default
    schedule_seconds: int = 40  # the shortest interval; the longest is twice that
    runs_per_fault: float = 25  # on average


class Site:
    def __init__(self, size: Size, folder: Path, servers: ExitStack) -> None:
        self.size = size
        self.portal = servers.enter_context(Postgres().running())
        self.data = servers.enter_context(Postgres().running())  # the tenants' sources and targets
        self.redis = servers.enter_context(Redis().running())
        self.portal_url = self.portal.create_database()
        self._line, self._asking = psycopg.connect(self.portal_url, autocommit=True), threading.Lock()
        servers.callback(lambda: self._line.close())
        self._runs = 0
        self.shop_url, warehouse_url = self.data.create_database(), self.data.create_database()
        self.tenants = [
            Tenant(n, f"sqlite:///{folder}/t{n:02}.db" if n % 3 == 2 else warehouse_url)
            for n in range(size.tenants)
        ]
        self.archivists = self.tenants[:ARCHIVE_TENANTS]
        towpath = Towpath(
            cwd=folder,
            TOWPATH_HOME=folder / "home",
            DATABASE_URL=self.portal_url,
            REDIS_URL=self.redis.url,
            TOWPATH_LEASE_SECONDS=size.lease_seconds,
            TOWPATH_IDLE_SECONDS=86400,  # A process that ends counts as dead.
        )
        servers.enter_context(towpath)
        self._create_tables()
        self.tokens = self._provision(towpath)
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.web = Service(towpath, "web", "web", "--port", port, "--processes", 1)
        self.schedulers = [Service(towpath, f"scheduler-{n}", "beat") for n in range(size.clocks)]
        self.workers = [
            Service(towpath, f"worker-{n}", "worker", "--concurrency", size.concurrency)
            for n in range(size.workers)
        ]
        self.web.wait_until_ready()  # or the agent would begin by backing off
        self.agents = [
            AgentService(
                AgentMachine(self.url, self.tokens[AGENT], folder / f"agent-{n}", servers),
                f"agent-{n}",
                "--concurrency",
                size.concurrency,
            )
            for n in range(size.agents)
        ]
        self.services = [self.web, *self.schedulers, *self.workers, *self.agents]
        for service in self.services:
            service.wait_until_ready()

    def ask_portal(self, sql: str, *parameters: object) -> list[Any]:
        """Query the portal's database. Return no rows while it is down."""
        with self._asking:
            try:
                if self._line.closed:
                    self._line = psycopg.connect(self.portal_url, autocommit=True)
                return self._line.execute(sql, parameters or None).fetchall()
            except psycopg.OperationalError:
                self._line.close()
                return []

    def count_runs(self) -> int:
        """Count the runs that have ended, and had work to do."""
        for (count,) in self.ask_portal(COUNT_RUNS):
            self._runs = count
        return self._runs

    def _create_tables(self) -> None:
        query(self.shop_url, "".join(SOURCE_TABLES.format(slug=tenant.slug) for tenant in self.tenants))
        query(self.shop_url, ARCHIVE)
        for tenant in self.tenants:
            if not tenant.is_on_sqlite:
                query(tenant.warehouse_url, f"CREATE SCHEMA {tenant.slug}")
            query(tenant.warehouse_url, f"CREATE TABLE {tenant.name_target('totals')} (cents bigint)")
            query(tenant.warehouse_url, f"CREATE TABLE {tenant.name_target('visits')} (run bigint)")

    def _provision(self, towpath: Towpath) -> dict[str, str]:
        shortest = self.size.schedule_seconds
        plan = {
            tenant.slug: {
                "connections": {"shop": self.shop_url, "warehouse": tenant.warehouse_url},
                "workflows": define_workflows(tenant, every_seconds=shortest + n % shortest),
            }
            for n, tenant in enumerate(self.tenants)
        }
        for tenant in self.archivists:
            plan[tenant.slug]["workflows"].append(define_stream(tenant))
        return provision(towpath, plan)


def provision(towpath: Towpath, plan: dict[str, Any]) -> dict[str, str]:
    """Add tenants, each with its `connections` and `workflows`, and return their tokens."""
    command = [sys.executable, "-m", "benchmarks.soak.provision"]
    printed = subprocess.check_output(command, input=json.dumps(plan).encode(), env=towpath.env, cwd=ROOT)
    return json.loads(printed)


def query(url: str, sql: str, *parameters: object) -> list[Any]:
    """Run SQL on a new connection, since any server may have restarted."""
    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=20)) as file, file:
            return file.execute(sql, parameters).fetchall()
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def open_site(size: Size, log: Path) -> Iterator[Site]:
    """On leaving, what the processes printed is in `log`."""
    with TemporaryDirectory(prefix="towpath-soak-") as folder, log.open("w") as file:
        servers = ExitStack()
        try:
            yield Site(size, Path(folder), servers)
        finally:
            with redirect_stdout(file):
                servers.close()
