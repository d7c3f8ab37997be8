import io
import json
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.definition.files import FileOptions
from apps.engine.formats.read import open_files, parquet, source
from apps.engine.monitor import Monitor
from tests.engine.formats.read.loader import load, refusal, source_file


def save(**columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, compression="zstd")
    return stream.getvalue()


def write(columns, **options):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, **options)
    return {"a.parquet": stream.getvalue()}


def test_columns_keep_their_types():
    content = save(
        a=[Decimal("1.234")], b=["007"], c=[False], d=[date(2024, 3, 4)], e=[b"\0"], f=[{"x": [1]}]
    )
    loaded = load({"a.parquet": content})
    assert loaded.kinds == ["decimal", "text", "boolean", "date", "binary", "json"]
    assert loaded.rows == [["1.234", "007", "f", "2024-03-04", "\\x00", '{"x": [1]}']]


def test_files_whose_types_differ_lose_nothing():
    loaded = load({"a.parquet": save(n=pa.array([1], pa.int16())), "b.parquet": save(N=[Decimal("2.5")])})
    assert (loaded.kinds, loaded.rows) == (["decimal"], [["1"], ["2.5"]])


def test_a_truncated_file_is_refused():
    assert "copied whole" in refusal({"a.parquet": save(a=[1])[:-5]})


def test_a_file_that_expands_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 1000)
    assert "expands past" in refusal({"a.parquet": save(a=["x" * 2_000_000])})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.none() | st.text()), min_size=1))
def test_any_values_arrive_as_they_were(rows):
    content = save(a=[a for a, _ in rows], b=pa.array([b for _, b in rows], pa.string()))
    assert load({"a.parquet": content}).rows == [[str(a), b] for a, b in rows]


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_the_delta_encodings_loads(encoding):
    texts = [None, *(f"customer {n}" for n in range(5000))]
    columns = {"a": texts, "b": [[text] for text in texts]}
    content = write(
        columns, use_dictionary=False, column_encoding={"a": encoding, "b.list.element": encoding}
    )

    assert load(content).rows == [[text, json.dumps([text])] for text in texts]


FAR = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1), None]


def test_int96_keeps_far_dates_wherever_they_stand():
    times = pa.array(FAR, pa.timestamp("us"))
    nested = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 2, 2, 3], times)], ["at"])
    pairs = pa.MapArray.from_arrays([0, 1, 1, 1], ["k"], times[:1])

    loaded = load(write({"a": times, "b": nested, "c": pairs}, use_deprecated_int96_timestamps=True))

    assert loaded.rows == [
        [
            "9999-12-31 23:59:59.999999",
            '{"at": ["9999-12-31 23:59:59.999999", "0001-01-01 00:00:00"]}',
            '[["k", "9999-12-31 23:59:59.999999"]]',
        ],
        ["0001-01-01 00:00:00", '{"at": []}', "[]"],
        [None, '{"at": [null]}', "[]"],
    ]


def test_int96_keeps_the_nanoseconds_of_a_far_date():
    options = {"use_deprecated_int96_timestamps": True, "compression": "none", "use_dictionary": False}
    [content] = write({"a": FAR, "b": [[at] for at in FAR]}, **options).values()
    micros, nanos = (n.to_bytes(8, "little") for n in (86_399_999_999_000, 86_399_999_999_999))

    assert load({"a.parquet": content.replace(micros, nanos)}).rows[0] == [
        "9999-12-31 23:59:59.999999999",
        '["9999-12-31 23:59:59.999999999"]',
    ]


@pytest.mark.parametrize("int96", [False, True])
@pytest.mark.parametrize(("last", "fits", "formatted"), [(-1000, True, 0), (-1001, False, 1)])
def test_choosing_a_type_formats_only_times_that_may_not_fit(monkeypatch, int96, last, fits, formatted):
    times = pa.array([10**18, None, 1000, last], pa.timestamp("ns"))
    [file] = write({"a": times}, row_group_size=1, use_deprecated_int96_timestamps=int96).items()
    format_values, calls = parquet._format, []
    monkeypatch.setattr(parquet, "_format", lambda *given: calls.append(given) or format_values(*given))

    with open_files([source_file(*file)], FileOptions(), Monitor(), connection="inbox") as reader:
        [column] = reader.select({"a": None})

    assert (column.fits_microseconds, len(calls)) == (fits, formatted)


def test_a_date_past_the_year_9999_rejects_its_row():
    days = pa.array([0, 2**31 - 1, -800_000], pa.date32())
    loaded = load(write({"a": days}))

    assert (loaded.rows, loaded.rejects) == ([["1970-01-01"]], [(2, "cell_error"), (3, "cell_error")])


def test_text_that_is_not_utf_8_rejects_its_row():
    loaded = load(write({"a": pa.array([b"ok", b"caf\xe9"]).view(pa.string())}))

    assert (loaded.rows, loaded.rejects) == ([["ok"]], [(2, "cell_error")])


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (pa.array([[1], None, [], [None, 2]]).slice(3), "[null, 2]"),
        (pa.array([[0.1]], pa.list_(pa.float32(), 1)), "[0.1]"),
        (pa.array([[1]], pa.large_list(pa.time64("ns"))), '["00:00:00.000000001"]'),
        (pa.array([[500]], pa.list_(pa.timestamp("ms", "UTC"))), '["1970-01-01 00:00:00.500000+00:00"]'),
        (pa.array([[[1], [2]]], pa.list_(pa.list_(pa.date32()))), '[["1970-01-02"], ["1970-01-03"]]'),
        (pa.array([[b"\0", None]]), '["\\\\x00", null]'),
        (pa.array([['a"b', "é"]], pa.list_(pa.large_string())), '["a\\"b", "é"]'),
    ],
)
def test_lists_become_json_with_exact_elements(values, text):
    assert load(write({"a": values})).rows == [[text]]


def test_names_may_differ_only_in_case():
    loaded = load(write({"t": ["sale"], "T": [1], "a.b": [2]}))

    assert (loaded.names, loaded.rows) == (["t", "T", "a.b"], [["sale", "1", "2"]])


def test_rows_stay_together_however_their_columns_are_stored():
    numbers = range(3000)
    columns = {
        "delta": [f"{n:0900}" for n in numbers],
        "outgrown": [[f"text {n}"] for n in numbers],
        "category": pa.array([str(n % 100) for n in numbers]).dictionary_encode(),
        "int96": [datetime(n + 1, 1, 1) for n in numbers],
    }
    content = write(
        columns,
        use_dictionary=["outgrown.list.element", "category"],
        column_encoding={"delta": "DELTA_BYTE_ARRAY"},
        use_deprecated_int96_timestamps=True,
        dictionary_pagesize_limit=1000,
        write_batch_size=100,
        row_group_size=2000,
    )

    assert load(content).rows == [
        [f"{n:0900}", f'["text {n}"]', str(n % 100), f"{n + 1:04}-01-01 00:00:00"] for n in numbers
    ]
