"""Run many workflows while workers, a remote agent, schedulers and servers fail, and check what is left."""

import argparse
from collections import Counter
from dataclasses import fields
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from benchmarks.harness import print_table, stop_on_signals
from benchmarks.soak.runner import soak
from benchmarks.soak.site import Size


def format_tally(tally: Counter[Any]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in tally.most_common()) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--log", type=Path, help="where to keep what the processes printed")
    for field in fields(Size):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    options = parser.parse_args()
    size = Size(**{field.name: getattr(options, field.name) for field in fields(Size)})
    log = options.log or Path(gettempdir(), f"towpath-soak-{options.seed}.log")

    stop_on_signals()
    report = soak(size, options.seed, log, partial(print, flush=True))

    print()
    rows = [[kind, str(count), str(report.hits[kind])] for kind, count in sorted(report.faults.items())]
    rows.append(["all", str(report.faults.total()), str(report.hits.total())])
    print_table(["fault", "times", "met a working node"], rows)
    print(f"\nSeed {options.seed}: {report.seconds:.0f} s, {report.draining_seconds:.0f} s of it draining.")
    print(f"{report.runs.total():,} runs: {format_tally(report.runs)}.")
    print(f"Nodes by agent: {format_tally(report.nodes)}.")
    print("Nodes lost: {:,} by workers, {:,} by the remote agent.".format(*report.lost_nodes))
    print(f"The agent lost {report.lost_replies:,} replies, and gave up {report.slow_stops} slow stops.")
    print(f"Nodes' errors: {format_tally(report.errors)}.")
    print(f"API answers: {format_tally(report.answers)}.")
    print(f"{report.rows:,} rows were compared. The processes' output is in {log}.")
    if report.violations:
        raise SystemExit("\n".join(["FAILED", *report.violations]))
    print("Passed.")


if __name__ == "__main__":
    main()
