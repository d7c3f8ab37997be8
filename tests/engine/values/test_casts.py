from datetime import UTC, timedelta, timezone
from decimal import Decimal
from itertools import product

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.columns import Column, Kind
from apps.engine.values.casts import RULES, cast
from apps.engine.values.rules import CastError

quick = settings(max_examples=60, deadline=None, derandomize=True)


def column(kind, **details):
    return Column("c", Kind(kind), **details)


def pg(kind, **details):
    return column(kind, system="postgresql", **details)


TEXT = column("text")


def outcome(value, source, target):
    """The value that arrives, or its problem's code after an exclamation mark."""
    result = cast(pa.array([None, value, value], pa.string()), source, target)
    assert result.values[0].as_py() is None
    if result.problems:
        assert set(result.problems) == {1, 2}
        assert result.values.null_count == 3
        return "!" + result.problems[1].code
    return result.values[1].as_py()


@pytest.mark.parametrize(
    ("value", "target", "expected"),
    [
        ("9007199254740993", column("integer"), "9007199254740993"),
        ("-9223372036854775808", column("integer"), "-9223372036854775808"),
        ("9223372036854775808", column("integer"), "!overflow"),
        ("32768", column("integer", bits=16), "!overflow"),
        (" +7.00 ", column("integer"), "7"),
        ("1.7", column("integer"), "!lost_digits"),
        ("1e999999999", column("integer"), "!overflow"),
        pytest.param("1" * 200_000 + "x", column("integer"), "!invalid_number", id="long"),
        ("1_000", column("integer"), "!invalid_number"),
        ("", column("integer"), "!invalid_number"),
        ("0.01233", column("decimal", precision=6, scale=5), "0.01233"),
        ("0.01233", column("decimal", precision=6, scale=4), "!lost_digits"),
        ("1.500", column("decimal", precision=3, scale=2), "1.50"),
        ("10", column("decimal", precision=3, scale=2), "!overflow"),
        ("9" * 38, column("decimal", precision=38, scale=0), "9" * 38),
        ("1.5e-7", column("decimal"), "0.00000015"),
        ("1e99999", column("decimal"), "!overflow"),
        ("12000", pg("decimal", precision=2, scale=-3), "12000"),
        ("12500", pg("decimal", precision=2, scale=-3), "!lost_digits"),
        ("NaN", pg("decimal"), "NaN"),
        ("NaN", column("decimal"), "!not_finite"),
        ("1.50", column("float"), "1.5"),
        ("0.10000000000000001", column("float"), "0.1"),
        ("9007199254740993", column("float"), "!lost_digits"),
        ("0.123456789", column("float", bits=32), "!lost_digits"),
        ("1e400", column("float"), "!overflow"),
        ("1e-400", column("float"), "!lost_digits"),
        ("-inf", column("float"), "-Infinity"),
        ("NaN", column("float", system="sqlite"), "!not_finite"),
        ("1", column("boolean"), "t"),
        ("FALSE", column("boolean"), "f"),
        ("2", column("boolean"), "!invalid_boolean"),
        ("2024-02-29", column("date"), "2024-02-29"),
        ("2023-02-29", column("date"), "!invalid_date"),
        ("0000-00-00", column("date"), "!invalid_date"),
        ("2024-03-10T00:00:00", column("date"), "2024-03-10"),
        ("2024-03-10 00:00:00.001", column("date"), "!lost_time"),
        ("2024-03-10T02:30", column("timestamp"), "2024-03-10 02:30:00"),
        ("2024-03-10 02:30:00", column("timestamptz"), "2024-03-10 02:30:00+00"),
        ("2024-03-10T02:30:00.50+05:30", column("timestamptz"), "2024-03-09 21:00:00.5+00"),
        ("2024-03-10 02:30:00-08", column("timestamp"), "2024-03-10 10:30:00"),
        ("2024-03-10 02:30:00.1234567", pg("timestamp"), "!lost_digits"),
        ("2024-03-10 02:30:00.5", column("timestamp", scale=0), "!lost_digits"),
        ("2024-03-10 23:59:60", column("timestamp"), "!invalid_timestamp"),
        ("2:30", column("time"), "02:30:00"),
        ("25:00:00", column("time"), "!invalid_time"),
        ("äöü", column("text", length=3), "äöü"),
        ("abc ", column("text", length=3), "!too_long"),
        ("a\0b", pg("text"), "!nul_character"),
        ("a\0b", column("text", system="sqlite"), "a\0b"),
        ("\\x00FF", column("binary"), "\\x00ff"),
        ("\\x00ff", column("binary", length=1), "!too_long"),
        ("abc", column("binary"), "!invalid_binary"),
        ('{"a": 1.10}', pg("json"), '{"a": 1.10}'),
        ("{'a': 1}", column("json"), "!invalid_json"),
        ("NaN", column("json"), "!invalid_json"),
        pytest.param("[" * 100_000, column("json"), "!invalid_json", id="deep"),
        ('"\\u0000"', pg("json", native_type="jsonb"), "!invalid_json"),
        ('"\\\\u0000 \\ud83d\\ude00"', pg("json", native_type="jsonb"), '"\\\\u0000 \\ud83d\\ude00"'),
        ('{"a":1,"a":2}', pg("json", native_type="jsonb"), "!repeated_json_key"),
        ("{" + "A" * 32 + "}", column("uuid"), "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
        ("z" * 32, column("uuid"), "!invalid_uuid"),
    ],
)
def test_text_arrives_exact_or_has_a_problem(value, target, expected):
    assert outcome(value, TEXT, target) == expected


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        ("t", column("boolean"), column("integer"), "1"),
        ("f", column("boolean"), TEXT, "false"),
        ("2147483648", column("integer"), column("integer", bits=32), "!overflow"),
        ("1.152921504606847e+18", column("float"), column("integer"), str(2**60)),
        ("1152921504606847000", column("integer"), column("float"), "!lost_digits"),
        ("0.1", column("float"), column("decimal"), "0.1"),
        ("Infinity", pg("decimal"), pg("decimal", precision=5), "!not_finite"),
        ("infinity", pg("date"), pg("timestamp"), "infinity"),
        ("infinity", pg("date"), column("date", system="sqlite"), "!overflow"),
        ("0044-03-15 BC", pg("date"), pg("date"), "0044-03-15 BC"),
        ("0044-03-15 BC", pg("date"), column("date"), "!overflow"),
        ("2024-03-10", column("date"), column("json"), '"2024-03-10"'),
        ("abcd", column("text", length=3, system="sqlite"), column("text", length=3), "!too_long"),
    ],
)
def test_typed_values_arrive_exact_or_have_a_problem(value, source, target, expected):
    assert outcome(value, source, target) == expected


