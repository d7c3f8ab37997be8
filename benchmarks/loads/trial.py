"""Runs loads. Every loader starts from the same state, and what it leaves is compared with the source."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Any

from benchmarks.harness import TENANT, Bench, Measurement, open_bench
from benchmarks.loads.cases import NEW_TABLE, SPARSE, Load
from benchmarks.loads.data import Checksum, Rows
from benchmarks.loads.databases import open_system

TOWPATH = "Towpath"
# A slow load gets fewer turns: no more begin once it has taken this long for each turn that was asked for.
SECONDS_PER_TURN = 3
MAX_RUN_SECONDS = 300
# Towpath reads a file only when it has stayed unchanged for a second.
QUIET_SECONDS = 1.1


class Trial:
    def __init__(self, bench: Bench, stack: ExitStack, rows: int, repeats: int, *, is_plain: bool) -> None:
        self.bench, self.rows, self.repeats = bench, rows, repeats
        self._stack, self._is_plain = stack, is_plain
        self._systems: dict[str, Any] = {}
        self._rows: dict[int, Rows] = {}
        self._sources: set[tuple[str, int]] = set()
        self._checksums: dict[tuple[int, str], Checksum] = {}
        self._results: dict[tuple[Load, str], Measurement] = {}
        self._peaks_mb: dict[Load, float] = {}
        self._workflows = (f"load-{number}" for number in count())

    def open(self, name: str) -> Any:
        """The system behind a connection. Each is started when a load first needs it."""
        if name not in self._systems:
            system = self._stack.enter_context(open_system(name, self.bench.files, self.bench.postgres_url))
            if name not in ("pg", "lite", "files"):
                self.bench.towpath.run("connection", "add", name, system.url, *TENANT)
            self._systems[name] = system
        return self._systems[name]

    def find_rows(self, load: Load) -> Rows:
        if (size := load.count_rows(self.rows)) not in self._rows:
            self._rows[size] = Rows(self.bench.files, size, is_plain=self._is_plain)
        return self._rows[size]

    def locate(self, load: Load) -> tuple[str, str]:
        """For other tools: the source's path or URL, and its table."""
        name = load.name_source(self.find_rows(load).count)
        return (str(self.bench.files / name), "") if load.is_file else (self.open(load.source).url, name)

    def measure(
        self, load: Load, loader: str, run: Callable[[], Measurement], *, writes: bool = True
    ) -> Measurement:
        """The medians of some turns. The first turn's rows are checked, and the rest must count the same."""
        if (load, loader) in self._results:
            return self._results[load, loader]
        self._make_source(load)
        turns: list[Measurement] = []
        enough_seconds = self.repeats * SECONDS_PER_TURN
        while len(turns) < self.repeats and sum(turn.seconds for turn in turns) < enough_seconds:
            if writes:
                self._prepare_target(load)
            turns.append(run())
            print(
                f"{load.title}, {self.find_rows(load).count:,} rows, {loader}: {turns[-1].seconds:.2f} s",
                file=sys.stderr,
            )
            if writes and len(turns) == 1:
                self.check(load, loader)
            if turns[-1].rows != turns[0].rows:
                raise SystemExit(
                    f"{loader} counted {turns[0].rows} in one turn, and {turns[-1].rows} in another."
                )
        self._results[load, loader] = Measurement(
            median(turn.seconds for turn in turns),
            max(turn.peak_mb for turn in turns),
            median(turn.cpu_seconds for turn in turns),
        )
        return self._results[load, loader]

    def measure_towpath(self, load: Load) -> Measurement:
        if (load, TOWPATH) not in self._results:
            self._make_source(load)
            self._run_afresh(replace(load, share=0))  # This pays for the worker's start and its imports.
        return self.measure(load, TOWPATH, lambda: self._run(load))

    def measure_peak_mb(self, load: Load) -> float:
        """The peak of a worker that has run nothing else."""
        if load not in self._peaks_mb:
            self.bench.restart()
            self._peaks_mb[load] = self._run_afresh(load).peak_mb
            self.check(load, TOWPATH)
        return self._peaks_mb[load]

    def check(self, load: Load, loader: str) -> None:
        rows, target = self.find_rows(load), self.open(load.system)
        found = target.dump(load.table)
        if load.source == SPARSE.source:
            agrees = rows.holds_sparse(target.scratch)
        else:
            if (key := (rows.count, load.expected)) not in self._checksums:
                self._checksums[key] = rows.add_up(load.expected)
            agrees = rows.add_up(found) == self._checksums[key]
        if not agrees:
            raise SystemExit(f"After {loader}, the target differs from the source.")

    def _make_source(self, load: Load) -> None:
        rows = self.find_rows(load)
        if load.new_percent or (load.source, rows.count) in self._sources:
            return
        if load.is_file:
            rows.write(load.source)
            time.sleep(QUIET_SECONDS)
        else:
            self.open(load.source).create(load.name_source(rows.count), rows, "FROM source")
        self._sources.add((load.source, rows.count))

    def _prepare_target(self, load: Load) -> None:
        target = self.open(load.system)
        if load.table == NEW_TABLE:
            target.drop(load.table)
        else:
            target.create(load.table, self.find_rows(load), load.filling)
        self.bench.psql("CHECKPOINT")

    def _run_afresh(self, load: Load) -> Measurement:
        self._make_source(load)
        self._prepare_target(load)
        return self._run(load)

    def _run(self, load: Load) -> Measurement:
        """Each turn has a workflow of its own, so that it has no watermark and remembers no columns."""
        workflow, rows = next(self._workflows), self.find_rows(load)
        self.bench.apply({workflow: load.define(rows.count)}, undo=load.undo)
        old_rows = self._grow_source(load, workflow) if load.new_percent else 0
        ending = "warning" if load.has_bad_rows else "success"
        result = self.bench.run(workflow, ending, limit_seconds=MAX_RUN_SECONDS)
        if result.rows["loaded"] + result.rows["failed"] != rows.count - old_rows:
            raise SystemExit(f"Towpath counted {result.rows} of {rows.count - old_rows:,} rows.")
        return result

    def _grow_source(self, load: Load, workflow: str) -> int:
        """Have an incremental copy load the old rows, then add the new. Returns how many are old."""
        source, rows = self.open(load.source), self.find_rows(load)
        table, old_rows = load.name_source(rows.count), rows.count * (100 - load.new_percent) // 100
        source.create(table, rows, f"FROM source WHERE id <= {old_rows}")
        source.execute(f"CREATE INDEX ON {table} (seen)")
        if old_rows:
            self.bench.run(workflow)
        source.insert(table, rows, f"FROM source WHERE id > {old_rows}")
        return old_rows


@contextmanager
def open_trial(rows: int, repeats: int, *, is_plain: bool = False) -> Iterator[Trial]:
    with open_bench() as bench, ExitStack() as stack:
        yield Trial(bench, stack, rows, repeats, is_plain=is_plain)
