"""The part of `python -m benchmarks` that sums up the lists and the export of a big site."""

from argparse import Namespace
from functools import cache
from statistics import median

from benchmarks.portal import lists
from benchmarks.portal.big_site import open_big_site
from benchmarks.report import Report, Result

MAX_EXPORT_SECONDS = 4
SLOW, MIDDLE, SLOWEST = (
    "slow cases",
    "the middle case, p95",
    "the slowest case, p95",
)
CSV, EXCEL = "CSV export", "Excel export"
TITLES = {"lists": (SLOW, MIDDLE, SLOWEST, CSV, EXCEL)}


def print_lists(report: Report, runs: int, repeats: int) -> None:
    with open_big_site(Namespace(database_url="", sqlite=False), runs, lists.generate) as server:

        @cache
        def time_lists() -> dict[str, float]:
            # A percentile needs two timings.
            found = lists.measure_lists(server, max(repeats, 2), "")
            return {
                f"{name} {place}": times[1]
                for name, both in found
                for place, times in zip(("in a tenant", "on the whole site"), both, strict=True)
                if times
            }

        def count_slow() -> Result:
            slow = sum(ms > lists.AIM_MS for ms in time_lists().values())
            return Result(
                slow,
                "cases",
                f"all cases at {runs:,} runs; slow is a p95 over {lists.AIM_MS} ms",
                len(time_lists()),
                max_figure=0,
            )

        def find_slowest() -> Result:
            name = max(time_lists(), key=time_lists().__getitem__)
            return Result(time_lists()[name], "ms", f"none: it is {name}")

        @cache
        def time_exports() -> dict[str, list[str]]:
            return {kind: cells for kind, *cells in lists.measure_exports(server)}

        def describe_export(kind: str, max_seconds: float | None = None) -> Result:
            rows, seconds, peak_mb = time_exports()[kind]
            return Result(float(seconds), "s", f"none: {rows} runs, in {peak_mb} MB", max_figure=max_seconds)

        cases = {
            SLOW: count_slow,
            MIDDLE: lambda: Result(median(time_lists().values()), "ms"),
            SLOWEST: find_slowest,
            CSV: lambda: describe_export("CSV", MAX_EXPORT_SECONDS),
            EXCEL: lambda: describe_export("Excel"),
        }
        report.print_results("lists", cases.items())
