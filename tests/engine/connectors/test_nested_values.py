"""Lists, maps and structs, into and out of DuckDB and ClickHouse."""

import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from apps.engine.connectors import connect
from apps.engine.connectors.duckdb.types import read_type
from apps.engine.definition.copy import SourceSpec

TYPES = {
    "numbers": ("UBIGINT[]", "Array(Nullable(UInt64))"),
    "words": ("VARCHAR[][]", "Array(Array(LowCardinality(String)))"),
    "prices": ("MAP(INTEGER, DECIMAL(30, 10))", "Map(Int32, Decimal(30, 10))"),
    "events": (
        'STRUCT("at" TIMESTAMPTZ, "is ok" BOOLEAN, rate FLOAT)[]',
        "Array(Tuple(at DateTime64(6, 'UTC'), `is ok` Bool, rate Float32))",
    ),
}


def create(store, **types):
    """`types` has each column's DuckDB and ClickHouse type names."""
    is_house = store.name == "house"
    columns = ", ".join(f"{name} {type_names[is_house]}" for name, type_names in types.items())
    store.run(f"CREATE TABLE t (id int, {columns}) {'ENGINE = MergeTree ORDER BY id' * is_house}")


@pytest.fixture(params=["duck", "house"])
def nesting(request):
    return request.getfixturevalue(request.param)


def make_row(rng):
    def some(make):
        return [make() for _ in range(rng.randrange(3))]

    def make_word():
        return rng.choice(["", "NULL", "a, b", "it's", '"', "\\", "[]", " é\n", "007"])

    def make_event():
        rate = rng.choice([0.1, 1e-30, "NaN", "-Infinity"])
        return {"at": "2024-03-10 02:30:00.000001+00", "is ok": rng.random() < 0.5, "rate": rate}

    prices = ", ".join(f'"{key}": {rng.randrange(10**20)}.0000000001' for key in range(rng.randrange(3)))
    return [
        json.dumps(some(lambda: rng.choice([None, 0, 2**64 - 1]))),
        json.dumps(some(lambda: some(make_word))),
        f"{{{prices}}}",
        json.dumps(some(make_event)),
    ]


def test_json_goes_in_and_comes_back_exact(steps, nesting, sqlite):
    rng = random.Random(7)
    rows = [(number, *make_row(rng)) for number in range(60)]
    sqlite.run(f"CREATE TABLE s (id int, {', '.join(f'{name} text' for name in TYPES)})")
    with sqlite.connect() as connection:
        connection.executemany("INSERT INTO s VALUES (?, ?, ?, ?, ?)", rows)
    create(nesting, **TYPES)

    steps.copy(sqlite, nesting, table="s")
    steps.copy(nesting, nesting, table="t", to="again")
    steps.copy(nesting, sqlite, table="again")

    def parse(found):
        return [[json.loads(str(text), parse_float=Decimal) for text in row] for row in found]

    assert parse(sqlite.rows("SELECT * FROM t ORDER BY id")) == parse(rows)
    with connect(nesting.endpoint) as database:
        made, again = (database.inspect(database.locate(name)).columns[1:] for name in ("t", "again"))
    assert again == made


def test_a_row_with_an_element_that_would_change_is_rejected(steps, nesting):
    create(
        nesting,
        n=("UTINYINT[]", "Array(UInt8)"),
        m=("MAP(VARCHAR, DATE)", "Map(String, Date)"),
        s=("STRUCT(a INTEGER)", "Tuple(a Int32)"),
    )
    good = {"n": "[1, 2]", "m": '{"k": "2024-03-10"}', "s": '{"a": 1}'}
    bad = [
        *(("n", text) for text in ("[256]", "[1.5]", "[[1]]", "1", "[1", '["\\ud800"]')),
        *(("m", text) for text in ('{"k": "2024-02-30"}', '{"k": "2024-03-10", "k": "2024-03-11"}')),
        *(("s", text) for text in ('{"a": 1, "b": 2}', '{"a": 1, "a": 2}')),
    ]
    rows = [good, *({**good, name: text} for name, text in bad)]
    pq.write_table(pa.Table.from_pylist([{"id": 1, **row} for row in rows]), steps.inbox / "in.parquet")

    counts = steps.copy("inbox", nesting, path="in.parquet", options={"max_error_percent": 100})

    assert (counts.loaded, [reject.column for reject in steps.rejects]) == (1, [name for name, _ in bad])


def test_lists_travel_to_and_from_postgresql_arrays(steps, nesting, postgres):
    create(nesting, n=("INTEGER[]", "Array(Nullable(Int32))"), v=("VARCHAR[]", "Array(String)"))
    postgres.run(
        "CREATE TABLE s (id int, n int[], v text[]); CREATE TABLE t (LIKE s);"
        "INSERT INTO s VALUES (1, '{1,NULL}', ARRAY['a,b', 'NULL', '\"']), (2, '{}', '{}')"
    )

    steps.copy(postgres, nesting, table="s")
    steps.copy(nesting, postgres, table="t")

    assert postgres.rows("SELECT * FROM t ORDER BY id") == postgres.rows("SELECT * FROM s ORDER BY id")


def test_duckdb_takes_its_own_text_and_nulls_and_merges(steps, duck):
    duck.run("CREATE TABLE t (id int PRIMARY KEY, v VARCHAR[2], s STRUCT(a INTEGER[]))")
    steps.load("id,v,s\n1,\"[a, NULL]\",{'a': [1]}\n2,,\n3,[a],\n", duck, mode="merge", tolerate=50)
    assert [reject.line for reject in steps.rejects] == [4]

    counts = steps.load('id,v,s\n1,"[""a"", null]","{""a"": [1]}"\n2,,{}\n', duck, mode="merge")

    assert (counts.skipped, counts.updated) == (1, 1)
    assert duck.rows("FROM t ORDER BY id") == [(1, ("a", None), {"a": [1]}), (2, None, {"a": None})]


def test_duckdbs_own_text_gets_the_same_checks_and_a_list_can_be_retyped(steps, duck):
    duck.run("CREATE TABLE t (v DATE[])")

    assert steps.load("v\n[2024-03-10]\n[infinity]\n", duck, tolerate=50).failed == 1

    with connect(duck.endpoint) as database:
        table = database.inspect(database.locate("t"))
        database.retype(table, table.columns[0], read_type("v", "VARCHAR"))
    assert duck.rows("FROM t") == [("[2024-03-10]",)]


def test_a_row_with_a_list_keeps_the_text_that_it_is_recognised_by(follow, nesting, sqlite):
    create(nesting, v=("VARCHAR[]", "Array(String)"))
    nesting.run("INSERT INTO t VALUES (1, ['a', 'b'])")
    feed = follow(nesting, sqlite, reading={"table": "t"}, column="id")

    assert [feed.run().loaded, feed.run().loaded] == [1, 0]

    assert sqlite.rows("SELECT v FROM t") == [('["a", "b"]',)]
    with connect(nesting.endpoint) as connector:
        [rows] = connector.read(SourceSpec(connection=nesting.name, table="t"), {}).scan()
    assert rows["v"].to_pylist() == [{"duck": "[a, b]", "house": "['a','b']"}[nesting.name]]


def test_empty_and_unnamed_values_of_a_query_are_read(steps, nesting, sqlite):
    create(nesting, v=("text", "String"))

    steps.copy(nesting, sqlite, query="SELECT [] AS a, [NULL] AS b, (1, 'x') AS c")

    assert sqlite.rows("SELECT * FROM t") == [("[]", "[null]", '[1, "x"]')]
