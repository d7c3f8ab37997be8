"""What a file's values become in a table, and in another file."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from apps.engine.errors import StepError
from tests.engine.formats.read.workbooks import save


@pytest.fixture
def pg(make_store):
    return make_store("pg", "postgresql")


def test_unused_nanoseconds_make_real_types_and_later_ones_are_rejected(steps, pg):
    def load(nanos):
        types = {"at": pa.timestamp("ns"), "zoned": pa.timestamp("ns", "UTC"), "clock": pa.time64("ns")}
        table = pa.table({name: pa.array(nanos, type) for name, type in types.items()})
        pq.write_table(table, steps.inbox / "a.parquet")
        return steps.copy("inbox", pg, path="a.parquet", options={"max_error_percent": 50})

    load([1000])
    counts = load([1000, 1001])

    at = datetime(1970, 1, 1, 0, 0, 0, 1)
    assert pg.rows("TABLE t") == [(at, at.replace(tzinfo=UTC), time(0, 0, 0, 1))] * 2
    assert (counts.failed, steps.rejects[0].code) == (1, "lost_digits")


def test_nanoseconds_in_any_file_keep_the_column_from_losing_them(steps, pg):
    for name, nanos in ("a", 0), ("b", 1):
        pq.write_table(
            pa.table({"at": pa.array([nanos], pa.timestamp("ns"))}), steps.inbox / f"{name}.parquet"
        )

    steps.copy("inbox", pg, path="*.parquet")

    assert pg.rows("TABLE t") == [("1970-01-01 00:00:00",), ("1970-01-01 00:00:00.000000001",)]


def test_far_int96_dates_survive_a_copy_and_block_an_append(export, outbox, steps):
    table = pa.table({"at": [datetime(9999, 12, 31)]})
    for path in steps.inbox / "a.parquet", outbox / "old.parquet":
        pq.write_table(table, path, use_deprecated_int96_timestamps=True)

    export({"connection": "inbox", "path": "a.parquet"}, "new.parquet")

    assert pq.read_table(outbox / "new.parquet") == table
    with pytest.raises(StepError, match="INT96"):
        export("at\n2024-03-10\n", "old.parquet")


def test_a_calculated_cell_is_what_the_spreadsheet_shows_unless_it_is_bound_for_a_float(steps, pg):
    pg.run("CREATE TABLE t (a numeric(10, 2), b int, c float8, d real, e bigint)")
    row = [0.1 + 0.7, 2.9999999999999996 - 1e-15, 0.1 + 0.7, 0.1 + 0.7, 1234567890123456]
    (steps.inbox / "a.xlsx").write_bytes(save([list("abcde"), row])["a.xlsx"])

    steps.copy("inbox", pg, path="a.xlsx")
    steps.copy("inbox", pg, path="a.xlsx", to="new")

    assert pg.rows("TABLE t") == [(Decimal("0.80"), 3, 0.1 + 0.7, 0.8, 1234567890123456)]
    assert pg.rows("SELECT a FROM new") == [(Decimal("0.8"),)]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "a,b,c\n2.5,1,2024-03-10\nnan,NaN,NaT\n"), ("a.jsonl", '{"a": 2.5}\n{"a": NaN, "b": NaN}')],
)
def test_nan_is_null_where_the_column_cannot_hold_it(steps, sqlite, pg, name, text):
    (steps.inbox / name).write_text(text)
    for target in sqlite, pg:
        target.run("CREATE TABLE t (a real, b int, c date)")
        steps.copy("inbox", target, path=name)

    assert sqlite.rows("SELECT * FROM t")[1] == (None, None, None)
    assert pg.rows("SELECT a::text, b, c FROM t")[1] == ("NaN", None, None)


ARRAYS = (
    "CREATE TABLE s (a text[], b int[], c date[], d numeric[], e int[]); CREATE TABLE t (LIKE s); "
    """INSERT INTO s VALUES ('{"a,b",NULL}', '{}', '{2024-03-10}', '{1.10}', '{{1},{2}}'), """
    "(NULL, '{1,2}', NULL, NULL, '{3}')"
)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_arrays_are_written_as_lists_and_come_back(export, outbox, steps, pg, name):
    pg.run(ARRAYS)
    for _ in range(2):
        export({"connection": "pg", "table": "s"}, name)
    steps.copy("outbox", pg, path=name)

    assert pg.rows("TABLE t") == pg.rows("TABLE s") * 2
    if name == "a.jsonl":
        first = json.loads((outbox / name).read_text().splitlines()[0])
        assert first == {"a": ["a,b", None], "b": [], "c": ["2024-03-10"], "d": [1.1], "e": [[1], [2]]}
    else:
        first = pq.read_table(outbox / name).to_pylist()[0]
        assert first == {
            "a": ["a,b", None],
            "b": [],
            "c": [date(2024, 3, 10)],
            "d": "[1.10]",
            "e": "[[1],[2]]",
        }


def test_a_file_that_holds_arrays_as_text_gets_more_of_them_as_text(export, outbox, pg):
    pg.run("CREATE TABLE s (a int[]); INSERT INTO s VALUES ('{2}')")
    (outbox / "a.jsonl").write_text('{"a": null}\n{"a": "{1}"}\n')
    pq.write_table(pa.table({"a": ["{1}"]}), outbox / "a.parquet")

    for name in "a.jsonl", "a.parquet":
        export({"connection": "pg", "table": "s"}, name)

    assert (outbox / "a.jsonl").read_text().endswith('{"a": "{2}"}\n')
    assert pq.read_table(outbox / "a.parquet")["a"].to_pylist() == ["{1}", "{2}"]


def test_nested_parquet_columns_take_the_values_that_have_their_shape(export, outbox, steps):
    shape = pa.struct({"n": pa.list_(pa.int8()), "m": pa.map_(pa.string(), pa.date32())})
    old = {"n": [1], "m": [("k", date(2024, 3, 10))]}
    pq.write_table(pa.table({"a": pa.array([old], shape)}), outbox / "a.parquet")
    values = [{"n": [2, None], "m": {"j": "2024-03-11"}}, None, {}, {"n": [300]}, {"x": 1}, {"n": 1}, [1]]
    text = "\n".join(json.dumps({"a": value}) for value in values)

    export(text, "a.parquet", name="in.jsonl", max_error_percent=90)

    new = {"n": [2, None], "m": [("j", date(2024, 3, 11))]}
    assert pq.read_table(outbox / "a.parquet")["a"].to_pylist() == [old, new, None, {"n": None, "m": None}]
    assert sorted(reject.line for reject in steps.rejects) == [4, 5, 6, 7]


def test_a_parquet_list_stays_a_list(export, outbox, steps):
    table = pa.table({"a": [["x", None], None, []], "b": [[[1.5]], [None], None]})
    pq.write_table(table, steps.inbox / "a.parquet")

    export({"connection": "inbox", "path": "a.parquet"}, "a.parquet")

    assert pq.read_table(outbox / "a.parquet").to_pylist() == table.to_pylist()


def test_a_guessed_parquet_type_changes_no_later_value(export, outbox, steps):
    export("zip,n\n", "a.parquet")
    assert not (outbox / "a.parquet").exists()
    export("zip,n\n10115,1\n", "a.parquet")

    export("zip,n\n01569,2\n20095,03\n", "a.parquet", max_error_percent=50, cast={"n": "integer"})

    assert pq.read_table(outbox / "a.parquet").to_pydict() == {"zip": [10115, 20095], "n": [1, 3]}
    assert [reject.code for reject in steps.rejects] == ["guessed_type"]


@pytest.mark.parametrize("options", [{"columns": ["sku"]}, {"exclude": ["t"]}])
def test_a_bad_cell_in_a_column_that_is_left_out_costs_nothing(steps, sqlite, options):
    (steps.inbox / "a.jsonl").write_text('{"sku": "A1", "t": 1, "t": 2}')

    steps.copy("inbox", sqlite, path="a.jsonl", options=options)

    assert sqlite.rows("SELECT * FROM t") == [("A1",)]


def test_keys_that_differ_in_case_can_be_renamed_apart(steps, sqlite):
    (steps.inbox / "a.jsonl").write_text('{"t": "sale", "T": 17, "sku": "A1"}')

    steps.copy("inbox", sqlite, path="a.jsonl", options={"rename": {"T": "time"}})

    assert sqlite.rows("SELECT t, time, sku FROM t") == [("sale", 17, "A1")]


def test_required_fields_and_fixed_sizes_are_kept_by_an_append(export, outbox):
    point = pa.struct([pa.field("xy", pa.list_(pa.uint8(), 2)), pa.field("n", pa.int8(), nullable=False)])
    old = {"xy": [1, 2], "n": 3}
    pq.write_table(pa.table({"a": pa.array([old], point)}), outbox / "a.parquet")
    values = [old, None, {"xy": [1, 2]}, {"xy": [1], "n": 3}, {"xy": [1, -2], "n": 3}]

    export(
        "\n".join(json.dumps({"a": one}) for one in values), "a.parquet", name="a.jsonl", max_error_percent=90
    )

    assert pq.read_table(outbox / "a.parquet")["a"].to_pylist() == [old, old, None]


@pytest.mark.parametrize("word", ["nan", "NaN"])
def test_nan_is_null_in_a_new_table_that_cannot_hold_it(steps, sqlite, word):
    steps.load(f"id,reading\n1,2.5\n2,{word}\n", sqlite)

    assert sqlite.rows("SELECT * FROM t") == [(1, 2.5), (2, None)]


def test_a_database_that_ignores_case_asks_for_another_name(steps, sqlite):
    with pytest.raises(StepError, match="`rename`"):
        steps.load("t,T\nsale,1\n", sqlite)
