"""The parts of `python -m benchmarks` that time loads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.harness import Measurement
from benchmarks.loads.cases import CSV, SMALL_ROWS, SURVEY, Comparison, Load
from benchmarks.loads.data import FILE_ROWS
from benchmarks.loads.loaders import LOADERS
from benchmarks.loads.trial import Trial
from benchmarks.report import Report, Result, format_figure

# Each measure's unit, and its figure for a measurement of so many rows.
MEASURES: dict[str, tuple[str, Callable[[Measurement, int], float]]] = {
    "seconds": ("s", lambda one, rows: one.seconds),
    "CPU": ("µs of CPU a row", lambda one, rows: 1e6 * one.cpu_seconds / rows),
    "CPU per file": ("ms of CPU a file", lambda one, rows: 1e3 * one.cpu_seconds * FILE_ROWS / rows),
    "memory": ("MB", lambda one, rows: one.peak_mb),
}
SURVEY_HEADER = ("load", f"{SMALL_ROWS} rows, ms", "rows", "seconds", "rows a second", "CPU, with CSV as 1")


def compare(trial: Trial, case: Comparison) -> Result:
    unit, read = MEASURES[case.measure]

    def find_figure(load: Load, tool: str = "") -> float:
        if tool:
            loader = LOADERS[tool]
            found = trial.measure(load, tool, partial(loader.run, trial, load), writes=loader.writes)
        elif case.measure == "memory":
            return trial.measure_peak_mb(load)
        else:
            found = trial.measure_towpath(load)
        return read(found, trial.find_rows(load).count)

    ours = find_figure(case.load)
    beside = (case.load, case.beside) if isinstance(case.beside, str) else (case.beside, "")
    theirs, yardstick = find_figure(*beside), f"{case.yardstick}, {trial.find_rows(beside[0]).count:,} rows"
    return Result(ours, unit, yardstick, theirs, case.max_ratio, case.max_figure)


def survey(trial: Trial, load: Load) -> list[str]:
    """Its CPU is held against that of as many rows from CSV into PostgreSQL."""
    small, large = trial.measure_towpath(replace(load, share=0)), trial.measure_towpath(load)
    plain, rows = trial.measure_towpath(replace(CSV, share=load.share)), trial.find_rows(load).count
    figures = (1000 * small.seconds, rows, large.seconds, round(rows / large.seconds, -2))
    return [*map(format_figure, figures), f"{large.cpu_seconds / plain.cpu_seconds:.1f}"]


def print_loads(report: Report, trial: Trial, comparisons: Mapping[str, Sequence[Comparison]]) -> None:
    for part, loads in SURVEY.items():
        report.print_part(part, SURVEY_HEADER, [(load.title, partial(survey, trial, load)) for load in loads])
    for part, cases in comparisons.items():
        report.print_results(part, [(case.title, partial(compare, trial, case)) for case in cases])
