from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from apps.engine.columns import Column, Kind
from apps.engine.definition.columns import ShapeOptions
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.transform.expressions.evaluator import Evaluator
from apps.engine.transform.expressions.parser import parse
from apps.engine.values.row_errors import RowErrors

REJECTED = object()
ROW = {
    "n": (Kind.INTEGER, "9007199254740993"),
    "small": (Kind.INTEGER, "2"),
    "d": (Kind.DECIMAL, "0.07"),
    "f": (Kind.FLOAT, "1.5"),
    "s": (Kind.TEXT, "1.7"),
    "empty": (Kind.TEXT, None),
    "day": (Kind.DATE, "2024-02-28"),
    "moment": (Kind.TIMESTAMPTZ, "2024-02-28 23:30:00.5+00"),
}


def evaluate(text, row=ROW):
    columns = {name: Column(name, kind) for name, (kind, _) in row.items()}
    faults = RowErrors()
    with closing(Evaluator(columns, Job({}, parameters={"rate": 0.1, "odd": "'; --"}))) as evaluator:
        evaluator.describe("x", parse(text))
        values = evaluator.evaluate("x", parse(text), 1, lambda n: pa.array([row[n][1]], pa.string()), faults)
    return REJECTED if faults.found else values[0].as_py()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("d * 100", "7"),
        ("d * 1e2", "7"),
        ("CASE small WHEN 2 THEN 'two' END", "two"),
        ("s NOT LIKE '1%'", "f"),
        ("n / 100", "90071992547409.93"),
        ("round(2 / 3, 2)", "0.67"),
        ("round(d, 1)", "0.1"),
        ("d * :rate", "0.007"),
        ("s || :odd", "1.7'; --"),
        ("s::decimal(5,2)", "1.7"),
        ("s::double * f", "2.55"),
        ("try_cast(s AS int)", None),
        ("small = '1.7'", "f"),
        ("floor(n)", "9007199254740993"),
        ("-small", "-2"),
        ("coalesce(empty, '')", ""),
        ("upper(empty)", None),
        ("small / nullif(small, 2)", None),
        ("CASE WHEN small IN (1, 2) THEN d ELSE 1 / 0 END", "0.07"),
        ("s LIKE '1._' AND s NOT ILIKE 'a%' AND true", "t"),
        ("lpad(small, 4, '0') || trim(substring(s, 1, 1))", "00021"),
        ("day + small", "2024-03-01"),
        ("day BETWEEN '2024-01-01' AND DATE '2024-12-31'", "t"),
        ("moment + INTERVAL 1 HOUR", "2024-02-29 00:30:00.5+00"),
        ("extract(year FROM moment)", "2024"),
        ("moment::date", "2024-02-28"),
        ("'2024-01-01 10:00:00+02'::timestamp", "2024-01-01 08:00:00"),
        ("""'{"a": 1}' ->> 'a'""", "1"),
        *[(text, REJECTED) for text in ("s::int", "f::int", "d::decimal(5,1)", "n::double", "n * n")],
        *[(text, REJECTED) for text in ("1 / 3", "f / 0", "small % 0", "lpad(n, 3, '0')", "s::date")],
    ],
)
def test_a_result_is_exact_or_its_row_is_rejected(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    "text", ["d * f", "s = 2", ":missing", "year(s, 1)", "lpad(s, 1000000, 'x')", "replace(s, 'a', s)"]
)
def test_an_expression_that_does_not_suit_its_columns_is_refused(text):
    with pytest.raises(StepError, match="cannot be used"):
        evaluate(text)


@pytest.mark.parametrize(
    "text",
    [
        *("1 +", "1, 2", "1; SELECT 2", "a FROM t", "a AS b", "(SELECT 1)", "*", "1 UNION SELECT 2", "?"),
        *(
            "sum(a)",
            "repeat('x', 9)",
            "current_setting('threads')",
            "a::int[]",
            "a::decimal",
            "a" + " + 1" * 99,
        ),
    ],
)
def test_anything_but_one_plain_expression_is_refused_when_saved(text):
    with pytest.raises(ValidationError):
        ShapeOptions(compute={"x": text})


numbers = st.decimals(-(10**9), 10**9, places=3)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(numbers, numbers.filter(bool))
def test_a_rounded_quotient_agrees_with_fractions(a, b):
    row = {"a": (Kind.DECIMAL, format(a + 0, "f")), "b": (Kind.DECIMAL, format(b, "f"))}
    exact = Fraction(a) / Fraction(b)
    cents = int(abs(exact) * 100 + Fraction(1, 2)) * (1 if exact > 0 else -1)

    assert Decimal(evaluate("round(a / b, 2)", row)) * 100 == cents
