import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.definition.document import DefinitionError
from apps.engine.definition.formulas import evaluate, parse
from apps.engine.definition.parser import load_definition
from apps.engine.definition.placeholders import fill
from apps.engine.errors import StepError

VALUES = {
    "n": 7,
    "price": "12.50",
    "zip": "01569",
    "row": {"name": "a/b c", "the id": 3},
    "day": "2024-02-28",
}


@pytest.mark.parametrize(
    ("formula", "result"),
    [
        ("n > 5 and not false", True),
        ("price > 9", True),
        ("price + 0.1", "12.60"),
        ("0.1 + 0.2 == 0.3", True),
        ("zip == '1569'", False),
        ("row['the id'] in [1, 3]", True),
        ("'x' if null else upper(row.name)", "A/B C"),
        ("format_date(add_days(day, 1), '%Y%m%d')", "20240229"),
        ("range(1, 4)", [1, 2, 3]),
    ],
)
def test_formulas(formula, result):
    assert evaluate(formula, VALUES) == result


@pytest.mark.parametrize(
    "formula", ["n = 1", "2 ** 99999", "open('x')", "row.name.upper()", "[x for x in row]", "-" * 999 + "1"]
)
def test_what_is_not_a_formula_is_refused(formula):
    with pytest.raises(ValueError, match=r"cannot be read|more than a formula|unknown function"):
        parse(formula)


@pytest.mark.parametrize("formula", ["row.__class__", "row.name * 9999999999", "range(9999999999)", "n / 0"])
def test_a_formula_reaches_nothing_but_plain_values(formula):
    with pytest.raises(StepError, match="cannot be worked out"):
        evaluate(formula, VALUES)


ATOMS = st.sampled_from([*VALUES, "0", "1.5", "1e308", "'a'", "null", "true", "[1]", "row.name"])
SHAPES = ["({} + {})", "({} * {})", "({} / {})", "({} % {})", "({} < {})", "({} in {})", "{}[{}]", "[{}, {}]"]
SHAPES += ["range({}, {})", "add_days({}, {})", "format_date({}, {})", "(len({}) or -{})", "stem({}) == {}"]
FORMULAS = st.recursive(
    ATOMS, lambda parts: st.builds(str.format, st.sampled_from(SHAPES), parts, parts), max_leaves=6
)


@given(FORMULAS)
def test_any_formula_gives_a_plain_value_or_a_clear_error(formula):
    try:
        parse(formula)
    except ValueError:
        return
    try:
        assert isinstance(evaluate(formula, VALUES), str | int | list | dict | None)
    except StepError as error:
        assert error.code == "bad_formula"


def test_placeholders_stay_out_of_sql_and_keep_values_as_text():
    step = {
        "run": "SELECT '{{ n }}'",
        "url": "https://example.org/{{ row.name }}",
        "json": {"run": "{{ n }}"},
    }

    assert fill(step, VALUES, in_url=True) == step | {
        "url": "https://example.org/a%2Fb%20c",
        "json": {"run": 7},
    }
    with pytest.raises(StepError, match="another schema"):
        fill({"table": "t_{{ price }}"}, VALUES)


SQL = "sql: {connection: db, run: SELECT 1}"
PER_REGION = (
    "copy: {from: {connection: db, query: 'SELECT * FROM t WHERE r = :region'}, "
    "to: {connection: db, table: u}, incremental: {column: id}}"
)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (f"if: regoin == 'x', {SQL}", "Did you mean `region`?"),
        (f"needs: [], if: steps.a.rows, {SQL}", "may not have ended"),
        (f"if: error.code, {SQL}", "`error` means nothing here"),
        (f"for_each: {{items: [1], as: region}}, {SQL}", "is taken"),
        (f"timeout: 30, {SQL}", "with its unit"),
        ("retries: 1, http: {url: 'https://example.org', method: POST}", "idempotent: true"),
        (f"timeout: 1h, steps: [{{id: c, {SQL}}}]", "the steps inside"),
        (f"steps: [{{id: a, {SQL}}}]", "Two steps have the id `a`"),
        (PER_REGION, "own_watermark"),
    ],
)
def test_an_error_in_the_flow_is_found_when_saving(second, words):
    with pytest.raises(DefinitionError) as raised:
        load_definition(
            f"name: w\nparameters: {{region: x}}\nsteps:\n- {{id: a, {SQL}}}\n- {{id: b, {second}}}"
        )

    assert str(raised.value).startswith("Line 5") and words in str(raised.value)


def test_the_limits_allow_1000_steps_and_15_levels():
    nested = f"{{id: leaf, {SQL}}}"
    for level in range(15):
        nested = f"{{id: g{level}, steps: [{nested}]}}"
    many = "".join(f"- {{id: s{n}, {SQL}}}\n" for n in range(1000))

    assert len(load_definition(f"name: w\nsteps:\n{many}- {nested}").steps_by_id) == 1016