def test_null_is_a_problem_only_where_it_is_not_allowed():
    result = cast(pa.array(["1", None, "x"]), TEXT, column("integer", nullable=False))

    assert {row: problem.code for row, problem in result.problems.items()} == {
        1: "not_null",
        2: "invalid_number",
    }


SAMPLES = {
    "text": "secret",
    "integer": "4711",
    "decimal": "47.11",
    "float": "4.711e+30",
    "boolean": "t",
    "date": "2047-11-01",
    "time": "04:07:11",
    "timestamp": "2047-11-01 04:07:11",
    "timestamptz": "2047-11-01 04:07:11+00",
    "binary": "\\x4711",
    "json": '{"secret": 1}',
    "uuid": "47114711-4711-4711-4711-471147114711",
    "other": "[47,11)",
}


def test_between_any_two_kinds_a_value_comes_back_the_same_or_has_a_reason_that_hides_it():
    for source, target in product(map(column, Kind), repeat=2):
        value = SAMPLES[source.kind]
        there = cast(pa.array([value]), source, target)
        if there.problems:
            assert len(value) == 1 or value not in there.problems[0].reason
        elif target.kind is not Kind.JSON:
            assert cast(there.values, target, source).values.to_pylist() == [value]


NUMBERS = st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{0,8}0{0,3})?(e[+-][0-9]{1,3})?", fullmatch=True)
MOMENTS = st.from_regex(
    r"[0-2][0-9]{3}-[01][0-9]-[0-3][0-9]"
    r"([T ][0-2][0-9]:[0-6]0(:[0-6]0(\.[0-9]{1,7})?)?(Z|[+-]0[0-9](:30)?)?)?",
    fullmatch=True,
)
TARGETS = [
    *(column("integer", bits=bits) for bits in (16, 64)),
    *(column("float", bits=bits) for bits in (32, 64)),
    *(column("decimal", precision=digits, scale=scale) for digits, scale in ((5, 0), (12, 2), (3, 3))),
    column("date"),
    column("timestamp", scale=3),
    pg("timestamptz"),
]


@quick
@given(st.lists(NUMBERS | MOMENTS, min_size=1, max_size=20))
def test_the_vectorized_stages_agree_with_the_python_one(values):
    def careful(value, target):
        try:
            return RULES[target.kind].convert(value, TEXT, target)
        except CastError:
            return None

    for target in TARGETS:
        result = cast(pa.array(["0", *values])[1:], TEXT, target)
        expected = [careful(value, target) for value in values]
        assert result.values.to_pylist() == expected
        assert set(result.problems) == {row for row, value in enumerate(expected) if value is None}


@quick
@given(NUMBERS, st.integers(1, 20), st.integers(0, 10))
def test_a_decimal_is_taken_exactly_when_it_fits(value, whole, scale):
    numerator, denominator = Decimal(value).as_integer_ratio()
    fits = abs(numerator) < 10**whole * denominator and numerator * 10**scale % denominator == 0

    arrived = outcome(value, TEXT, column("decimal", precision=whole + scale, scale=scale))

    assert Decimal(arrived) == Decimal(value) if fits else arrived.startswith("!")


@quick
@given(st.floats(allow_nan=False))
def test_every_float_survives(number):
    assert float(outcome(repr(number), TEXT, column("float"))) == number


@quick
@given(st.datetimes().filter(lambda at: 1 < at.year < 9999), st.integers(-14 * 60, 14 * 60))
def test_an_offset_never_changes_the_instant(at, minutes):
    at = at.replace(tzinfo=timezone(timedelta(minutes=minutes)))

    assert at.fromisoformat(outcome(at.isoformat(), TEXT, column("timestamptz"))) == at.astimezone(UTC)
