"""The cost of a refusal is measured as memory, which does not depend on how busy the machine is."""

import cProfile
import pstats
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.engine.definition.document import DefinitionError, read_document
from apps.engine.definition.parser import load_definition
from tests.support.api import make_client
from tests.support.pages import client_for

COPY = "from: {connection: a, table: b}, to: {connection: a, table: c}"
MANY = 20_000


def write(steps):
    return f"name: x\nsteps: {steps}"


def repeat(step, times):
    return write(f"\n- &a {{id: a, {step}}}\n" + "".join(f"- {{<<: *a, id: s{n}}}\n" for n in range(times)))


def list_keys(count):
    return ",".join(f"k{number}: x" for number in range(count))


def compute(step):
    expressions = ",".join(f"c{n}: a + {200 * step + n}" for n in range(200))
    return f"{{id: s{step}, copy: {{{COPY}, compute: {{{expressions}}}}}}}"


REFUSALS = {
    "expressions": (write(f"[{','.join(map(compute, range(30)))}]"), "5,000 different expressions"),
    "steps": (write("[" + "{a: 1}," * MANY + "]"), "2,000 steps at most"),
    "nested steps": (write("[{id: a, on_error: [" + "{}," * MANY + "]}]"), "2,000 steps at most"),
    "keys": (f"{{name: x, {list_keys(MANY)}}}", "`k0` is not a key"),
    "list": (write(f"[{{id: a, copy: {{{COPY}, columns: [{'[],' * MANY}]}}}}]"), "valid string"),
    "mapping": (write(f"[{{id: a, copy: {{{COPY}, cast: {{{list_keys(MANY)}}}}}}}]"), "is not a type"),
    "aliased steps": (repeat(list_keys(100), 1000), "`k0` is not a key"),
    "aliased text": (repeat(f"sql: {{connection: a, run: {'x' * 100_000}}}", 200), "10,000,000 characters"),
    "depth": (write("[" * 78 + "a," * MANY + "]" * 78), "must hold keys and values"),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_long_bad_definition_is_refused_in_little_memory(kind):
    text, words = REFUSALS[kind]
    tracemalloc.start()
    try:
        with pytest.raises(DefinitionError, match=words):
            load_definition(text)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_the_work_of_checking_references_grows_only_with_the_number_of_steps():
    def count_calls(count):
        steps = [f"{{id: s{n}, if: steps.first.rows, workflow: a}}" for n in range(count)]
        with cProfile.Profile() as profile:
            load_definition(write(f"[{{id: first, workflow: a}}, {', '.join(steps)}]"))
        return pstats.Stats(profile).total_calls

    assert count_calls(1000) < 11 * count_calls(100)


def test_each_bad_step_is_named_at_every_level():
    text = write(
        "\n- id: a\n  steps:\n  - id: b\n  - id: c\n- {id: d, workflow: e}\n- id: f\non_error: [{id: g}]"
    )

    with pytest.raises(DefinitionError) as caught:
        load_definition(text)

    assert [problem.line for problem in caught.value.problems] == [5, 6, 8, 9]


WORDS = st.text("abc", min_size=1, max_size=2)
TREES = st.recursive(
    WORDS | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=8
)


@settings(max_examples=40)
@given(TREES, st.dictionaries(WORDS, TREES, max_size=3), st.booleans())
def test_aliases_and_merges_are_read_as_yaml_defines_them(tree, base, is_flow):
    text = yaml.safe_dump({"a": base, "b": [base, tree, tree]}, default_flow_style=None if is_flow else False)
    text += "merged: {a: own, <<: [*id001, {b: later}]}"

    assert read_document(text).data == yaml.safe_load(text)


@pytest.mark.django_db
def test_every_entry_point_lists_only_the_first_problems(editor):
    steps = "".join(f"\n- {{id: s{n}, sql: {{connection: c{n}, run: x}}}}" for n in range(100))
    api = make_client(editor)

    answers = [
        api.post("/api/v1/workflows/", {"definition": write(steps)}, format="json"),
        client_for(editor).post("/t/acme/editor/check/", {"source": write(steps)}),
    ]
    flood = api.post("/api/v1/runs/stop/", {"ids": ["x"] * MANY}, format="json")

    assert [len(answer.json()["problems"]) for answer in answers] == [20, 20]
    assert flood.json() == {"code": "invalid", "detail": "A request may hold 10,000 values at most."}
