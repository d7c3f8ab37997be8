"""Values for the types that PostgreSQL would silently round or truncate."""

import csv
import io

TYPES = r"""
    CREATE DOMAIN cents AS numeric(8,2); CREATE DOMAIN readings AS real[];
    CREATE TYPE item AS (note text, gone int, price cents, days date[]);
    ALTER TYPE item DROP ATTRIBUTE gone;
    CREATE TYPE realrange AS RANGE (subtype = real);
    CREATE TYPE mood AS ENUM ('1.005');
"""
# For each type, what is given and what the table then holds. None is a rejected row.
CASES = {
    "real[]": {
        "{0.1, NULL}": "{0.1,NULL}",
        "[0:0]={NaN}": "[0:0]={NaN}",
        "{{1},{16777217}}": None,
        '{"0.123456789" }': None,
        "{1,2": None,
    },
    "float8[]": {"{1e300}": "{1e+300}", "{9007199254740993}": None},
    "numeric(5,2)[]": {"{1.500,1e1}": "{1.50,10.00}", "{1.005}": None, r"{1.00\5}": None},
    "varchar(3)[]": {'{"a,b", c d }': '{"a,b","c d"}', '{"ab    "}': None},
    "date[]": {'{"0044-03-15 BC",infinity}': '{"0044-03-15 BC",infinity}', '{"2024-03-10 12:00"}': None},
    "timestamp[]": {
        '{"2024-03-10 12:00+02"}': '{"2024-03-10 10:00:00"}',
        '{"2024-03-10 12:00:00.1234567"}': None,
    },
    "jsonb[]": {r'{"{\"a\": 1}"}': r'{"{\"a\": 1}"}', r'{"{\"a\": 1, \"a\": 2}"}': None},
    "money": {
        "$1,234.50": "$1,234.50",
        "-2.5": "-$2.50",
        "($3.00)": "-$3.00",
        "1.005": None,
        "$1.005": None,
        "1,50": None,
    },
    "money[]": {"{1.5}": "{$1.50}", "{1.505}": None},
    "daterange": {"empty": "empty", "[2024-01-01,)": "[2024-01-01,)", "[2024-01-01 10:00,)": None},
    "realrange": {"(,0.5]": "(,0.5]", "[1,16777217)": None},
    "realmultirange": {"{[1,2), [3,4)}": "{[1,2),[3,4)}", "{[1,2),[3,16777217)}": None},
    "cents": {"1.5": "1.50", "1.005": None},
    "cents[]": {"{1.5}": "{1.50}", "{1.005}": None},
    "readings": {"{1.5}": "{1.5}", "{16777217}": None},
    "item": {
        '("1.005, ""or"" (so)",1.5,)': '("1.005, ""or"" (so)",1.50,)',
        "(a,1.005,)": None,
        '(,,"{""2024-03-10 12:00""}")': None,
    },
    "item[]": {'{"(1.005,+1,)"}': '{"(1.005,1.00,)"}', '{"(a,1,)","(b,1.005,)"}': None},
    "mood[]": {"{1.005}": "{1.005}"},
    "point": {"(1.5,-2)": "(1.5,-2)", "(9007199254740993,0)": None},
    "name": {"é" * 31: "é" * 31, "é" * 32: None},
    "interval": {"1.5 days": "1 day 12:00:00", "0.0000001 s": None, "0.5 us": None, "1.05 years": None},
    "interval(0)": {"2000 ms": "00:00:02", "1500 ms": None, "00:00:01.5": None},
    "interval day": {"1 mon 2 days": "1 mon 2 days", "P3D": "3 days", "1 day 02:00": None, "1.5 days": None},
    "interval hour to minute": {"02:30:00": "02:30:00", "02:30:01": None},
    "timetz": {"10:00:00.5+02": "10:00:00.5+02", "10:00:00.1234567+02": None},
}


def test_values_inside_other_types_arrive_exact_or_are_rejected(steps, postgres):
    names = {native: f"c{index}" for index, native in enumerate(CASES)}
    postgres.run(f"{TYPES} CREATE TABLE t (id int, {', '.join(f'{names[n]} {n}' for n in CASES)})")
    cases = [(native, given) for native in CASES for given in CASES[native]]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", *names.values()])
    writer.writeheader()
    writer.writerows({"id": index, names[native]: given} for index, (native, given) in enumerate(cases))

    steps.load(text.getvalue(), postgres, tolerate=100, separator=",", skip_rows=0, footer_rows=0)

    held = dict(postgres.rows(f"SELECT id, concat({', '.join(names.values())}) FROM t"))
    assert {case: held.get(index) for index, case in enumerate(cases)} == {
        (native, given): CASES[native][given] for native, given in cases
    }


def test_a_type_of_the_same_name_may_keep_less_in_the_target(steps, make_store, postgres):
    shop = make_store("shop", "postgresql")
    shop.run("CREATE TYPE pair AS (a numeric); CREATE TABLE s (v pair, w float8[])")
    shop.run("INSERT INTO s VALUES ('(1.5)', '{0.5}'), ('(1.55)', NULL), (NULL, '{16777217}')")
    postgres.run("CREATE TYPE pair AS (a numeric(5,1)); CREATE TABLE t (v pair, w real[])")

    steps.copy(shop, postgres, table="s", options={"max_error_percent": 100})

    assert postgres.rows("SELECT v::text, w::text FROM t") == [("(1.5)", "{0.5}")]
    assert [(reject.column, reject.code) for reject in steps.rejects] == [
        ("v", "lost_digits"),
        ("w", "lost_digits"),
    ]


def test_a_number_that_an_extension_would_round_is_rejected(steps, postgres):
    postgres.run("CREATE EXTENSION seg; CREATE EXTENSION cube; CREATE EXTENSION hstore; CREATE EXTENSION isn")
    postgres.run("CREATE TABLE t (id int, s seg, c cube[], h hstore, i isbn13)")
    rows = [
        '1;1.5 .. 2.250;{"(0.10000000000000001, -2)"};b=>1.0, a=>2;9780393040029',
        "2;1.23456789;;;",
        "3;nonsense;;;",
        '4;;{"(9007199254740993)"};;',
        "5;0.10000000149011612;;;",
    ]

    steps.load("\n".join(["id;s;c;h;i", *rows]), postgres, tolerate=100, separator=";")

    assert postgres.rows("SELECT id FROM t ORDER BY id") == [(1,), (5,)]
    assert [(reject.column, reject.code) for reject in steps.rejects][:2] == [
        ("s", "lost_digits"),
        ("c", "lost_digits"),
    ]
