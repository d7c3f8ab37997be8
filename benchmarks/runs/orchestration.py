"""How long Towpath, Airflow, Dagster and Prefect take from a trigger to the end of a run of trivial steps.

Every step opens the same SQLite file and runs `SELECT 1`. The time runs from just before the API request to
the end that the tool itself recorded, and a run counts only if each of its steps succeeded once. Every
process is up beforehand, and has run a fan-out of 8. Library calls skip the trigger, and are timed until they
return. Each module in benchmarks/peers says how its peer is tuned.
"""

import argparse
from collections.abc import Sequence
from datetime import datetime

from benchmarks.harness import STACKS, Site, open_site, print_table, stop_on_signals
from benchmarks.peers.airflow import open_airflow
from benchmarks.peers.dagster import open_dagster
from benchmarks.peers.homes import DirectCalls
from benchmarks.peers.prefect import open_prefect
from benchmarks.runs.shapes import REPEATS, WARM_UP, Ending, Shape, Timings, make_shapes, time_shapes

ORCHESTRATORS = {"airflow": open_airflow, "dagster": open_dagster, "prefect": open_prefect}
# A check only reads, as the peers' steps do. A sql step also waits for the file's lock, and commits a claim.
STEPS = {
    "check": {"check": {"connection": "lite", "query": "SELECT 1 WHERE false"}},
    "sql": {"sql": {"connection": "lite", "run": "SELECT 1"}},
}


class TowpathRunner:
    def __init__(self, site: Site, shapes: Sequence[Shape], kind: str = "sql") -> None:
        self.site, action = site, STEPS[kind]
        site.sqlite_path.touch()  # A check does not create it.
        site.apply(
            {
                shape.name: [{"id": step, "needs": needs, **action} for step, needs in shape.needs.items()]
                for shape in (WARM_UP, *shapes)
            }
        )

    def start(self, workflow: str) -> str:
        return str(self.site.call("POST", f"workflows/{workflow}/run/")["id"])

    def read_ending(self, run: str) -> Ending | None:
        record = self.site.call("GET", f"runs/{run}/")
        if not record["finished_at"]:
            return None
        if record["status"] != "success":
            raise SystemExit(f"{record['workflow']} ended as {record['status']}: {record['error']}")
        nodes = self.site.call("GET", f"runs/{run}/nodes/?limit=1000")["results"]
        return Ending(
            datetime.fromisoformat(record["finished_at"]).timestamp(),
            [node["step"] for node in nodes if node["status"] == "success"],
        )


def time_towpath(stacks: Sequence[str], shapes: Sequence[Shape], repeats: int = REPEATS) -> Timings:
    timings = {}
    for stack in stacks:
        with open_site(production=stack == "production") as site:
            for kind in STEPS:
                title = f"Towpath, {stack}, `{kind}` steps"
                timings[title] = time_shapes(title, TowpathRunner(site, shapes, kind), shapes, repeats)
    return timings


def time_peers(names: Sequence[str], shapes: Sequence[Shape], repeats: int) -> tuple[Timings, Timings]:
    """The timings of triggered runs, and those of library calls."""
    triggered: Timings = {}
    called: Timings = {}
    for name in names:
        with ORCHESTRATORS[name](shapes) as runners:
            for title, runner in runners.items():
                kind = called if isinstance(runner, DirectCalls) else triggered
                kind[title] = time_shapes(title, runner, shapes, repeats)
    return triggered, called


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
    parser.add_argument("--stack", choices=STACKS, help="both, unless given")
    parser.add_argument("--shape", choices=[shape.name for shape in make_shapes()], help="all, unless given")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="at most")
    parser.add_argument("--chain", type=int, default=20, help="steps")
    parser.add_argument("--fan", type=int, default=200, help="steps after the first")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(ORCHESTRATORS),
        help="install and time these too; all if none is named",
    )
    options = parser.parse_args()
    shapes = [
        shape for shape in make_shapes(options.chain, options.fan) if options.shape in (None, shape.name)
    ]
    stacks = [options.stack] if options.stack else STACKS
    ours = time_towpath(stacks, shapes, options.repeats)
    names = list(ORCHESTRATORS) if options.peers == [] else options.peers or []
    triggered, called = time_peers(names, shapes, options.repeats)
    rows = [[title, *map(str, row)] for title, row in (ours | triggered | called).items()]
    print_table(["median seconds", *(shape.title for shape in shapes)], rows)
    for heading, peers in (("best peer, triggered", triggered), ("best library call, no trigger", called)):
        if peers:
            header = ["work", "on", "seconds", heading, "its seconds", "times as fast", "target", "met"]
            print_table(header, compare_with_best(shapes, ours, peers))


if __name__ == "__main__":
    stop_on_signals()
    main()
