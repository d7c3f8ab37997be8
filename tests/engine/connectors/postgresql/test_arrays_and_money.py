"""Lists, arrays and JSON arrays, and money, between PostgreSQL and everything else."""

import json
import random
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

WORDS = ["", " ", "NULL", "null", "a b", '"', "\\", "{", "}", ",", "'", "é😀", "\n", "\t", "[1]", "\\N", "1"]
MAKERS = {
    "text": lambda dice: "".join(dice.choices(WORDS, k=dice.randint(1, 3))),
    "bigint": lambda dice: dice.randint(-(2**63), 2**63 - 1),
    "float8": lambda dice: dice.uniform(-1, 1) * 10.0 ** dice.randint(-300, 300),
    "boolean": lambda dice: dice.random() < 0.5,
    "date": lambda dice: str(date.fromordinal(dice.randint(400_000, 800_000))),
}


def make_list(dice, make, lengths):
    if not lengths:
        return None if dice.random() < 0.2 else make(dice)
    return [make_list(dice, make, lengths[1:]) for _ in range(lengths[0])]


def write_lines(steps, rows):
    (steps.inbox / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_any_list_comes_back_from_an_array_as_it_went_in(steps, postgres, sqlite):
    dice = random.Random(14)
    shapes = [[], [0], [1], [5], [2, 3], [2, 1, 2]]
    rows = [
        {"id": row}
        | {
            f"v_{name}": make_list(dice, make, shape) if (shape := dice.choice(shapes)) else None
            for name, make in MAKERS.items()
        }
        for row in range(300)
    ]
    write_lines(steps, rows)
    postgres.run(f"CREATE TABLE t (id int, {', '.join(f'v_{name} {name}[]' for name in MAKERS)})")
    sqlite.run(f"CREATE TABLE t (id int, {', '.join(f'v_{name} json' for name in MAKERS)})")

    steps.copy("inbox", postgres, path="in.jsonl")
    steps.copy(postgres, sqlite, table="t")

    assert [row for (row,) in postgres.rows("SELECT to_json(t) FROM t ORDER BY id")] == rows
    back = sqlite.rows("SELECT * FROM t ORDER BY id")
    assert [[id, *(text and json.loads(text) for text in texts)] for id, *texts in back] == [
        list(row.values()) for row in rows
    ]


def test_a_list_that_an_array_cannot_hold_is_rejected(steps, postgres):
    postgres.run("CREATE TABLE t (id int, n numeric(5,2)[], i int[], s text[])")
    write_lines(
        steps,
        [
            {"id": 1, "n": [1.5], "i": [2.0], "s": [{"a": 1}, True]},
            {"id": 2, "n": [1.005]},
            {"id": 3, "i": [[1], [2, 3]]},
            {"id": 4, "i": [[], []]},
            {"id": 5, "i": [[1], [[2]]]},
            {"id": 6, "s": ["a\0"]},
            {"id": 7, "i": [1.5]},
        ],
    )

    steps.copy("inbox", postgres, path="in.jsonl", options={"max_error_percent": 100})

    assert postgres.rows("SELECT n, i, s FROM t") == [([Decimal("1.5")], [2], ['{"a": 1}', "true"])]
    codes = ["lost_digits", *["uneven_list"] * 3, "nul_character", "invalid_text_representation"]
    assert [reject.code for reject in steps.rejects] == codes


def test_parquet_lists_load_into_arrays(steps, postgres):
    rows = [
        {"d": [date(2024, 3, 10)], "b": [b"\0\xff", None], "n": [Decimal("1.10")], "p": [{"A": 1, "b": "x,"}]}
    ]
    pq.write_table(pa.Table.from_pylist(rows), steps.inbox / "in.parquet")
    postgres.run(
        "CREATE TYPE pair AS (a int, b text); CREATE TABLE t (d date[], b bytea[], n numeric[], p pair[])"
    )

    steps.copy("inbox", postgres, path="in.parquet")

    assert postgres.rows("SELECT d, b, n, to_json(p) FROM t") == [
        (rows[0]["d"], rows[0]["b"], rows[0]["n"], [{"a": 1, "b": "x,"}])
    ]


def test_arrays_and_json_convert_both_ways_within_postgresql(steps, postgres):
    postgres.run(
        """CREATE TYPE pair AS (a numeric, b text[]);
        CREATE TABLE s AS SELECT 1 AS id, ARRAY[(12345678901234567890.10, '{x}')::pair] AS p,
            ARRAY['[1]', '"a"', '{"k": null}']::jsonb[] AS j,
            ARRAY[timestamptz '2024-03-10 02:30:00.5+02'] AS z;
        CREATE TABLE t (id int, p jsonb, j jsonb, z json); CREATE TABLE back (LIKE s)"""
    )

    steps.copy(postgres, postgres, table="s")
    steps.copy(postgres, postgres, table="t", to="back", mode="merge", key="id")

    assert postgres.rows("SELECT p::text FROM t") == [('[{"a": 12345678901234567890.10, "b": ["x"]}]',)]
    assert postgres.rows("SELECT back::text FROM back") == postgres.rows("SELECT s::text FROM s")


def test_money_loads_into_numbers_and_back(steps, postgres, target):
    amounts = [Decimal("-1234567.89"), Decimal("0.05"), Decimal("1234.56")]
    postgres.run(f"CREATE TABLE s AS SELECT unnest(ARRAY[{', '.join(map(str, amounts))}])::money AS v")
    postgres.run("CREATE TABLE back (v money)")
    target.run("CREATE TABLE t (v numeric(12,2))")

    steps.copy(postgres, target, table="s")
    steps.copy(target, postgres, table="t", to="back")

    assert [Decimal(str(value)) for (value,) in target.rows("SELECT v FROM t ORDER BY v")] == amounts
    assert postgres.rows("TABLE back ORDER BY 1") == postgres.rows("TABLE s ORDER BY 1")


def test_converted_columns_load_once_in_an_incremental_copy(postgres, follow):
    postgres.run("CREATE TABLE s (id int, at int, price money DEFAULT 1.5, tags text[] DEFAULT '{a}')")
    postgres.run("CREATE TABLE t (id int, at int, price numeric, tags jsonb)")
    feed = follow(postgres, postgres)

    for row in (1, 2):
        feed.add((row, 7))
        feed.run()

    assert postgres.rows("TABLE t ORDER BY id") == [(row, 7, Decimal("1.50"), ["a"]) for row in (1, 2)]
