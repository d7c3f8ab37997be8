import re

import pyarrow as pa
import pyarrow.compute as pc
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.columns import Batch
from apps.engine.values.arrays import extract, read_bytes, splice

VALUES = pa.array([None if number % 7 == 0 else str(number) for number in range(1003)])[3:]


@settings(max_examples=50)
@given(st.sets(st.integers(0, 999) | st.sampled_from([0, 1, 998, 999]), max_size=7))
def test_changing_a_few_rows_by_runs_gives_what_arrows_own_functions_do(places):
    mask = pa.array([place in places for place in range(len(VALUES))])
    new = pa.array([None if place % 2 else f"new {place}" for place in sorted(places)], pa.string())
    batch = Batch(pa.record_batch([VALUES], ["v"]), pa.array(range(len(VALUES))))

    assert splice(VALUES, mask, new) == pc.replace_with_mask(VALUES, mask, new)
    assert batch.filter(pc.invert(mask)).data == batch.data.filter(pc.invert(mask))


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.none() | st.text("019:é x", max_size=6), min_size=1))
def test_extracting_by_shape_gives_what_matching_each_value_does(texts):
    pattern = re.compile(r"(\D*)(\d+) ?(?::(.*))?")
    found = [None if text is None else pattern.fullmatch(text) for text in texts]

    groups = extract(pa.array(["left out", *texts], pa.string())[1:], pattern)

    rows = zip(*(group.to_pylist() for group in groups), strict=True)
    assert list(rows) == [one.groups("") if one else (None,) * 3 for one in found]


def test_the_bytes_of_a_slice_are_only_its_own():
    assert bytes(read_bytes(VALUES[3:6])) == b"68"
