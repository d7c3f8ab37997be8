"""Load a tap built on singer-sdk into PostgreSQL, and compare that with the bare tap printing to /dev/null.

Fails if Towpath uses more CPU than the tap.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, run
from tempfile import TemporaryDirectory

from apps.engine.connectors.singer.catalog import Catalog
from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.job import Job
from apps.engine.programs.catalog import Programs, Tap
from apps.engine.steps import copy
from benchmarks.harness import print_table, read_peak_mb, stop_on_signals
from tests.support.servers import Postgres
from tests.support.taps import ON_SDK


def write_orders(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for number in range(rows):
            order = {
                "id": number,
                "customer": f"Customer {number % 9973}",
                "total": number % 100_000 / 100,
                "is_paid": number % 3 > 0,
                "due": f"2024-04-{number % 28 + 1:02}",
                "updated_at": f"2024-03-{number % 28 + 1:02}T10:{number % 60:02}:00+00:00",
                "skus": [f"A-{number % 50}", f"B-{number % 7}"],
            }
            print(json.dumps(order), file=file)


def time_tap(config: Path) -> tuple[float, float]:
    """Return the seconds and the CPU seconds of the bare tap."""
    catalog = json.loads(
        run([*ON_SDK, "--config", config, "--discover"], capture_output=True, check=True).stdout
    )
    selected = Catalog("tap-shop", catalog).with_only("orders", [])
    selected.find("orders").select()
    (file := config.with_name("catalog.json")).write_text(json.dumps(selected.document))
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    run([*ON_SDK, "--config", config, "--catalog", file], stdout=DEVNULL, stderr=DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_load(config: Path, url: str, mode: str) -> tuple[float, float, float, int]:
    """Return a copy's seconds, Towpath's own CPU seconds and peak MB, and the rows loaded."""
    tap = Tap(run=ON_SDK, config=json.loads(config.read_text()))
    endpoints = {
        "shop": parse_url("shop", "singer://tap-shop"),
        "pg": replace(parse_url("pg", url), access=Access(trusted=True)),
    }
    target = {"connection": "pg", "table": "orders", "mode": mode}
    spec = CopySpec.model_validate({"from": {"connection": "shop", "stream": "orders"}, "to": target})
    job = Job(endpoints, stream="bench/orders/load", programs=Programs(taps={"tap-shop": tap}))
    started, cpu = time.monotonic(), time.process_time()
    copy.run(spec, job)
    seconds, cpu = time.monotonic() - started, time.process_time() - cpu
    return seconds, cpu, read_peak_mb(os.getpid()), job.monitor.counts.loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    lines, has_passed = [], True
    with TemporaryDirectory() as folder, Postgres().running() as postgres:
        orders, config = Path(folder, "orders.jsonl"), Path(folder, "config.json")
        config.write_text(json.dumps({"file": str(orders), "api_key": "not-a-secret"}))
        for rows in parser.parse_args().rows:
            write_orders(orders, rows)
            tap_seconds, tap_cpu = time_tap(config)
            for mode in ("merge", "replace"):
                # A process of its own, so that the peak is this load's.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, cpu, peak, loaded = pool.apply(
                        time_load, (config, postgres.create_database(), mode)
                    )
                has_passed &= loaded == rows and cpu < tap_cpu
                figures = (f"{one:.1f}" for one in (tap_seconds, seconds, tap_cpu, cpu))
                lines.append([f"{loaded:,}", mode, *figures, f"{peak:.0f}"])
    print_table(
        ["rows", "mode", "bare tap, s", "load, s", "tap's CPU, s", "Towpath's CPU, s", "peak MB"], lines
    )
    sys.exit(not has_passed)


if __name__ == "__main__":
    stop_on_signals()
    main()
