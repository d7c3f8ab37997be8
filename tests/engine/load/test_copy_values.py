import shutil
from decimal import Decimal

import pytest

LONG = "1234567890123456789012345678.0123456789"
COMMON = {
    "bigint": ["9007199254740993", "-9223372036854775808"],
    "numeric(38,10)": [LONG, "0.01233"],
    "numeric(10,2)": ["0.10", "99999999.99"],
    "double precision": ["0.1", "-Infinity", "1.7976931348623157e308"],
    "boolean": ["t", "f"],
    "text": ["", "01569", '\ufeffa,"b"\r\n\\.\n🙂', "\\N", "x" * 200_000],
    "varchar(5)": ["é "],
    "date": ["0001-01-01"],
    "time": ["02:30:00.5"],
    "timestamp": ["2024-03-10 02:30:33.614213"],
    "timestamptz": ["2024-11-03 01:30:00-05"],
    "bytea": ["\\x00ff", "\\x"],
    "jsonb": ['{"a": [1.10, null]}', "1.10"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
}
UNUSUAL = {
    "int4range": ["[1,5)"],
    "text[]": ['{"a,b",NULL}'],
    "interval": ["1 mon -2 days 00:00:03"],
    "point": ["(1,2)"],
    "json": ['{"a":1,  "a":2}'],
    "numeric": ["NaN", "1.500"],
    "date": ["infinity", "0044-03-15 BC"],
    "real": ["NaN", "0.1"],
    "bit(3)": ["101"],
    "char(3)": ["a"],
}
TYPES = """
    SELECT format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = '{}'::regclass AND attnum > 0 ORDER BY attnum
"""


def fill(postgres, samples):
    columns = ", ".join(f"c{index} {native}" for index, native in enumerate(samples))
    postgres.run(f"CREATE TABLE s (id int PRIMARY KEY, {columns})")
    with postgres.connect() as connection, connection.cursor().copy("COPY s FROM STDIN") as rows:
        for row in range(6):
            rows.write_row(
                [row, *(values[row] if row < len(values) else None for values in samples.values())]
            )


def as_text(postgres, table):
    return postgres.rows(f"SELECT r::text FROM {table} r ORDER BY id")


def test_common_types_come_back_exact(steps, postgres, target):
    fill(postgres, COMMON)
    database = postgres.endpoint.database
    postgres.run(
        f"ALTER DATABASE {database} SET DateStyle = 'German';"
        f"ALTER DATABASE {database} SET TimeZone = 'Asia/Tokyo'"
    )

    steps.copy(postgres, target, table="s", mode="merge")
    assert steps.copy(postgres, target, table="s", mode="merge").skipped == 6
    steps.copy(target, postgres, table="t", to="back")

    assert as_text(postgres, "back") == as_text(postgres, "s")


def test_postgresql_keeps_its_own_types(steps, postgres):
    fill(postgres, UNUSUAL)

    steps.copy(postgres, postgres, table="s", to="new.t", mode="merge")

    assert steps.copy(postgres, postgres, query="TABLE s", to="new.t", mode="merge").skipped == 6
    assert as_text(postgres, "new.t") == as_text(postgres, "s")
    assert postgres.rows(TYPES.format("new.t")) == postgres.rows(TYPES.format("s"))


def test_a_lone_column_keeps_null_apart_from_empty_text(steps, postgres, target):
    steps.copy(postgres, target, query="SELECT unnest(ARRAY[NULL, '', '\\.', NULL]) AS v")

    assert target.rows("SELECT v FROM t") == [(None,), ("",), ("\\.",), (None,)]


def test_an_enum_that_the_target_lacks_arrives_as_text(steps, postgres, target):
    postgres.run("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE s AS SELECT 'ok'::mood AS v")

    steps.copy(postgres, target, table="s")

    assert target.rows("SELECT v FROM t") == [("ok",)]


def test_postgresql_does_not_round(steps, postgres):
    postgres.run("CREATE DOMAIN price AS numeric(5,2); CREATE TABLE t (id int, v price)")

    steps.load("id,v\n1,1.25\n2,0.01233\n", postgres, tolerate=50)

    assert postgres.rows("SELECT * FROM t") == [(1, Decimal("1.25"))]


@pytest.mark.parametrize(
    ("declared", "kept", "altered"), [("DECIMAL(38,10)", 0.1, LONG), ("STRING", "a", "01569")]
)
def test_sqlite_does_not_alter_a_value(steps, sqlite, declared, kept, altered):
    sqlite.run(f"CREATE TABLE t (id int, v {declared})")

    steps.load(f"id,v\n1,{kept}\n2,{altered}\n", sqlite, tolerate=50)

    assert sqlite.rows("SELECT * FROM t") == [(1, kept)]
    assert [(reject.code, reject.value) for reject in steps.rejects] == [("altered", altered)]


def test_sqlite_values_that_break_their_declared_type_are_kept(steps, sqlite, postgres):
    sqlite.run(
        "CREATE TABLE s (a INTEGER, b VARCHAR(2), c NUMERIC(5,2), d DATE, e);"
        "INSERT INTO s VALUES (1, 'a', 1.5, '2024-01-01', 9007199254740993),"
        "('n/a', 'long', 0.125, 'soon', 0.5)"
    )

    steps.copy(sqlite, postgres, table="s")

    assert postgres.rows("SELECT * FROM t") == [
        ("1", "a", Decimal("1.5"), "2024-01-01", 9007199254740993),
        ("n/a", "long", Decimal("0.125"), "soon", Decimal("0.5")),
    ]


def test_stray_bytes_and_a_nul_are_rejected(steps, sqlite, postgres):
    sqlite.run("CREATE TABLE s (v TEXT); INSERT INTO s VALUES ('a'), (x'00ff'), ('b' || char(0))")

    steps.copy(sqlite, postgres, table="s", options={"max_error_percent": 100})

    assert postgres.rows("SELECT * FROM t") == [("a",)]
    assert [(reject.line, reject.code) for reject in steps.rejects] == [
        (2, "stray_bytes"),
        (3, "nul_character"),
    ]


def test_chinook_comes_back_exact(steps, make_store, target, shared_data):
    original, back = make_store("original"), make_store("back")
    shutil.copyfile(shared_data / "chinook" / "Chinook_Sqlite.sqlite", original.endpoint.path)
    tables = [name for (name,) in original.rows("SELECT name FROM sqlite_master WHERE type = 'table'")]
    assert len(tables) == 11

    for table in tables:
        steps.copy(original, target, table=table, to=table, mode="merge")
        steps.copy(target, back, table=table, to=table, mode="replace")

        everything = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert back.rows(everything) == original.rows(everything)
    assert back.rows("SELECT type FROM pragma_table_info('Invoice') WHERE name = 'Total'") == [
        ("NUMERIC(10,2)",)
    ]


def test_decimals_from_a_file_are_exact_and_compare_as_numbers(steps, target):
    steps.load(f"id,price\n1,9.50\n2,10.25\n3,{LONG}\n", target)

    found = target.rows("SELECT price FROM t WHERE price > 10 ORDER BY price")

    assert [Decimal(str(price)) for (price,) in found] == [Decimal("10.25"), Decimal(LONG)]
