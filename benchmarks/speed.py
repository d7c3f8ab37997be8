"""Towpath beside other tools, with each target and whether it is met. See docs/comparison.md."""

import argparse
import signal
import sys
from collections.abc import Sequence

from benchmarks.harness import STACKS, print_table
from benchmarks.loads import compare_speed
from benchmarks.orchestration import print_timings, time_towpath
from benchmarks.peers.airflow import open_airflow
from benchmarks.peers.dagster import open_dagster
from benchmarks.peers.homes import DirectCalls
from benchmarks.peers.prefect import open_prefect
from benchmarks.schedules import compare_schedules
from benchmarks.shapes import Shape, Timings, make_shapes, time_shapes

ORCHESTRATORS = {"airflow": open_airflow, "dagster": open_dagster, "prefect": open_prefect}
PARTS = ("loads", "runs", "schedules")


def compare_runs(orchestrators: Sequence[str], shapes: Sequence[Shape]) -> None:
    ours = time_towpath(STACKS, shapes)
    triggered: Timings = {}
    called: Timings = {}
    for name in orchestrators:
        with ORCHESTRATORS[name](shapes) as runners:
            for title, runner in runners.items():
                kind = called if isinstance(runner, DirectCalls) else triggered
                kind[title] = time_shapes(title, runner, shapes)
    print_timings(shapes, ours | triggered | called)
    if not triggered:
        print("The targets for runs are ratios to other tools. Add --orchestrators to measure them.\n")
    for heading, peers in (("best peer, triggered", triggered), ("best library call, no trigger", called)):
        if peers:
            header = ["work", "on", "seconds", heading, "its seconds", "times as fast", "target", "met"]
            print_table(header, compare_with_best(shapes, ours, peers))


def compare_with_best(shapes: Sequence[Shape], ours: Timings, peers: Timings) -> list[list[str]]:
    """Each of our timings beside that of the peer that was quickest at the same shape."""
    rows = []
    for place, shape in enumerate(shapes):
        best, peer = min((timings[place].median, title) for title, timings in peers.items())
        for title, timings in ours.items():
            seconds = timings[place].median
            ratio = best / seconds
            verdict = [f"{ratio:.2f}", str(shape.target), "yes" if ratio >= shape.target else "no"]
            rows.append([shape.title, title, f"{seconds:.3g}", peer, f"{best:.3g}", *verdict])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--orchestrators",
        nargs="*",
        choices=list(ORCHESTRATORS),
        help="install and measure these too; all three if none is named",
    )
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each load")
    parser.add_argument("--chain", type=int, default=20, help="steps")
    parser.add_argument("--fan", type=int, default=200, help="steps after the first")
    options = parser.parse_args()
    # The servers are in process groups of their own, and only leaving by an exception stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Stopped."))
    parts = [options.only] if options.only else PARTS
    if "loads" in parts:
        compare_speed(options.rows)
    if "runs" in parts:
        named = list(ORCHESTRATORS) if options.orchestrators == [] else options.orchestrators or []
        compare_runs(named, make_shapes(options.chain, options.fan))
    if "schedules" in parts:
        compare_schedules()


if __name__ == "__main__":
    main()
