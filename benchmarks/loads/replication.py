"""Times `replicate` and verify between two PostgreSQL databases, beside its own tools, Sling and reladiff.

Both databases are on one server. Small tables have 1,000 rows each, and are loaded into a new schema. Before
each turn, 0.1% of the large table's rows are updated, deleted or added, all over the table. Each figure is
the median of the turns, from the API request to the end of the run, and each copy's checksum must equal its
source's. The peers run with telemetry off, where only loopback is reachable.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import psycopg

from benchmarks.harness import Site, open_site, print_table, rate, render_psql, stop_on_signals, time_pipe
from benchmarks.peers import commands
from benchmarks.peers.isolation import leave_network
from tests.support.servers import Postgres

MAX_MB = 350
SMALL_ROWS = 1000
ROWS = """
    SELECT i::bigint AS id, i % 1000 AS shop, 'name ' || i AS name, md5(i::text) AS digest,
        (i / 100.0)::numeric(12,2) AS price, i % 2 = 0 AS paid, date '2020-01-01' + i % 999 AS day,
        timestamptz '2020-01-01' + i * interval '1s' AS updated_at
    FROM generate_series({first}, {last}) i
"""
# Of each 4,000 rows, two are updated, one is deleted and one is added: 0.1%, all over the table.
STRIDE = 4000
CHANGE = f"""
    UPDATE big.orders SET price = price + 1, updated_at = now() WHERE id % {STRIDE // 2} = {{turn}} * 2;
    DELETE FROM big.orders WHERE id % {STRIDE} = {{turn}} * 2 + 1;
    INSERT INTO big.orders SELECT id, shop, name, digest, price, paid, day, now() FROM ({ROWS}) added
"""
CHECKSUM = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} t"
# Each of Towpath's timings, what it is held against, and the highest ratio allowed.
TARGETS = (
    ("first load of small tables", "pg_dump | psql", 2),
    ("compare", "COPY of both tables", 2),
    ("compare", "Sling's full refresh", 0.5),
    ("verify", "COPY of both tables", 2),
    ("verify", "reladiff", 0.5),
    ("cursor", "COPY of both tables", 0.5),
)


class Trial:
    def __init__(self, site: Site, shop: str, warehouse: str) -> None:
        self.site, self.shop, self.warehouse = site, shop, warehouse
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def note(self, title: str, seconds: float) -> None:
        print(f"{title}: {seconds:.2f} s", file=sys.stderr)
        self.seconds[title].append(seconds)

    def check(self, table: str, copy: str) -> None:
        if query(self.shop, CHECKSUM.format(table)) != query(self.warehouse, CHECKSUM.format(copy)):
            raise SystemExit(f"{copy} differs from {table}.")

    def time_small_tables(self, count: int, repeats: int) -> None:
        names = [f"t{number:03}" for number in range(count)]
        execute(
            self.shop, "CREATE SCHEMA small", *(render_table(f"small.{name}", SMALL_ROWS) for name in names)
        )
        # The first turn starts each worker process's drivers, and is left out.
        for turn in range(repeats + 1):
            self.site.apply({f"small{turn}": define_replicate("small", f"small{turn}")})
            ours = self.site.run(f"small{turn}").seconds
            for name in names:
                self.check(f"small.{name}", f"small{turn}.{name}")
            theirs = time_pipe(["pg_dump", "--schema=small", self.shop], render_psql(self.warehouse))
            execute(self.warehouse, f"DROP SCHEMA small, small{turn} CASCADE")
            if turn:
                self.note("first load of small tables", ours)
                self.note("pg_dump | psql", theirs)

    def time_changes(self, rows: int, repeats: int, *, with_peers: bool) -> None:
        index = "CREATE INDEX ON big.orders (updated_at)"
        execute(self.shop, "CREATE SCHEMA big", render_table("big.orders", rows), index, "VACUUM ANALYZE")
        ways: dict[str, dict[str, Any]] = {
            "compare": {},
            "cursor": {"changes": "cursor", "cursor": "updated_at"},
        }
        self.site.apply({way: define_replicate("big", f"by_{way}", **keys) for way, keys in ways.items()})
        for way in ways:
            self.note(f"first load, {way}", self.site.run(way).seconds)
        execute(self.warehouse, "VACUUM ANALYZE")
        added = rows // STRIDE
        for turn in range(1, repeats + 1):
            first = rows + turn * STRIDE * added
            execute(self.shop, CHANGE.format(turn=turn, first=first, last=first + added - 1), "CHECKPOINT")
            sides = (self.shop, "big.orders"), (self.warehouse, "by_compare.orders")
            copies = [render_psql(url, rf"\copy {table} TO '/dev/null'") for url, table in sides]
            self.note("COPY of both tables", sum(map(time_pipe, copies)))
            if with_peers:
                self._time_peers(added)
            self.note("verify", self.site.run("compare", "success", "warning", action="verify").seconds)
            for way in ways:
                self.note(way, self.site.run(way).seconds)
                self.check("big.orders", f"by_{way}.orders")

    def _time_peers(self, added: int) -> None:
        pair = self.shop, "big.orders", self.warehouse
        seconds, found = commands.compare_with_reladiff(*pair, "by_compare.orders")
        if found < 4 * added:
            raise SystemExit(f"reladiff found only {found:,} rows that differ.")
        self.note("reladiff", seconds)
        self.note(
            "Sling's full refresh",
            commands.load_with_sling(*pair, "by_sling.orders", "--mode", "full-refresh"),
        )
        count = "SELECT count(*), sum(price) FROM {}.orders"
        if query(self.shop, count.format("big")) != query(self.warehouse, count.format("by_sling")):
            raise SystemExit("Sling's copy differs from the source.")
        execute(self.warehouse, "DROP TABLE by_sling.orders", "CHECKPOINT")

    def report(self, rows: int, tables: int, peak_mb: float) -> None:
        found = {title: median(seconds) for title, seconds in self.seconds.items()}
        print_table(
            [
                f"{rows:,} rows; {tables} small tables",
                "beside",
                "its seconds",
                "Towpath's",
                "ratio",
                "at most",
                "met",
            ],
            [
                [ours, theirs, *rate(found[theirs], found[ours], limit)]
                for ours, theirs, limit in TARGETS
                if ours in found and theirs in found
            ],
        )
        print(f"The largest worker process peaked at {peak_mb:.0f} MB; the limit is {MAX_MB}.")


def define_replicate(source: str, target: str, **keys: Any) -> list[dict[str, Any]]:
    reading, writing = (
        {"connection": "shop", "tables": f"{source}.*"},
        {"connection": "warehouse", "schema": target},
    )
    return [{"id": "shop", "replicate": {"from": reading, "to": writing, **keys}}]


def render_table(table: str, rows: int) -> str:
    return (
        f"CREATE TABLE {table} AS {ROWS.format(first=1, last=rows)}; ALTER TABLE {table} ADD PRIMARY KEY (id)"
    )


def execute(url: str, *statements: str) -> None:
    time_pipe(render_psql(url, *statements))


def query(url: str, sql: str) -> list[Any]:
    with psycopg.connect(url) as connection:
        return connection.execute(sql).fetchall()


@contextmanager
def open_trial(*, production: bool) -> Iterator[Trial]:
    with Postgres().running() as postgres:
        urls = {name: postgres.create_database() for name in ("shop", "warehouse")}
        with open_site(production=production, **urls) as site:
            yield Trial(site, **urls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the large table; 0 leaves it out")
    parser.add_argument("--tables", type=int, default=100, help="how many small ones; 0 leaves them out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="leave out Sling and reladiff")
    parser.add_argument("--embedded", action="store_true", help="keep the portal on SQLite")
    options = parser.parse_args()
    if not options.no_peers:
        commands.install_sling()
        commands.install_reladiff()
        leave_network()
    with open_trial(production=not options.embedded) as trial:
        if options.tables:
            trial.time_small_tables(options.tables, options.repeats)
        if options.rows:
            trial.time_changes(options.rows, options.repeats, with_peers=not options.no_peers)
        peak_mb = trial.site.read_peak_mb()
    # While the site is open, standard output goes to standard error.
    trial.report(options.rows, options.tables, peak_mb)


if __name__ == "__main__":
    stop_on_signals()
    main()
