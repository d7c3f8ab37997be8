from decimal import Decimal

import pyarrow as pa
import pytest

from apps.engine.columns import Column, Kind
from apps.engine.values.typed import column_for, from_arrow, to_arrow, to_python


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (Column("c", Kind.INTEGER, bits=16), ["-32768"]),
        (Column("c", Kind.INTEGER), ["9007199254740993"]),
        (Column("c", Kind.DECIMAL, precision=38, scale=10), ["0.0000000001", "9" * 28 + "." + "9" * 10]),
        (Column("c", Kind.FLOAT), ["0.1", "NaN", "-Infinity", "1e+300"]),
        (Column("c", Kind.FLOAT, bits=32), ["0.1"]),
        (Column("c", Kind.BOOLEAN), ["t", "f"]),
        (Column("c", Kind.DATE), ["0001-01-01", "2024-02-29"]),
        (Column("c", Kind.TIME, scale=6), ["02:30:00", "23:59:59.5"]),
        (Column("c", Kind.TIMESTAMP, scale=9), ["2024-03-10 02:30:00.123456789"]),
        (Column("c", Kind.TIMESTAMPTZ, scale=6), ["1960-03-10 02:30:00+00"]),
        (Column("c", Kind.BINARY), ["\\x00ff", "\\x"]),
        (Column("c"), ["01569", ""]),
    ],
)
def test_values_and_their_column_survive_arrow(column, values):
    typed = to_arrow(pa.array([*values, None]), column)

    assert from_arrow(typed).to_pylist() == [*values, None]
    assert column_for(pa.field("c", typed.type)) == column


@pytest.mark.parametrize(
    ("array", "kind", "text"),
    [
        (pa.array([2**64 - 1], pa.uint64()), Kind.DECIMAL, "18446744073709551615"),
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), Kind.TIMESTAMPTZ, "1970-01-01 00:00:00+00"),
        (pa.array(["a"]).dictionary_encode(), Kind.TEXT, "a"),
        (pa.array([{"a": [Decimal("0.10")], "b": None}]), Kind.JSON, '{"a": [0.10], "b": null}'),
        (pa.array([b"\xaa" * 16], pa.uuid()), Kind.UUID, "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
    ],
)
def test_other_arrow_types_become_canonical_text(array, kind, text):
    assert column_for(pa.field("c", array.type)).kind is kind
    assert from_arrow(array).to_pylist() == [text]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Kind.INTEGER, "9007199254740993", 9007199254740993),
        (Kind.FLOAT, "0.1", 0.1),
        (Kind.BOOLEAN, "f", False),
        (Kind.BINARY, "\\x00ff", b"\0\xff"),
        (Kind.DECIMAL, "0.10", "0.10"),
    ],
)
def test_drivers_get_plain_python_values(kind, text, value):
    assert to_python(pa.array([text, None]), Column("c", kind)) == [value, None]
