"""Times every source, target, format and mode, the commands and the lists, and weighs an idle site.

Each part is printed as it ends, and the last table has every row that has a target. Progress goes to standard
error. A case that fails does not stop the others, but makes the exit code 1. A missed target does not.

It needs Linux, the `dev` extra, the server programs of PostgreSQL and MariaDB, `psql` and `sqlite3`. It
starts its own servers on loopback, with fsync off. ClickHouse is chdb behind the tests' HTTP server.

Loads run on `towpath up` with one worker process, after one small load of the same kind. They are timed from
the API request to the end of the run, and CPU is the worker's alone. Rows have ten mixed columns, with NULLs,
quotes, line breaks and non-ASCII text. A merge or replace finds half of the rows in its target, all changed.
After each loader's first turn, a checksum of the target must equal that of the source. Memory is the highest
resident size of a worker that has run nothing else. An idle site's figure is its proportional set size, which
other Python processes on the machine lower by sharing its libraries.

dlt and Sling are installed on first use under ~/.cache/towpath-peers, or $TOWPATH_PEERS_CACHE. They run with
telemetry off, where only loopback is reachable. Sling is timed as a command, and dlt without its imports.
"""

import argparse
import re

from benchmarks import footprint
from benchmarks.harness import stop_on_signals
from benchmarks.loads.cases import COMPARISONS, EXTRAS, SURVEY
from benchmarks.loads.loaders import LOADERS
from benchmarks.loads.parts import print_loads
from benchmarks.loads.trial import open_trial
from benchmarks.peers.isolation import leave_network
from benchmarks.portal import summary
from benchmarks.report import Report


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="a regular expression for the cases' names"
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names, and measure nothing")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of a large load, and runs for the lists")
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="turns of each case; slow loads get fewer",
    )
    parser.add_argument("--all", action="store_true", help=f"add the slow parts: {', '.join(EXTRAS)}")
    parser.add_argument(
        "--plain", action="store_true", help="load rows with no NULLs, and only simple ASCII text"
    )
    options = parser.parse_args()
    if options.rows < 1 or options.repeats < 1:
        parser.error("--rows and --repeats must be at least 1.")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return options


def main() -> None:
    options = parse_options()
    report = Report(options.only)
    comparisons = COMPARISONS | (EXTRAS if options.all else {})

    def measure_loads() -> None:
        with open_trial(options.rows, options.repeats, is_plain=options.plain) as trial:
            print_loads(report, trial, comparisons)

    load_titles = {part: [case.title for case in cases] for part, cases in (SURVEY | comparisons).items()}
    # The lists come last, since they set Django up in this process, and point its environment at their site.
    sites = (
        (footprint.TITLES, lambda: footprint.print_footprint(report, options.repeats)),
        (load_titles, measure_loads),
        (summary.TITLES, lambda: summary.print_lists(report, options.rows, options.repeats)),
    )
    wanted = [
        (
            [f"{part}: {title}" for part in titles for title in titles[part] if report.wants(part, title)],
            titles,
            measure,
        )
        for titles, measure in sites
    ]
    if options.list:
        print(*(name for names, _, _ in wanted for name in names), sep="\n")
        return

    tools = {
        case.beside for part, cases in comparisons.items() for case in cases if report.wants(part, case.title)
    }
    if installers := {loader.install for name, loader in LOADERS.items() if name in tools and loader.install}:
        for install in installers:
            report.attempt(install.__name__, install)
        leave_network()
    stop_on_signals()
    for names, titles, measure in wanted:
        if names:
            report.attempt(", ".join(titles), measure)
    report.finish()


if __name__ == "__main__":
    main()
