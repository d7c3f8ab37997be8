"""Times four loads beside the database's own tool, or with `undo`, or compares memory at two sizes."""

import argparse
from collections.abc import Iterator

from benchmarks.harness import Bench, Measurement, open_bench, print_table, time_pipe

MAX_MB, MAX_GROWTH = 300, 1.1
FILL = """
    CREATE TABLE source AS SELECT i::bigint AS id, i % 1000 AS shop, 'name ' || i AS name,
        md5(i::text) AS digest, 'x' || i % 7 AS tag,
        (i / 100.0)::numeric(12,2) AS price, (i / 8.0)::float8 AS weight, i % 2 = 0 AS paid,
        date '2020-01-01' + i % 999 AS day, timestamp '2020-01-01' + i * interval '1s' AS seen
    FROM generate_series(1, {rows}) i
"""
SQLITE_TABLE = """
    DROP TABLE IF EXISTS plain;
    CREATE TABLE plain (id INTEGER, shop INTEGER, name TEXT, digest TEXT, tag TEXT,
        price NUMERIC(12,2), weight REAL, paid BOOLEAN, day DATE, seen TIMESTAMP)
"""
OTHERS = ("shop", "name", "digest", "tag", "price", "weight", "paid", "day", "seen")
UPSERT = "INSERT INTO keyed SELECT * FROM stage ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in OTHERS
)
HALF = f"INSERT INTO keyed SELECT id, 1 + {', '.join(OTHERS)} FROM source WHERE id % 2 = 0"
CSV = {"connection": "files", "path": "source.csv"}
PLAIN = {"connection": "pg", "table": "plain"}
COPIES = {
    "csv": {"from": CSV, "to": PLAIN},
    "table": {"from": {"connection": "pg", "table": "source"}, "to": PLAIN},
    "merge": {"from": CSV, "to": {"connection": "pg", "table": "keyed", "mode": "merge"}},
    "sqlite": {"from": CSV, "to": {"connection": "lite", "table": "plain"}},
    "warm": {"from": {"connection": "pg", "query": "SELECT 1 AS id"}, "to": PLAIN},
}


def measure(
    bench: Bench, rows: int, *, with_tools: bool, undo: int = 0
) -> Iterator[tuple[str, str, float, Measurement]]:
    """Each load's name, the tool beside it, that tool's seconds, and what Towpath took."""
    csv, psql = bench.files / "source.csv", bench.spell_psql
    bench.psql(
        FILL.format(rows=rows),
        "CREATE TABLE plain (LIKE source); CREATE TABLE keyed (LIKE source, PRIMARY KEY (id))",
        "VACUUM ANALYZE source",
        rf"\copy source TO '{csv}' CSV HEADER",
    )
    bench.apply({name: [{"id": "load", "copy": copy}] for name, copy in COPIES.items()}, undo=undo)
    bench.run("warm")
    empty, sqlite = psql("TRUNCATE plain", "CHECKPOINT"), ["sqlite3", str(bench.sqlite_path)]
    half_full = psql("TRUNCATE plain, keyed", HALF, "VACUUM ANALYZE keyed", "CHECKPOINT")
    stage = ("CREATE TEMP TABLE stage (LIKE source)", rf"\copy stage FROM '{csv}' CSV HEADER")
    pipe = [psql("COPY source TO STDOUT BINARY"), psql("COPY plain FROM STDIN BINARY")]
    importing = [*sqlite, f".import --csv --skip 1 '{csv}' plain"]
    for workflow, title, tool, prepare, commands in (
        (
            "csv",
            "CSV to PostgreSQL",
            r"psql's `\copy`",
            empty,
            [psql(rf"\copy plain FROM '{csv}' CSV HEADER")],
        ),
        ("table", "PostgreSQL to PostgreSQL", "a binary COPY pipe", empty, pipe),
        ("merge", "merge, half the keys present", "plain SQL", half_full, [psql(*stage, UPSERT)]),
        ("sqlite", "CSV to SQLite", "the sqlite3 shell", [*sqlite, SQLITE_TABLE], [importing]),
    ):
        seconds = 0.0
        if with_tools:
            time_pipe(prepare)
            seconds = time_pipe(*commands)
        time_pipe(prepare)
        result = bench.run(workflow)
        if result.rows["loaded"] != rows:
            raise SystemExit(f"{title} loaded {result.rows['loaded']:,} of {rows:,} rows.")
        yield title, tool, seconds, result


def compare_speed(rows: int) -> None:
    with open_bench() as bench:
        table = [
            [
                title,
                tool,
                f"{theirs:.1f}",
                f"{ours.seconds:.1f}",
                f"{ours.seconds / theirs:.2f}",
                f"{ours.peak_mb:.0f}",
            ]
            for title, tool, theirs, ours in measure(bench, rows, with_tools=True)
        ]
    print_table([f"{rows:,} rows", "beside", "its seconds", "Towpath's", "ratio", "peak MB so far"], table)


def compare_undo(rows: int) -> None:
    times: dict[str, list[float]] = {}
    for undo in (0, 3):
        with open_bench() as bench:
            for title, _, _, result in measure(bench, rows, with_tools=False, undo=undo):
                times.setdefault(title, []).append(result.seconds)
    table = [
        [title, f"{plain:.1f}", f"{kept:.1f}", f"{kept / plain:.2f}"]
        for title, (plain, kept) in times.items()
    ]
    print_table([f"{rows:,} rows", "seconds without `undo`", "with it", "ratio"], table)


def compare_memory(rows: int) -> None:
    peaks: dict[str, list[float]] = {}
    for size in (rows, 10 * rows):
        with open_bench() as bench:
            for title, _, _, result in measure(bench, size, with_tools=False):
                peaks.setdefault(title, []).append(result.peak_mb)
    table = [
        [title, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"] for title, (few, many) in peaks.items()
    ]
    print_table(["peak MB so far", f"{rows:,} rows", f"{10 * rows:,} rows", "ratio"], table)
    if any(few >= MAX_MB or many > few * MAX_GROWTH for few, many in peaks.values()):
        raise SystemExit(f"The worker must stay under {MAX_MB} MB, and grow by at most {MAX_GROWTH - 1:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--memory", action="store_true", help="compare memory with that for ten times the rows"
    )
    parser.add_argument("--undo", action="store_true", help="compare each load with the same under `undo`")
    arguments = parser.parse_args()
    compare = compare_memory if arguments.memory else compare_undo if arguments.undo else compare_speed
    compare(arguments.rows)
