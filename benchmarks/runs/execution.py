"""How soon Stop and a dead worker take effect, and how a loop's cost grows.

Stop is timed from the API request, during a `pg_sleep`, until the API says `cancelled`. A killed worker is
timed from SIGKILL until its node has ended as lost, which is mostly the lease. Loops run one `SELECT 1` in
each iteration.
"""

import argparse
import os
import signal
import statistics
import time
from typing import Any

import psycopg

from benchmarks.harness import STACKS, Bench, open_bench, print_table, stop_on_signals
from tests.support.waiting import wait_for

STOPS = 10
SLEEPERS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


def start_sleeper(bench: Bench) -> str:
    """Start a run, and return its address once its statement is running."""
    run = bench.call("POST", "workflows/sleep/run/")
    with psycopg.connect(bench.postgres_url, autocommit=True) as database:
        wait_for(lambda: database.execute(SLEEPERS).fetchone())
    return f"runs/{run['id']}/"


def time_stop(bench: Bench, run: str) -> float:
    started = time.monotonic()
    bench.call("POST", f"{run}stop/")
    wait_for(lambda: bench.call("GET", run)["status"] == "cancelled")
    return time.monotonic() - started


def time_loss(bench: Bench) -> float:
    """From killing the process that runs a node until that node has ended as lost."""
    run = start_sleeper(bench)

    def read_node() -> Any:
        return bench.call("GET", f"{run}nodes/")["results"][0]

    pid = bench.find_pool_process()
    started = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    while read_node()["error_code"] != "worker_lost":
        if time.monotonic() - started > 120:
            raise SystemExit("The killed worker was not noticed in two minutes.")
        time.sleep(0.2)
    seconds = time.monotonic() - started
    time_stop(bench, run)
    return seconds


def make_loop(iterations: int) -> list[dict[str, Any]]:
    items = {"connection": "pg", "query": f"SELECT n FROM generate_series(1, {iterations}) n", "as": "n"}
    return [{"id": "each", "for_each": items, "sql": {"connection": "pg", "run": "SELECT 1"}}]


def time_loop(bench: Bench, name: str) -> float:
    """In seconds of the worker's processor time."""
    before = bench.read_cpu_seconds()
    bench.run(name)
    return bench.read_cpu_seconds() - before


def measure(bench: Bench, iterations: int) -> list[str]:
    sleep = [{"id": "sleep", "sql": {"connection": "pg", "run": "SELECT pg_sleep(300)", "writes": ["t"]}}]
    loops = {"warm": make_loop(10), "short": make_loop(iterations // 10), "long": make_loop(iterations)}
    bench.apply({"sleep": sleep, **loops})
    stops = [time_stop(bench, start_sleeper(bench)) for _ in range(STOPS)]
    loss = time_loss(bench)
    _, short, long = (time_loop(bench, name) for name in loops)
    return [
        f"{statistics.median(stops):.2f} / {max(stops):.2f}",
        *(f"{figure:.1f}" for figure in (loss, short, long, long / short)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=10_000, help="of the long loop")
    parser.add_argument("--stack", choices=STACKS, help="both, unless given")
    options = parser.parse_args()
    rows = []
    for stack in [options.stack] if options.stack else STACKS:
        with open_bench(production=stack == "production") as bench:
            rows.append([stack, *measure(bench, options.iterations)])
    loops = [f"CPU, loop of {count:,}" for count in (options.iterations // 10, options.iterations)]
    print_table(["seconds", "Stop, median / worst", "killed worker", *loops, "ratio"], rows)


if __name__ == "__main__":
    stop_on_signals()
    main()
