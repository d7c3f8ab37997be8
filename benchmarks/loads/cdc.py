"""Measures `changes: log`: a stream's lag, a backlog beside a PostgreSQL subscription, and a quiet poll.

Lag is the time from each commit at the source until the target shows it, with `every: 2s`. A quarter of those
changes are inserts, and the rest are updates. The backlog is 60% updates, 30% inserts and 10% deletes, and no
row changes twice. After each, the copy's checksum must equal its source's. A quiet poll is a run that finds
nothing in two tables. Quiet streams each follow one table, and their cores are those of the whole machine.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any
from urllib.parse import urlsplit

import psycopg
import pymysql

from benchmarks.harness import Site, open_site, print_table, stop_on_signals
from benchmarks.loads.replication import MAX_MB, SMALL_ROWS
from tests.support.mysql import MariaDB
from tests.support.servers import Postgres

MAX_LAG_SECONDS = 5
MAX_BACKLOG_RATIO = 2
MAX_QUIET_RATIO = 1.5
COMMITS_PER_SECOND = 50
BACKLOG_COMMIT_ROWS = 1000
QUIET_POLLS = 15
PATIENCE_SECONDS = 600
COLUMNS = """
    shop integer, name varchar(40), digest varchar(32), price numeric(12,2), paid boolean, day date,
    beat integer
"""
VALUES = """
    SELECT i, i % 1000, concat('name ', i), md5(concat(i)), i / 100.0, i % 2 = 0, date '2020-01-01', {beat}
"""
CHECKSUM = "SELECT count(*), sum(id), sum(price), sum(beat) FROM {}"
COUNT_TABLES = "SELECT count(*) FROM pg_tables WHERE tablename LIKE '{}'"

Row = list[str]


class Database:
    """A session with PostgreSQL or MariaDB that commits each statement."""

    def __init__(self, url: str) -> None:
        self.url, self.is_mysql, parts = url, url.startswith("mysql"), urlsplit(url)
        self.connection: Any
        if self.is_mysql:
            login = {"user": parts.username, "password": parts.password, "database": parts.path[1:]}
            self.connection = pymysql.connect(host=parts.hostname, port=parts.port, autocommit=True, **login)
        else:
            self.connection = psycopg.connect(url, autocommit=True)

    def close(self) -> None:
        self.connection.close()

    def run(self, *statements: str) -> tuple[Any, ...]:
        """Return the last statement's first row."""
        with self.connection.cursor() as cursor:
            for sql in statements:
                cursor.execute(sql)
            return tuple(cursor.fetchone() or ()) if cursor.description else ()

    def create(self, table: str, rows: int, key: str = "PRIMARY KEY") -> None:
        self.run(f"CREATE TABLE {table} (id bigint {key}, {COLUMNS})")
        if rows:
            self.run(self.render_insert(table, 1, rows))

    def render_insert(self, table: str, first: int, last: int, beat: int = 0) -> str:
        series = f"generate_series({first}, {last}) i"
        if self.is_mysql:
            series = f"(SELECT seq AS i FROM seq_{first}_to_{last}) numbers"
        return f"INSERT INTO {table} {VALUES.format(beat=beat)} FROM {series}"


