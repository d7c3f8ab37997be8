"""How long Towpath takes from a trigger to the end of the run, when the steps cost next to nothing."""

import argparse
from collections.abc import Sequence
from datetime import datetime

from benchmarks.harness import STACKS, Site, open_site, print_table
from benchmarks.shapes import REPEATS, WARM_UP, Ending, Shape, Timings, make_shapes, time_shapes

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


def print_timings(shapes: Sequence[Shape], timings: Timings) -> None:
    rows = [[title, *map(str, row)] for title, row in timings.items()]
    print_table(["median seconds", *(shape.title for shape in shapes)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", choices=STACKS, help="both, unless given")
    parser.add_argument("--shape", choices=[shape.name for shape in make_shapes()], help="all, unless given")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="at most")
    options = parser.parse_args()
    shapes = [shape for shape in make_shapes() if options.shape in (None, shape.name)]
    stacks = [options.stack] if options.stack else STACKS
    print_timings(shapes, time_towpath(stacks, shapes, options.repeats))


if __name__ == "__main__":
    main()
