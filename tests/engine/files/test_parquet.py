import io
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.files import source
from tests.engine.files.loading import load, refusal


def save(**columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, compression="zstd")
    return stream.getvalue()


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


def test_a_cut_file_is_refused():
    assert "copied whole" in refusal({"a.parquet": save(a=[1])[:-5]})


def test_a_file_that_unpacks_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_UNPACKED_BYTES", 1000)
    assert "unpacks past" in refusal({"a.parquet": save(a=["x" * 2_000_000])})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.none() | st.text()), min_size=1))
def test_any_values_arrive_as_they_were(rows):
    content = save(a=[a for a, _ in rows], b=pa.array([b for _, b in rows], pa.string()))
    assert load({"a.parquet": content}).rows == [[str(a), b] for a, b in rows]
