"""MySQL's own types, and the values that it would silently change."""

import csv
import io

import pymysql
import pytest

from apps.engine.connectors.mysql import results
from apps.engine.errors import StepError

TYPED = {
    "bigint unsigned": "18446744073709551615",
    "int(6) zerofill": "12",
    "bit(1)": "1",
    "bit(64)": "18446744073709551615",
    "tinyint(1)": "7",
    "year": "0",
    "time(3)": "'-838:59:58.5'",
    "float": "16777215",
    "double": "0.30000000000000004",
    "decimal(65,30)": f"{'9' * 35}.{'1' * 30}",
    "enum('a','B''c')": "'B''c'",
    "set('x','y')": "'x,y'",
    "json": """'{"n": 0.10}'""",
    "timestamptz": "'2024-03-10 02:30:00.25'",
    "binary(2)": "x'00ff'",
    "text": r"'\\''\0😀 '",
}


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT * FROM s"}], ids=["table", "query"])
def test_its_own_types_come_back_exact(steps, maria, sqlite, reading):
    columns = ", ".join(f"c{index} {name}" for index, name in enumerate(TYPED))
    maria.run(f"CREATE TABLE s ({columns}); CREATE TABLE back LIKE s")
    maria.run(f"INSERT INTO s VALUES ({', '.join(TYPED.values())}), ({', '.join(['NULL'] * len(TYPED))})")

    steps.copy(maria, maria, to="made", **reading)
    steps.copy(maria, sqlite, table="made")
    steps.copy(sqlite, maria, table="t", to="back")

    assert maria.rows("SELECT *, c7 + 0e0 FROM back") == maria.rows("SELECT *, c7 + 0e0 FROM s")
    assert sqlite.rows("SELECT c1, c4, c6 FROM t")[0] == (12, 7, "-838:59:58.5")


MISFITS = [
    ("decimal(4,2)", "1.25", "1.255"),
    ("tinyint unsigned", "255", "256"),
    ("tinyint(1)", "true", "maybe"),
    ("year", "2024", "24"),
    ("bit(3)", "7", "8"),
    ("time", "100:00:00", "10:00:00.5"),
    ("double(6,2)", "1.25", "1.255"),
    ("double", "1", "Infinity"),
    ("datetime", "2024-03-10 02:30:00", "2024-03-10 02:30:00.5"),
    ("timestamptz", "2024-03-10 02:30:00", "1960-01-01 00:00:00"),
    ("enum('a','b')", "a", "A"),
    ("set('x','y')", "x,y", "y,x"),
    ("char(4)", "a", "a "),
    ("tinytext", "a", "a" + " " * 300),
    ("varchar(4) CHARACTER SET latin1", "é", "😀"),
    ("binary(2)", "\\x0001", "\\x00"),
    ("longtext", "a", "a" * 5_000_000),
]


def test_a_value_that_would_change_is_rejected(steps, maria):
    maria.run(f"CREATE TABLE t ({', '.join(f'c{index} {one[0]}' for index, one in enumerate(MISFITS))})")
    good = [one[1] for one in MISFITS]
    bad = [[*good[:index], one[2], *good[index + 1 :]] for index, one in enumerate(MISFITS)]
    text = io.StringIO()
    csv.writer(text).writerows([[f"c{index}" for index in range(len(good))], good, *bad])

    counts = steps.load(text.getvalue(), maria, tolerate=100)

    assert sorted(reject.line for reject in steps.rejects) == list(range(3, 3 + len(bad)))
    assert counts.loaded == 1


def test_zero_dates_are_rejects_with_one_line_in_the_log(steps, maria, sqlite):
    maria.run(
        "CREATE TABLE s (id int, day date); INSERT INTO s VALUES (0, '2024-03-10');"
        "INSERT INTO s SELECT seq, '0000-00-00' FROM seq_1_to_30000"
    )

    counts = steps.copy(maria, sqlite, table="s", options={"max_error_percent": 100})

    assert (counts.loaded, counts.failed, steps.rejects[0].value) == (1, 30_000, "0000-00-00")
    assert steps.log.count("30,000 rejected for column day") == 1
    assert len(steps.job.monitor.messages) < 8
    assert steps.copy(maria, sqlite, query="SELECT id, NULLIF(day, 0) AS day FROM s").loaded == 30_001


def test_keys_that_differ_in_case_or_spaces_stay_apart(steps, maria):
    for _ in range(2):
        steps.load('k,v\na,1\nA,2\n"a ",3\ná,4\n', maria, mode="merge", key="k")

    assert dict(maria.rows("SELECT * FROM t")) == {"a": 1, "A": 2, "a ": 3, "á": 4}


def test_a_key_that_the_table_takes_for_another_is_rejected(steps, maria):
    maria.run("CREATE TABLE t (k varchar(9) PRIMARY KEY, v text); INSERT INTO t VALUES ('a', 'x')")

    steps.load("k,v\na,X\nA,lost\n", maria, mode="merge", tolerate=50)

    assert maria.rows("SELECT * FROM t") == [("a", "X")]
    assert [(reject.code, reject.column) for reject in steps.rejects] == [("unique_violation", "k")]


def test_a_value_that_the_server_truncates_fails_the_read(steps, maria, sqlite):
    with pytest.raises(StepError, match="max_allowed_packet"):
        steps.copy(maria, sqlite, query="SELECT REPEAT('x', seq * 3000000) AS v FROM seq_1_to_2")


def test_rows_of_every_length_arrive_whole_and_in_order(steps, maria, sqlite):
    # The protocol writes a length in one, two or three bytes, and splits a row of 16 MB into several packets.
    sizes = [*range(3000), 65_535, 65_536, 3_400_000, 7]
    maria.run(f"CREATE TABLE s (n int); INSERT INTO s VALUES {', '.join(f'({size})' for size in sizes)}")
    texts = ", ".join(f"REPEAT('{letter}', n) AS {letter}" for letter in "abcde")

    steps.copy(maria, sqlite, query=f"SELECT IF(n % 3, 'é', NULL) AS mark, {texts}, n FROM s")

    assert sqlite.rows("SELECT * FROM t") == [
        ("é" if size % 3 else None, *(letter * size for letter in "abcde"), size) for size in sizes
    ]


@pytest.mark.parametrize("row", [b"\x05ab\x00", b"\x01a", b"\xfc\xff", b"\xfe" + b"\xff" * 8 + b"\x00"])
def test_a_row_that_is_shorter_than_it_says_is_an_error(row):
    with pytest.raises(pymysql.OperationalError, match="malformed"):
        results.split_rows(bytearray(4) + row + bytes(4) + b"\x01a\x01b", [4, 8 + len(row)], 2)
