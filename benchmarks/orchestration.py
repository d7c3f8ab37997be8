"""How long Towpath takes from a trigger to the end of the run, when the steps cost next to nothing."""

import argparse
from collections.abc import Sequence
from datetime import datetime

from benchmarks.harness import STACKS, Site, open_site, print_table
from benchmarks.shapes import REPEATS, WARM_UP, Ending, Shape, Timing, Timings, make_shapes, time_shapes

STEP = {"sql": {"connection": "lite", "run": "SELECT 1"}}


class TowpathRunner:
    def __init__(self, site: Site, shapes: Sequence[Shape]) -> None:
        self.site = site
        site.apply(
            {
                shape.name: [{"id": step, "needs": needs, **STEP} for step, needs in shape.needs.items()]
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


def time_towpath(stack: str, shapes: Sequence[Shape], repeats: int = REPEATS) -> list[Timing]:
    with open_site(production=stack == "production") as site:
        return time_shapes(f"Towpath, {stack}", TowpathRunner(site, shapes), shapes, repeats)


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
    print_timings(
        shapes, {f"Towpath, {stack}": time_towpath(stack, shapes, options.repeats) for stack in stacks}
    )


if __name__ == "__main__":
    main()
