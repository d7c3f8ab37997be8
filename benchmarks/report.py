"""The tables that `python -m benchmarks` prints, and the cases that failed on the way."""

import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.harness import print_table

T = TypeVar("T")

HEADER = ("work", "figure", "yardstick", "its figure", "ratio", "target", "met")


@dataclass(frozen=True)
class Result:
    """A figure beside its yardstick. The target is a highest ratio, a highest figure, or nothing."""

    figure: float
    unit: str
    yardstick: str = ""
    beside: float | None = None
    max_ratio: float | None = None
    max_figure: float | None = None

    def render(self) -> list[str]:
        cells = [self._format(self.figure), self.yardstick, "", ""]
        if self.beside is not None:
            cells[2:] = self._format(self.beside), f"{self.figure / self.beside:.2f}"
        if self.max_ratio is not None:
            assert self.beside is not None
            target, is_met = f"ratio {self.max_ratio:.2g}", self.figure / self.beside <= self.max_ratio
        elif self.max_figure is not None:
            target, is_met = f"{self.max_figure:g} {self.unit}", self.figure <= self.max_figure
        else:
            return [*cells, "", ""]
        return [*cells, f"at most {target}", "yes" if is_met else "NO"]

    def _format(self, figure: float) -> str:
        return f"{format_figure(figure)} {self.unit}"


def format_figure(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


class Report:
    def __init__(self, only: str = "") -> None:
        self.only = re.compile(only, re.IGNORECASE)
        self.failures: list[str] = []
        self.targets: list[list[str]] = []  # the printed rows that have a target
        self.has_printed = False
        self._output = sys.stdout  # While a site is open, sys.stdout leads to standard error.

    def wants(self, part: str, title: str) -> bool:
        return bool(self.only.search(f"{part}: {title}"))

    def attempt(self, title: str, work: Callable[[], T]) -> T | None:
        """Do the work. If it fails, note why and return None."""
        try:
            return work()
        except KeyboardInterrupt:
            raise
        # Checks raise SystemExit, and the tests' servers raise pytest's Skipped if a program is missing.
        except BaseException as error:
            traceback.print_exc(limit=-3)
            self.failures.append(f"{title}: {error}")
            return None

    def print_results(self, part: str, cases: Iterable[tuple[str, Callable[[], Result]]]) -> None:
        rows = self.print_part(part, HEADER, [(title, lambda f=find: f().render()) for title, find in cases])
        self.targets += [row for row in rows if row[-1]]

    def print_part(
        self, part: str, header: Sequence[str], cases: Iterable[tuple[str, Callable[[], list[str]]]]
    ) -> list[list[str]]:
        """Measure the wanted cases, each of which gives the cells after its title, and print their table."""
        failed = ["FAILED", *[""] * (len(header) - 2)]
        rows = [
            [title, *(self.attempt(f"{part}: {title}", measure) or failed)]
            for title, measure in cases
            if self.wants(part, title)
        ]
        self._print(part, header, rows)
        return rows

    def finish(self) -> None:
        """Print every row that has a target in one table, and exit non-zero if a case failed."""
        met = sum(row[-1] == "yes" for row in self.targets)
        self._print(f"targets: {met} of {len(self.targets)} met", HEADER, self.targets)
        if self.failures:
            raise SystemExit("\n".join(["These cases failed:", *self.failures]))
        if not self.has_printed:
            raise SystemExit(f"No case matches {self.only.pattern}. --list shows their names.")

    def _print(self, heading: str, header: Sequence[str], rows: list[list[str]]) -> None:
        if rows:
            print(f"## {heading}\n", file=self._output)
            print_table(header, rows, self._output)
            self.has_printed = True
