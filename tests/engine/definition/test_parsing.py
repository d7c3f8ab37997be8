from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.engine.definition.document import DefinitionError, read_document
from apps.engine.definition.parser import load_definition

GOOD = dedent("""\
    name: orders
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: orders.csv}
          to: {connection: warehouse, table: orders, mode: merge, key: [id]}
      - id: sum
        sql: {connection: warehouse, run: SELECT 1}
      - id: aside
        needs: []
        sql: {connection: warehouse, run: SELECT 2}
""")


def test_a_step_follows_the_one_above_unless_it_says_otherwise():
    assert load_definition(GOOD).flow.needs == {"load": (), "sum": ("load",), "aside": ()}


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("table: orders", "tabel: orders", 6, "Did you mean `table`?"),
        ("mode: merge", "mode: upsert", 6, "'append', 'merge' or 'replace'"),
        ("needs: []", "needs: [laod]", 10, "Did you mean `load`?"),
        ("needs: []", "needs: [aside]", 9, "wait for each other"),
        ("id: sum", "id: load", 7, "Two steps have the id `load`"),
        ("  - id: sum\n", "    id: sum\n", 7, "given twice"),
        ("    sql: {connection: warehouse, run: SELECT 1}\n", "", 7, "needs exactly one of"),
        ("name: orders", "name: my orders", 1, "only letters, digits"),
        ("name: orders", "Name: orders", 1, "Did you mean `name`?"),
        ("    copy:", "\tcopy:", 4, "tabs"),
        ("name: orders", "name:\u00a0orders", 1, "no-break space"),
        ("name: orders", "```yaml\nname: orders", 1, "Remove the ```"),
        ("name: orders", "name:", 1, "`name` is missing"),
        ("run: SELECT 2}", "run: SELECT 2", 12, "from line 11"),
        ("run: SELECT 2}", "run: SELECT 2}\n---\nname: b", 12, "a file of its own"),
        ("run: SELECT 2", 'run: "\\0"', 11, "NUL"),
    ],
)
def test_an_error_names_the_line_and_the_fix(old, new, line, words):
    with pytest.raises(DefinitionError) as raised:
        load_definition(GOOD.replace(old, new))

    assert any(one.line == line and words in one.message for one in raised.value.problems), raised.value


def test_a_key_with_nothing_after_it_means_its_default():
    assert load_definition(GOOD + "description:\ntype:\n") == load_definition(GOOD)


def test_unquoted_values_stay_as_typed():
    data = read_document("[no, on, 01569, 1.10, 02:30, 2024-03-10, 12, 1.5, True, ~]").data

    assert data == ["no", "on", "01569", "1.10", "02:30", "2024-03-10", 12, 1.5, True, None]


def test_anchors_and_merge_keys_work():
    assert read_document("a: &x {p: 1, q: 2}\nb: {q: 3, <<: *x}").data["b"] == {"p": 1, "q": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize("text", [BOMB, "&a [*a]", "[\n" * 200_000, "#" * 1_000_001], ids=len)
def test_a_document_past_the_limits_is_refused(text):
    with pytest.raises(DefinitionError, match="at most"):
        load_definition(text)


@given(st.integers(0, len(GOOD)), st.integers(0, 12), st.text(" \n:-{}[]&*!\"'#a1", max_size=4))
def test_any_typo_gives_a_definition_or_a_located_error(start, length, typed):
    text = GOOD[:start] + typed + GOOD[start + length :]
    try:
        assert load_definition(text).steps
    except DefinitionError as error:
        assert error.problems
        assert all(1 <= one.line <= text.count("\n") + 2 and one.message for one in error.problems)
