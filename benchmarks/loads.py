"""Times loads beside the database's own tool and dlt, or with `undo`, or compares memory at two sizes."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from benchmarks.harness import Bench, Measurement, open_bench, print_table, rate, time_pipe
from benchmarks.loads_data import IS_BAD, NAMES, SQLITE_TABLE, Checksums, create_data, spoil
from benchmarks.peers.dlt_peer import install_dlt, load_with_dlt

MAX_MB, MAX_GROWTH, MAX_BAD_RATIO = 300, 1.1, 1.5
REPEATS = 3
# A peer that takes this many times as long as Towpath is not timed again.
HOPELESS_RATIO = 4
UPSERT = "INSERT INTO keyed SELECT * FROM stage ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in NAMES[1:]
)
HALF = f"INSERT INTO keyed SELECT id, 1 + {', '.join(NAMES[1:])} FROM source WHERE id % 2 = 0"
TAKEN = f"INSERT INTO keyed SELECT * FROM source WHERE {IS_BAD}"


@dataclass(frozen=True)
class Load:
    title: str
    source: str  # a file or a table
    table: str
    system: str = "pg"
    mode: str = "append"
    filling: str = ""  # what the target holds beforehand
    has_bad_rows: bool = False

    @property
    def workflow(self) -> str:
        parts = (self.source.replace(".", "-"), self.system, self.table, self.mode, int(self.has_bad_rows))
        return "-".join(map(str, parts))

    @property
    def copy(self) -> dict[str, Any]:
        is_file = self.source.endswith(".csv")
        return {
            "from": {"connection": "files" if is_file else "pg", "path" if is_file else "table": self.source},
            "to": {"connection": self.system, "table": self.table, "mode": self.mode},
            "max_error_percent": int(self.has_bad_rows),
        }


CSV = Load("CSV to PostgreSQL", "source.csv", "plain")
TABLE = Load("PostgreSQL to PostgreSQL", "source", "plain")
MERGE = Load("merge, half the keys present", "source.csv", "keyed", mode="merge", filling=HALF)
SQLITE = Load("CSV to SQLite", "source.csv", "plain", system="lite")
KEYED = Load("CSV to a table with a key", "source.csv", "keyed")
CLEAN = (CSV, TABLE, MERGE, SQLITE)
# Each load with bad rows, and the clean load that it is compared with.
SPOILED = {
    Load("nine kinds of bad value", "spoiled.csv", "plain", has_bad_rows=True): CSV,
    Load("rows that a CHECK refuses", "source.csv", "checked", has_bad_rows=True): CSV,
    Load("keys that are taken", "source.csv", "keyed", filling=TAKEN, has_bad_rows=True): KEYED,
}


class Trial:
    """Every loader starts from the same state, and the first result of each is compared with the source."""

    def __init__(self, bench: Bench, rows: int) -> None:
        self.bench, self.rows = bench, rows
        self.checksums = Checksums(bench)
        self.taken: dict[tuple[Load, str], list[Measurement]] = {}

    def measure(self, load: Load, loader: str, run: Callable[[], Measurement]) -> Measurement:
        self._prepare(load)
        result = run()
        print(f"{load.title}, {loader}: {result.seconds:.2f} s", file=sys.stderr)
        without_bad = load.has_bad_rows and not load.filling
        is_first = (load, loader) not in self.taken
        if is_first and not self.checksums.agree(load.system, load.table, without_bad=without_bad):
            raise SystemExit(f"{load.title}: after {loader}, the target differs from the source.")
        self.taken.setdefault((load, loader), []).append(result)
        return result

    def measure_towpath(self, load: Load) -> Measurement:
        ending = "warning" if load.has_bad_rows else "success"
        result = self.measure(load, "Towpath", partial(self.bench.run, load.workflow, ending))
        if result.rows["loaded"] + result.rows["failed"] != self.rows:
            raise SystemExit(f"{load.title}: Towpath counted {result.rows} of {self.rows:,} rows.")
        return result

    def measure_dlt(self, load: Load) -> None:
        bench = self.bench
        source = str(bench.files / load.source) if load.source.endswith(".csv") else bench.postgres_url
        target = bench.postgres_url if load.system == "pg" else f"sqlite:///{bench.sqlite_path}"
        self.measure(load, "dlt", partial(load_with_dlt, source, target, load.table, load.mode))

    def measure_tool(self, load: Load, commands: Sequence[Sequence[str]]) -> None:
        self.measure(load, "tool", lambda: Measurement(time_pipe(*commands), 0, {}))

    def find_seconds(self, load: Load, loader: str = "Towpath") -> float:
        return median(result.seconds for result in self.taken[load, loader])

    def find_peak_mb(self, load: Load, loader: str = "Towpath") -> float:
        return max(result.peak_mb for result in self.taken[load, loader])

    def _prepare(self, load: Load) -> None:
        if load.system == "lite":
            time_pipe(["sqlite3", str(self.bench.sqlite_path), SQLITE_TABLE])
        filling = [load.filling, f"VACUUM ANALYZE {load.table}"] if load.filling else []
        self.bench.psql("TRUNCATE plain, keyed, checked", *filling, "CHECKPOINT")


@contextmanager
def open_trial(rows: int, loads: Sequence[Load], *, undo: int = 0) -> Iterator[Trial]:
    with open_bench() as bench:
        create_data(bench, rows)
        warm = {**CSV.copy, "from": {"connection": "pg", "query": "SELECT 1 AS id"}}
        copies = {"warm": warm} | {load.workflow: load.copy for load in loads}
        bench.apply({name: [{"id": "load", "copy": copy}] for name, copy in copies.items()}, undo=undo)
        bench.run("warm")
        yield Trial(bench, rows)


def list_tools(bench: Bench) -> Mapping[Load, tuple[str, float, list[list[str]]]]:
    """For each load, the tool beside it, the highest ratio allowed, and the tool's commands."""
    csv, psql = bench.files / "source.csv", bench.psql_command
    stage = ("CREATE TEMP TABLE stage (LIKE source)", rf"\copy stage FROM '{csv}' CSV HEADER")
    pipe = [psql("COPY source TO STDOUT BINARY"), psql("COPY plain FROM STDIN BINARY")]
    importing = ["sqlite3", str(bench.sqlite_path), f".import --csv --skip 1 '{csv}' plain"]
    return {
        CSV: (r"psql's `\copy`", 1.5, [psql(rf"\copy plain FROM '{csv}' CSV HEADER")]),
        TABLE: ("a binary COPY pipe", 2, pipe),
        MERGE: ("plain SQL", 1.4, [psql(*stage, UPSERT)]),
        SQLITE: ("the sqlite3 shell", 1.5, [importing]),
    }


