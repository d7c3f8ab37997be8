import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.formats.read.loader import load, refusal

GOOD = {"1,x\n": 1, '1,"x\r\ny"\r\n': 2}
RAGGED = {"1\n": 1, '1,"x\n\ny",z\n': 3}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*GOOD, *RAGGED, "\n"])))
def test_ragged_rows_leave_every_line_number_true(rows):
    rows = ["1,x\n"] * (len(rows) + 1) + rows
    good, ragged, line = [], [], 2
    for row in rows:
        good += [line] * (row in GOOD)
        ragged += [(line, "ragged_row")] * (row in RAGGED)
        line += (GOOD | RAGGED).get(row, 1)
    loaded = load("a,b\n" + "".join(rows), "text", header_line=1, footer_rows=0)
    assert (loaded.lines, loaded.rejects) == (good, ragged)


def test_one_bad_value_in_the_first_row_is_not_a_row_of_units():
    loaded = load("name,qty\nAnn,lots\nBo,2\nCy,3\n")
    assert loaded.rows[0] == ["Ann", "lots"]
    assert "units" in refusal("name,qty\n,boxes\nBo,2\nCy,3\n")
    assert "units" in refusal("name,qty\nperson,kg\nBo,2\nCy,3\n")


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ("1", "01"),
        ("1.5", "01.5"),
        ("2024-01-01", "2024-02-30"),
        ("2024-01-01 10:00:00", "2024-01-01 25:00:00"),
        ("true", "maybe"),
    ],
)
def test_a_late_value_of_another_type_keeps_a_column_text(small_blocks, usual, late):
    loaded = load("a,b\n" + f"1,{usual}\n" * 3000 + f"1,{late}\n")
    assert (loaded.kinds[1], loaded.rows[-1][1]) == ("text", late)


def test_a_row_of_countless_fields_is_refused():
    assert "2,000 columns" in refusal("a,b\n" + "1,2\n" * 300 + "ab," * 100_000)
