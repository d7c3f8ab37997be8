"""Times how soon a remote agent starts a step, weighs it when idle, and compares its loads to a worker's.

The agent calls the portal over loopback, so a real network adds its round trips. The worker is warm. The
agent starts each load without children, so its times include importing the drivers.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any

from apps.ops.agent.pool import IDLE_SECONDS
from benchmarks.harness import TENANT, Site, open_site, print_table, stop_on_signals, weigh
from benchmarks.loads.replication import CHECKSUM, SMALL_ROWS, define_replicate, execute, query, render_table
from tests.support.processes import Process, start_agent_process
from tests.support.servers import Postgres
from tests.support.waiting import wait_for

AGENT, WORKER = "on-site", "default"
MAX_START_SECONDS, MAX_IDLE_MB = 2, 120
# The database says when the step began, so claiming, forking, importing and connecting all count.
STAMP = [
    {"id": "stamp", "sql": {"connection": "warehouse", "run": "INSERT INTO starts SELECT clock_timestamp()"}}
]
TAKE_STAMP = "DELETE FROM starts RETURNING extract(epoch FROM at)::float8"


class Trial:
    def __init__(self, site: Site, agent: Process, shop: str, warehouse: str) -> None:
        self.site, self.agent, self.shop, self.warehouse = site, agent, shop, warehouse
        self.after_load: list[str] = []  # its weight while its children still wait

    def cool_down(self) -> None:
        wait_for(lambda: len(self.agent.members()) == 1, 6 * IDLE_SECONDS, "the agent's children to end")

    def weigh(self, title: str, *, is_idle: bool) -> list[str]:
        if is_idle:
            self.cool_down()
        pids = self.agent.members()
        rss, pss = weigh(pids, "Rss"), weigh(pids)
        verdict = _judge(rss, MAX_IDLE_MB) if is_idle else ["", ""]
        return [title, str(len(pids)), f"{rss:.0f}", f"{pss:.0f}", *verdict]

    def time_starts(self, repeats: int) -> list[list[str]]:
        execute(self.warehouse, "CREATE TABLE starts (at timestamptz)")
        rows = []
        for title, agent, is_cold in (
            ("a worker", WORKER, False),
            ("the agent, with a child waiting", AGENT, False),
            ("the agent, after its children have ended", AGENT, True),
        ):
            self.site.apply({f"stamp-{agent}": STAMP}, agent=agent)
            if not is_cold:
                self._time_start(agent, is_cold=False)
            seconds = [self._time_start(agent, is_cold=is_cold) for _ in range(repeats)]
            verdict = _judge(max(seconds), MAX_START_SECONDS) if agent == AGENT else ["", ""]
            rows.append([title, f"{median(seconds):.2f}", f"{max(seconds):.2f}", *verdict])
        return rows

    def _time_start(self, agent: str, *, is_cold: bool) -> float:
        if is_cold:
            self.cool_down()
        time.sleep(random.uniform(0, 1))  # so that Run Now falls anywhere between two polls
        asked_at = time.time()
        self.site.run(f"stamp-{agent}")
        [(began_at,)] = query(self.warehouse, TAKE_STAMP)
        print(f"start, {agent}{', cold' * is_cold}: {began_at - asked_at:.2f} s", file=sys.stderr)
        return float(began_at - asked_at)

    def time_loads(
        self, title: str, tables: list[str], define: Callable[[str], list[dict[str, Any]]], repeats: int
    ) -> list[str]:
        """Take turns. The agent starts without children, as after any pause, and the worker is warm."""
        turns = [
            [self._time_load(tables, define, agent, turn) for agent in (WORKER, AGENT)]
            for turn in range(repeats + 1)
        ]
        theirs, ours = map(median, zip(*turns[1:], strict=True))
        return [title, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"]

    def _time_load(
        self, tables: list[str], define: Callable[[str], list[dict[str, Any]]], agent: str, turn: int
    ) -> float:
        source = tables[0].partition(".")[0]
        schema = f"{source}_{'agent' if agent == AGENT else 'worker'}_{turn}"
        self.site.apply({schema: define(schema)}, agent=agent)
        execute(self.warehouse, f"CREATE SCHEMA {schema}", "CHECKPOINT")
        if agent == AGENT:
            self.cool_down()
        seconds = self.site.run(schema).seconds
        if agent == AGENT:
            self.after_load = self.weigh("just after a load", is_idle=False)
        for table in tables:
            copy = table.replace(source, schema, 1)
            if query(self.shop, CHECKSUM.format(table)) != query(self.warehouse, CHECKSUM.format(copy)):
                raise SystemExit(f"{copy} differs from {table}.")
        execute(self.warehouse, f"SET client_min_messages = warning; DROP SCHEMA {schema} CASCADE")
        print(f"{schema}: {seconds:.2f} s", file=sys.stderr)
        return seconds


def _judge(value: float, limit: float) -> list[str]:
    return [f"{limit:g}", "yes" if value <= limit else "NO"]


def _define_copy(schema: str) -> list[dict[str, Any]]:
    target = {"connection": "warehouse", "table": f"{schema}.orders", "mode": "append"}
    return [{"id": "load", "copy": {"from": {"connection": "shop", "table": "big.orders"}, "to": target}}]


def start_agent(site: Site) -> Process:
    site.towpath.run("agent", "set", AGENT, *TENANT)
    token = site.towpath.run("agent", "token", AGENT).stdout.strip()
    return start_agent_process(site.server.url, token, site.files.with_name("agent"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tables", type=int, default=200)
    parser.add_argument("--starts", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--production", action="store_true", help="put the portal on PostgreSQL and Redis")
    options = parser.parse_args()
    small = [f"small.t{number:03}" for number in range(options.tables)]
    with Postgres().running() as server:
        shop, warehouse = server.create_database(), server.create_database()
        execute(shop, "CREATE SCHEMA big; CREATE SCHEMA small", render_table("big.orders", options.rows))
        execute(shop, *(render_table(table, SMALL_ROWS) for table in small), "VACUUM ANALYZE")
        with (
            open_site(production=options.production, shop=shop, warehouse=warehouse) as site,
            closing(start_agent(site)) as agent,
        ):
            trial = Trial(site, agent.wait_until_ready(), shop, warehouse)
            memory = [trial.weigh("idle, before any step", is_idle=True)]
            starts = trial.time_starts(options.starts)
            loads = [
                trial.time_loads(
                    f"copy {options.rows:,} rows", ["big.orders"], _define_copy, options.repeats
                ),
                trial.time_loads(
                    f"replicate {len(small)} tables of {SMALL_ROWS:,} rows",
                    small,
                    lambda schema: define_replicate("small", schema),
                    options.repeats,
                ),
            ]
            memory += [trial.after_load, trial.weigh("idle, after all the loads", is_idle=True)]
    print_table(
        ["from Run Now to the step's statement, on", "median, s", "worst, s", "at most", "met"], starts
    )
    print_table(["the agent", "processes", "RSS, MB", "PSS, MB", "at most", "met"], memory)
    print_table(["load", "worker, s", "agent, s", "ratio"], loads)


if __name__ == "__main__":
    stop_on_signals()
    main()