class Trial:
    """One source, whose tables are copied into the warehouse's schema of the same name."""

    def __init__(self, site: Site, name: str, source: Database, warehouse: Database, rows: int) -> None:
        self.site, self.name, self.source, self.warehouse, self.rows = site, name, source, warehouse, rows
        self.label = "MariaDB" if source.is_mysql else "PostgreSQL"
        self.copy, self.highest = f"{name}.orders", rows
        source.create("orders", rows)
        source.create("beats", 1)
        self.apply(name, ["orders", "beats"])
        _say(f"{self.label}: first load in {site.run(name).seconds:.1f} s")
        warehouse.run("VACUUM ANALYZE")

    def apply(self, workflow: str, tables: list[str], *, enabled: bool = False) -> None:
        schedule = {"every": "2s", "enabled": enabled}
        self.site.apply({workflow: self._make_steps(workflow, tables)}, schedule=schedule)

    def _make_steps(self, schema: str, tables: list[str]) -> list[dict[str, Any]]:
        reading, writing = (
            {"connection": self.name, "tables": tables},
            {"connection": "warehouse", "schema": schema},
        )
        return [{"id": "shop", "replicate": {"from": reading, "to": writing, "changes": "log"}}]

    def check(self, database: Database, table: str) -> None:
        if database.run(CHECKSUM.format(table)) != self.source.run(CHECKSUM.format("orders")):
            raise SystemExit(f"{self.label}: {table} differs from its source.")

    def measure_lag(self, rate: int, seconds: float) -> list[Row]:
        """Time each commit until the target shows its number, which it writes to the table `beats`."""
        self.apply(self.name, ["orders", "beats"], enabled=True)
        lags: list[float] = []
        commits = max(round(seconds * COMMITS_PER_SECOND), 2)
        ends: list[float] = []
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(self._write, rate // COMMITS_PER_SECOND, commits, ends)

            def has_seen_all() -> bool:
                if writing.done():
                    writing.result()
                [beat], now = self.warehouse.run(f"SELECT beat FROM {self.name}.beats"), time.monotonic()
                lags.extend(now - end for end in ends[len(lags) : beat])
                return len(lags) == commits

            _wait_until(has_seen_all)
        self.apply(self.name, ["orders", "beats"], enabled=False)
        self.site.run(self.name, "success", "no_work")  # It starts once the last poll has ended.
        self.check(self.warehouse, self.copy)
        reached = (commits - 1) / (ends[-1] - ends[0]) * (rate // COMMITS_PER_SECOND)
        p95, title = quantiles(lags, n=20)[-1], f"{self.label}: p95 lag at {reached:,.0f} changes a second"
        beside = f"median {median(lags):.2f} s, longest {max(lags):.2f} s"
        return [[title, f"{p95:.2f} s", beside, f"under {MAX_LAG_SECONDS} s", _judge(p95 < MAX_LAG_SECONDS)]]

    def _write(self, size: int, commits: int, ends: list[float]) -> None:
        """Commit `size` changes at a time: a quarter are inserts, one is the beat, and the rest updates."""
        random, started, added = Random(1), time.monotonic(), size // 4
        for beat in range(1, commits + 1):
            time.sleep(max(started + beat / COMMITS_PER_SECOND - time.monotonic(), 0))
            ids = ", ".join(map(str, random.sample(range(1, self.rows + 1), size - added - 1)))
            self.source.run(
                "BEGIN",
                self.source.render_insert("orders", self.highest + 1, self.highest + added, beat),
                f"UPDATE orders SET price = price + 1, beat = {beat} WHERE id IN ({ids})",
                f"UPDATE beats SET beat = {beat}",
                "COMMIT",
            )
            ends.append(time.monotonic())
            self.highest += added

    def measure_backlog(self, changes: int, subscriber: Database | None) -> list[Row]:
        if subscriber:
            self._subscribe(subscriber)
        self._write_backlog(changes)
        self.warehouse.run("CHECKPOINT")
        ours = self.site.run(self.name)
        self.check(self.warehouse, self.copy)
        title, peak = f"{self.label}: a backlog of {changes:,} changes", ours.peak_mb
        timing = [title, f"{ours.seconds:.2f} s", "", "", ""]
        if subscriber:
            theirs = self._time_subscription(subscriber)
            beside = f"a subscription's {theirs:.2f} s: {theirs / ours.seconds:.2f} times as fast"
            timing[2:] = beside, "at least 0.5", _judge(ours.seconds <= theirs * MAX_BACKLOG_RATIO)
        memory = f"{self.label}: the largest worker process so far"
        return [timing, [memory, f"{peak:.0f} MB", "", f"under {MAX_MB} MB", _judge(peak < MAX_MB)]]

    def _write_backlog(self, changes: int) -> None:
        """Of every ten commits, six update, three insert and one deletes. No row changes twice."""
        size = min(BACKLOG_COMMIT_ROWS, changes // 10)
        firsts = count(1, size)
        for number in range(changes // size):
            if number % 10 < 3:
                self.source.run(self.source.render_insert("orders", self.highest + 1, self.highest + size))
                self.highest += size
            else:
                verb = "DELETE FROM orders" if number % 10 == 9 else "UPDATE orders SET price = price + 1"
                first = next(firsts)
                self.source.run(f"{verb} WHERE id BETWEEN {first} AND {first + size - 1}")
        self.source.run("UPDATE beats SET beat = -1")

    def _subscribe(self, subscriber: Database) -> None:
        for table in ("orders", "beats"):
            subscriber.create(table, 0)
        # Within one server, a subscription cannot make its own slot.
        self.source.run(
            "CREATE PUBLICATION peer FOR TABLE orders, beats",
            "SELECT pg_create_logical_replication_slot('peer', 'pgoutput')",
        )
        subscriber.run(
            # Otherwise it would wait up to 5 s before it starts a worker.
            "ALTER SYSTEM SET wal_retrieve_retry_interval = '10ms'",
            "SELECT pg_reload_conf()",
            f"CREATE SUBSCRIPTION peer CONNECTION '{self.source.url}' PUBLICATION peer "
            "WITH (create_slot = false)",
        )
        _wait_until(lambda: subscriber.run("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")[0])
        subscriber.run("ALTER SUBSCRIPTION peer DISABLE")
        _wait_until(
            lambda: not self.source.run("SELECT active FROM pg_replication_slots WHERE slot_name = 'peer'")[0]
        )
        subscriber.run("VACUUM ANALYZE")

    def _time_subscription(self, subscriber: Database) -> float:
        subscriber.run("CHECKPOINT")
        started = time.monotonic()
        subscriber.run("ALTER SUBSCRIPTION peer ENABLE")
        _wait_until(lambda: subscriber.run("SELECT beat FROM beats") == (-1,))
        seconds = time.monotonic() - started
        self.check(subscriber, "orders")
        subscriber.run("DROP SUBSCRIPTION peer")
        return seconds

    def measure_quiet_polls(self) -> list[Row]:
        """Time a run that finds nothing, over a table with a key and one without, at two sizes."""
        seconds: dict[str, list[float]] = {}
        for workflow, rows in (("small", min(SMALL_ROWS, self.rows)), ("large", self.rows)):
            self.source.create(f"{workflow}_keyed", rows)
            self.source.create(f"{workflow}_keyless", rows, key="")
            self.apply(workflow, [f"{workflow}_*"])
            self.site.run(workflow, "success", "warning")
            seconds[workflow] = []
        for database in (self.source, self.warehouse):
            database.run("VACUUM ANALYZE")
        for _ in range(QUIET_POLLS + 1):
            for workflow, found in seconds.items():
                found.append(self.site.run(workflow, "no_work").seconds)
        # The first poll reads past all that the loads wrote to the server's log.
        small, large = (median(found[1:]) for found in seconds.values())
        title = f"{self.label}: a quiet poll of two tables of {self.rows:,} rows, one without a key"
        beside = (
            f"{small * 1000:.0f} ms at {min(SMALL_ROWS, self.rows):,} rows: {large / small:.2f} times as long"
        )
        met = _judge(large <= small * MAX_QUIET_RATIO)
        return [[title, f"{large * 1000:.0f} ms", beside, f"at most {MAX_QUIET_RATIO}", met]]

    def measure_streams(self, streams: int, seconds: float) -> list[Row]:
        """Count the polls of many quiet streams, and the cores that the whole machine uses meanwhile."""
        names = [f"stream{number}" for number in range(streams)]
        for name in names:
            self.source.create(name, 1)
        steps = {name: self._make_steps(name, [name]) for name in names}
        self.site.apply(steps, schedule={"every": "2s", "enabled": True})
        _wait_until(lambda: self.warehouse.run(COUNT_TABLES.format("stream%")) == (streams,))
        time.sleep(min(seconds, 5))
        # Runs are numbered in order, so two that are started by hand enclose the polls.
        first, used, started = self._start_run(), _read_busy_seconds(), time.monotonic()
        time.sleep(seconds)
        polls, elapsed = self._start_run() - first - 1, time.monotonic() - started
        cores, share = (_read_busy_seconds() - used) / elapsed, polls / (streams * elapsed / 2)
        title, beside = f"{self.label}: {streams} quiet streams", f"{share:.0%} of their slots had a poll"
        return [[title, f"{cores:.2f} cores", beside, "at least 90%", _judge(share >= 0.9)]]

    def _start_run(self) -> int:
        return int(self.site.call("POST", f"workflows/{self.name}/run/")["id"])


def _read_busy_seconds() -> float:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def _judge(is_met: bool) -> str:
    return "yes" if is_met else "NO"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"The target had not caught up after {PATIENCE_SECONDS} s.")
        time.sleep(0.02)


@contextmanager
def open_trial(system: str, rows: int, *, production: bool) -> Iterator[tuple[Trial, Database | None]]:
    """Yield a trial and, for PostgreSQL, an empty database beside the warehouse."""
    with ExitStack() as stack:
        # With a server of its own, the target's writes are not in the log that is measured.
        target = stack.enter_context(Postgres().running())
        server = stack.enter_context((MariaDB() if system == "mariadb" else Postgres()).running())
        source, warehouse, spare = (
            stack.enter_context(closing(Database(one.create_database()))) for one in (server, target, target)
        )
        site = stack.enter_context(open_site(production=production, shop=source.url, warehouse=warehouse.url))
        yield Trial(site, "shop", source, warehouse, rows), None if source.is_mysql else spare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts, systems = ("lag", "backlog", "quiet", "streams"), ("postgresql", "mariadb")
    parser.add_argument(
        "--rows", type=int, default=1_000_000, help="in each table, and changes in the backlog"
    )
    parser.add_argument("--rate", type=int, default=1000, help="changes a second while the lag is measured")
    parser.add_argument(
        "--seconds", type=float, default=30, help="for how long the lag is measured; streams take half"
    )
    parser.add_argument("--streams", type=int, default=20, help="how many quiet ones run at once")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sources", nargs="+", choices=systems, default=systems)
    parser.add_argument("--embedded", action="store_true", help="keep the portal on SQLite")
    options = parser.parse_args()
    if options.rate < 4 * COMMITS_PER_SECOND or options.rows < max(options.rate // COMMITS_PER_SECOND, 100):
        parser.error(f"Give a rate of at least {4 * COMMITS_PER_SECOND}, and at least 100 rows.")
    results: list[Row] = []

    def note(rows: list[Row]) -> None:
        results.extend(rows)
        _say("\n".join(" | ".join(row) for row in rows))

    for system in options.sources:
        with open_trial(system, options.rows, production=not options.embedded) as (trial, subscriber):
            if "lag" in options.only:
                note(trial.measure_lag(options.rate, options.seconds))
            if "backlog" in options.only:
                note(trial.measure_backlog(options.rows, subscriber))
            if "quiet" in options.only and subscriber:
                note(trial.measure_quiet_polls())
            if "streams" in options.only and subscriber:
                note(trial.measure_streams(options.streams, options.seconds / 2))
    # While a site is open, standard output goes to standard error.
    print_table(["measure", "Towpath", "beside", "target", "met"], results)


if __name__ == "__main__":
    stop_on_signals()
    main()