def compare_speed(rows: int, repeats: int = REPEATS) -> None:
    install_dlt()
    with open_trial(rows, [*CLEAN, KEYED, *SPOILED]) as trial:
        spoil(trial.bench.files / "source.csv", trial.bench.files / "spoiled.csv")
        tools, seconds = list_tools(trial.bench), trial.find_seconds
        for turn in range(repeats):
            for load, (_, _, commands) in tools.items():
                trial.measure_tool(load, commands)
                trial.measure_towpath(load)
                if not turn or seconds(load, "dlt") < HOPELESS_RATIO * seconds(load):
                    trial.measure_dlt(load)
            for load in (KEYED, *SPOILED):
                trial.measure_towpath(load)
    print_table(
        [f"{rows:,} rows", "beside", "its seconds", "Towpath's", "ratio", "at most", "met"],
        [
            [load.title, tool, *rate(seconds(load, "tool"), seconds(load), limit)]
            for load, (tool, limit, _) in tools.items()
        ],
    )
    print_table(
        [
            f"{rows:,} rows",
            "dlt's seconds",
            "Towpath's",
            "dlt's peak MB",
            "Towpath's",
            f"faster, under {MAX_MB} MB",
        ],
        [[load.title, *_rate_beside_dlt(trial, load)] for load in CLEAN],
    )
    print_table(
        ["0.1% bad rows, set aside", "clean seconds", "with bad rows", "ratio", "at most", "met"],
        [
            [load.title, *rate(seconds(clean), seconds(load), MAX_BAD_RATIO)]
            for load, clean in SPOILED.items()
        ],
    )


def _rate_beside_dlt(trial: Trial, load: Load) -> list[str]:
    theirs, ours = trial.find_seconds(load, "dlt"), trial.find_seconds(load)
    their_mb, our_mb = trial.find_peak_mb(load, "dlt"), trial.find_peak_mb(load)
    verdict = "yes" if ours < theirs and our_mb < MAX_MB else "NO"
    return [f"{theirs:.1f}", f"{ours:.1f}", f"{their_mb:.0f}", f"{our_mb:.0f}", verdict]


def _measure_once(rows: int, *, undo: int = 0) -> list[Measurement]:
    with open_trial(rows, CLEAN, undo=undo) as trial:
        return [trial.measure_towpath(load) for load in CLEAN]


def compare_undo(rows: int) -> None:
    table = [
        [load.title, f"{plain.seconds:.1f}", f"{kept.seconds:.1f}", f"{kept.seconds / plain.seconds:.2f}"]
        for load, plain, kept in zip(CLEAN, _measure_once(rows), _measure_once(rows, undo=3), strict=True)
    ]
    print_table([f"{rows:,} rows", "seconds without `undo`", "with it", "ratio"], table)


def compare_memory(rows: int) -> None:
    small, large = ([result.peak_mb for result in _measure_once(size)] for size in (rows, 10 * rows))
    table = [
        [load.title, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"]
        for load, few, many in zip(CLEAN, small, large, strict=True)
    ]
    print_table(["peak MB so far", f"{rows:,} rows", f"{10 * rows:,} rows", "ratio"], table)
    if max(small) >= MAX_MB or max(large) > max(small) * MAX_GROWTH:
        raise SystemExit(f"The worker must stay under {MAX_MB} MB, and grow by at most {MAX_GROWTH - 1:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument(
        "--memory", action="store_true", help="compare memory with that for ten times the rows"
    )
    parser.add_argument("--undo", action="store_true", help="compare each load with the same under `undo`")
    arguments = parser.parse_args()
    if arguments.memory:
        compare_memory(arguments.rows)
    elif arguments.undo:
        compare_undo(arguments.rows)
    else:
        compare_speed(arguments.rows, arguments.repeats)
