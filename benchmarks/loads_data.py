"""The rows that the loads move, their targets, and the proof that a target holds them."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from zlib import crc32

import psycopg

from benchmarks.harness import Bench

FILL = """
    CREATE TABLE source AS SELECT i::bigint AS id, i % 1000::bigint AS shop, 'name ' || i AS name,
        md5(i::text) AS digest, 'x' || i % 7 AS tag,
        (i / 100.0)::numeric(12,2) AS price, (i / 8.0)::float8 AS weight, i % 2 = 0 AS paid,
        date '2020-01-01' + i % 999 AS day, timestamp '2020-01-01' + i * interval '1s' AS seen
    FROM generate_series(1, {rows}) i
"""
SQLITE_TABLE = """
    DROP TABLE IF EXISTS plain;
    CREATE TABLE plain (id INTEGER, shop INTEGER, name TEXT, digest TEXT, tag TEXT,
        price NUMERIC(12,2), weight REAL, paid BOOLEAN, day DATE, seen TIMESTAMP);
    VACUUM
"""
NAMES = ("id", "shop", "name", "digest", "tag", "price", "weight", "paid", "day", "seen")
# One row in a thousand is bad: those whose id has this remainder.
BAD_EVERY, BAD_REMAINDER = 1000, 7
IS_BAD = f"id % {BAD_EVERY} = {BAD_REMAINDER}"
SPOILS = (
    ("id", "twelve"),
    ("shop", "9" * 20),
    ("name", "one, field too many"),
    ("tag", "a\0b"),
    ("price", "1.23456"),
    ("weight", "heavy"),
    ("paid", "perhaps"),
    ("day", "2021-02-30"),
    ("seen", "2020-01-01 25:00:00"),
)
# Each loader has its own format of a truth value and of a whole second in SQLite.
SQLITE_ROWS = """
    SELECT printf('%d,%d,%s,%s,%s,%.6f,%.6f,%d,%s,%s', id, shop, name, digest, tag, price, weight,
        paid IN (1, 't'), day, replace(seen, '.000000', '')) FROM plain
"""
SOURCE_ROWS = """
    SELECT concat_ws(',', id, shop, name, digest, tag, round(price, 6), round(weight::numeric, 6),
        paid::int, day, seen) FROM source
"""


def create_data(bench: Bench, rows: int) -> None:
    bench.psql(
        FILL.format(rows=rows),
        "CREATE TABLE plain (LIKE source); CREATE TABLE keyed (LIKE source, PRIMARY KEY (id))",
        f"CREATE TABLE checked (LIKE source, CHECK (NOT {IS_BAD}))",
        "VACUUM ANALYZE source",
        rf"\copy source TO '{bench.files / 'source.csv'}' CSV HEADER",
    )


def spoil(clean: Path, spoiled: Path) -> None:
    with clean.open() as lines, spoiled.open("w") as written:
        written.write(next(lines))
        for line in lines:
            turn, remainder = divmod(int(line.partition(",")[0]), BAD_EVERY)
            if remainder != BAD_REMAINDER:
                written.write(line)
                continue
            row = dict(zip(NAMES, line.rstrip().split(","), strict=True))
            row.update([SPOILS[turn % len(SPOILS)]])
            written.write(",".join(row.values()) + "\n")


class Checksums:
    """Each is a count of rows and the sum of their hashes, which no order of rows changes."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._expected: dict[tuple[str, bool], tuple[int, int]] = {}

    def agree(self, system: str, table: str, *, without_bad: bool) -> bool:
        if (key := (system, without_bad)) not in self._expected:
            condition = f"NOT {IS_BAD}" if without_bad else "true"
            self._expected[key] = self._add_source() if system == "lite" else self._add("source", condition)
        if system == "lite":
            with closing(sqlite3.connect(self.bench.sqlite_path)) as connection:
                return _add_lines(connection.execute(SQLITE_ROWS)) == self._expected[key]
        return self._add(table, "true") == self._expected[key]

    def _add(self, table: str, condition: str) -> tuple[int, int]:
        digest = f"hashtextextended(ROW({', '.join(NAMES)})::text, 0)"
        with psycopg.connect(self.bench.postgres_url) as connection:
            [(rows, total)] = connection.execute(
                f"SELECT count(*), sum({digest}) FROM {table} WHERE {condition}"
            )
        return rows, total

    def _add_source(self) -> tuple[int, int]:
        with psycopg.connect(self.bench.postgres_url) as connection, connection.cursor("rows") as cursor:
            cursor.itersize = 20_000
            return _add_lines(cursor.execute(SOURCE_ROWS))


def _add_lines(lines: Iterable[tuple[str]]) -> tuple[int, int]:
    rows = total = 0
    for (line,) in lines:
        rows, total = rows + 1, total + crc32(line.encode())
    return rows, total
