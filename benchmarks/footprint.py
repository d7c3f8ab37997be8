"""The parts of `python -m benchmarks` that weigh an idle site, and time commands on a small one."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.harness import TENANT, Site, open_site, time_pipe, weigh
from benchmarks.loads.cases import SQLITE
from benchmarks.loads.data import Rows
from benchmarks.loads.databases import SQLite
from benchmarks.report import Report, Result

MAX_IDLE_MB = 300
ROWS = 20
SETTLING_SECONDS = 5
# By default, a worker's processes end after one or two minutes without work.
COOLING_SECONDS = 130
# Each command's arguments, and its target in seconds.
COMMANDS: dict[str, tuple[tuple[str, ...], float | None]] = {
    "towpath tenant list": (("tenant", "list"), 0.65),
    "towpath apply": (("apply", "small.yaml", *TENANT), None),
    f"towpath run of {ROWS} rows": (("run", "small", *TENANT), 1),
    "towpath status": (("status", *TENANT), None),
}
FRESH, USED = "towpath up, just started", f"towpath up, {COOLING_SECONDS} s after a load"
TITLES = {"idle": (FRESH, USED), "commands": tuple(COMMANDS)}


class SmallSite:
    """A site with default settings, whose one workflow replaces a SQLite table from a CSV file."""

    def __init__(self, site: Site, repeats: int) -> None:
        self.site, self.repeats = site, repeats
        self.rows, self.target = Rows(site.files, ROWS), SQLite(site.files, site.sqlite_path.name)
        self.rows.write(SQLITE.source)
        self.target.create(SQLITE.table, self.rows)
        steps = SQLITE.define(ROWS)
        steps[0]["copy"]["to"]["mode"] = "replace"
        self.workflow = {"name": "small", "steps": steps}
        site.apply({"small": steps})

    def weigh(self, *, after_load: bool) -> Result:
        self.site.restart(lasting=False)
        time.sleep(SETTLING_SECONDS)
        if after_load:
            self._load(lambda: self.site.run("small").seconds)
            time.sleep(COOLING_SECONDS)
        pids = self.site.server.members()
        return Result(weigh(pids), "MB", f"none: the PSS of {len(pids)} processes", max_figure=MAX_IDLE_MB)

    def time_command(self, arguments: tuple[str, ...], max_seconds: float | None) -> Result:
        def run() -> float:
            started = time.monotonic()
            self.site.towpath.run(*arguments)
            return time.monotonic() - started

        ours, theirs = [], []
        for turn in range(self.repeats + 1):  # The first turn fills the caches, and is left out.
            # Each turn of `apply` has a change to save.
            source = json.dumps({**self.workflow, "description": f"Turn {turn}"})
            (self.site.files.parent / "small.yaml").write_text(source)
            ours.append(self._load(run) if arguments[0] == "run" else run())
            theirs.append(time_pipe([sys.executable, "-c", "import django.contrib.admin"]))
        return Result(
            median(ours[1:]), "s", "importing Django's admin", median(theirs[1:]), max_figure=max_seconds
        )

    def _load(self, run: Callable[[], float]) -> float:
        self.target.create(SQLITE.table, self.rows)
        seconds = run()
        if self.rows.add_up(self.target.dump(SQLITE.table)) != self.rows.add_up("FROM source"):
            raise SystemExit("The target differs from the source.")
        return seconds


def print_footprint(report: Report, repeats: int) -> None:
    with open_site() as site:
        site.towpath.run("connection", "add", "files", f"file://{site.files}", *TENANT)
        small = SmallSite(site, repeats)
        report.print_results(
            "idle", [(title, partial(small.weigh, after_load=title == USED)) for title in (FRESH, USED)]
        )
        report.print_results(
            "commands", [(title, partial(small.time_command, *one)) for title, one in COMMANDS.items()]
        )
