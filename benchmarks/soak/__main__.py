"""Run many workflows while workers, a remote agent, schedulers and servers fail, and check what is left.

It starts two PostgreSQL servers, Redis, the web site, two schedulers, three workers and two processes of one
remote agent, all on loopback. The sources change all the time, and some rows commit late. Faults overlap.
The seed fixes their order, but not which node each meets, so a seed does not replay a run exactly.

When the faults cease, everything must drain by itself, and each workflow runs once more. The soak fails
unless:

- every target holds the same rows as its source, and the portal's loaded counts add up to them;
- a large copy that is broken in mid-read ends by itself, on a worker and on the agent;
- no run or node is active, no lock is left, and no step has left a session open;
- no schedule fired twice, and each start through the API made one run, however often it was repeated;
- no process died unasked or logged a traceback, and the portal's database logged no deadlock;
- the faults did meet working nodes, and some node lost its worker, and some node its agent.
"""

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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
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
