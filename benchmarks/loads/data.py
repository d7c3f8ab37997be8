"""The rows that the loads move, as files, and the checksum that proves that a target holds them.

DuckDB makes the rows and reads the targets back, so neither depends on Towpath's readers or writers.
"""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path

import duckdb
import xlsxwriter

COLUMNS = {
    "id": "bigint",
    "shop": "bigint",
    "name": "text",
    "digest": "text",
    "tag": "text",
    "price": "numeric(12,2)",
    "weight": "double precision",
    "paid": "boolean",
    "day": "date",
    "seen": "timestamp",
}
PLAIN = """
    SELECT i AS id, i % 1000 AS shop, 'name ' || i AS name, md5(i::text) AS digest, 'x' || i % 7 AS tag,
        (i / 100)::numeric(12,2) AS price, i / 8 AS weight, i % 2 = 0 AS paid,
        date '2020-01-01' + (i % 999)::int AS day, timestamp '2020-01-01' + to_seconds(i) AS seen
    FROM range(1, {rows} + 1) numbers(i)
"""
REALISTIC = f"""
    SELECT * REPLACE (
        CASE WHEN id % 101 = 0 THEN 'Flat ' || id || chr(10) || 'High Street' WHEN id % 23 > 0 THEN
            ['Ada Byrne', 'Zoë Müller', 'Hill, Dale & Co', 'Le "Café" Rouge', 'O''Neill', '山田商店',
                'Ольга', 'Sam Okafor', 'north; south'][1 + id % 9] || ' ' || id END AS name,
        CASE WHEN id % 5 > 0 THEN tag END AS tag,
        CASE WHEN id % 17 > 0 THEN price END AS price,
        CASE WHEN id % 13 > 0 THEN day END AS day
    ) FROM ({PLAIN})
"""
# One row in a thousand is bad: those whose id has this remainder.
IS_BAD = "id % 1000 = 7"
# DuckDB would quote or refuse two of the bad values, so it writes these words in their place.
STAND_INS = {b"EXTRA_FIELD": b"one, field too many", b"NUL_BYTE": b"a\0b"}
SPOILS = {
    "id": "twelve",
    "shop": "9" * 20,
    "name": "EXTRA_FIELD",
    "tag": "NUL_BYTE",
    "price": "1.23456",
    "weight": "heavy",
    "paid": "perhaps",
    "day": "2021-02-30",
    "seen": "2020-01-01 25:00:00",
}
FILE_ROWS = 20  # of each small file
SPARSE_KEYS = 1500

Checksum = tuple[int, int]


def read_csv(path: Path, *, null: str = "") -> str:
    """SQL for a file with a header, in which the field `null` means NULL unless it is quoted."""
    dialect = f"""header = true, delim = ',', nullstr = '{null}', quote = '"', escape = '"'"""
    return f"FROM read_csv('{path}', {dialect}, all_varchar = true, allow_quoted_nulls = false)"


class Rows:
    """So many rows of ten mixed columns. In its methods' queries, they are the table `source`."""

    def __init__(self, folder: Path, count: int, *, is_plain: bool = False) -> None:
        self.count, self.folder = count, folder / f"rows_{count}"
        self.folder.mkdir(exist_ok=True)
        self.duck = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.duck.execute("SET enable_progress_bar = false")
        self.duck.execute(f"CREATE VIEW source AS {(PLAIN if is_plain else REALISTIC).format(rows=count)}")

    def export(self, path: Path, query: str = "FROM source", options: str = "") -> Path:
        """Write a query's rows in the format that the path's extension names."""
        if ".csv" in path.suffixes and not options:  # Truth values are as PostgreSQL writes them.
            query = f"SELECT * REPLACE (left(paid::text, 1) AS paid) FROM ({query})"
        self.duck.execute(f"COPY ({query}) TO '{path}' {options and f'({options})'}")
        return path

    def write(self, name: str) -> None:
        WRITERS.get(name, Rows.export)(self, self.folder / name)

    def add_up(self, query: str) -> Checksum:
        """The count of a query's rows and the sum of their hashes, which no order of rows changes."""
        # More decimal places than the column has, so that the cast hides no wrong digit.
        kinds = COLUMNS | {"price": "numeric(18,6)", "day": "timestamp"}
        values = ", ".join(f"{name}::{kind}" for name, kind in kinds.items())
        [found] = self.duck.execute(f"SELECT count(*), sum(hash({values})) FROM ({query})").fetchall()
        return found

    def list_sparse(self) -> list[dict[str, str]]:
        """Records that each have two of many keys."""
        chance = random.Random(1)
        return [
            {f"key_{key}": f"value {number} é" for key in chance.sample(range(SPARSE_KEYS), 2)}
            for number in range(self.count)
        ]

    def holds_sparse(self, dump: Path) -> bool:
        with dump.open(newline="", encoding="utf-8") as file:
            found = [sorted(pair for pair in row.items() if pair[1]) for row in csv.DictReader(file)]
        return sorted(found) == sorted(sorted(record.items()) for record in self.list_sparse())


def _write_semicolons(rows: Rows, path: Path) -> None:
    commas = ", ".join(f"replace({name}::text, '.', ',') AS {name}" for name in ("price", "weight"))
    rows.export(path, f"SELECT * REPLACE ({commas}) FROM source", "DELIMITER ';'")


def _write_spoiled(rows: Rows, path: Path) -> None:
    values = ", ".join(
        f"if({IS_BAD} AND id // 1000 % {len(SPOILS)} = {place}, '{bad}', {name}::text) AS {name}"
        for place, (name, bad) in enumerate(SPOILS.items())
    )
    text = rows.export(path, f"SELECT * REPLACE ({values}) FROM source", "FORMAT csv").read_bytes()
    for word, bad_bytes in STAND_INS.items():
        text = text.replace(word, bad_bytes)
    path.write_bytes(text)


def _write_workbook(rows: Rows, path: Path) -> None:
    # Without `constant_memory` the texts are shared, as in a file that Excel wrote.
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm:ss"}) as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([list(COLUMNS), *rows.duck.execute("FROM source").fetchall()]):
            sheet.write_row(number, 0, row)


def _write_small_files(rows: Rows, wildcard: Path) -> None:
    with rows.export(rows.folder / "whole.csv").open(newline="", encoding="utf-8") as whole:
        header, *lines = csv.reader(whole)
    for first in range(0, len(lines), FILE_ROWS):
        path = wildcard.with_name(wildcard.name.replace("*", str(first)))
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *lines[first : first + FILE_ROWS]])


WRITERS: dict[str, Callable[[Rows, Path], object]] = {
    "source.tsv": lambda rows, path: rows.export(path, options="FORMAT csv, DELIMITER '\t'"),
    "source.json": lambda rows, path: rows.export(path, options="ARRAY true"),
    "source.jsonl.gz": lambda rows, path: rows.export(path, options="FORMAT json, COMPRESSION gzip"),
    "source.xlsx": _write_workbook,
    "semicolons.csv": _write_semicolons,
    "spoiled.csv": _write_spoiled,
    "small-*.csv": _write_small_files,
    "sparse.json": lambda rows, path: path.write_text(json.dumps(rows.list_sparse())),
}
