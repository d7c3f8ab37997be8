import random
from fnmatch import fnmatchcase

import jsonschema
import pytest
import yaml

from apps.engine.catalogue import get_kind
from apps.engine.definition.capabilities import find_faults
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.parser import load_definition
from apps.engine.definition.placeholders import fill_spec
from apps.engine.definition.schema import make_schema
from apps.engine.definition.table_patterns import parse_pattern

STEP = """\
name: mirror
steps:
  - id: shop
    replicate:
      from: {connection: shop}
      to: {connection: dw, schema: "d{{ run.date }}", scope: {day: "{{ run.date }}"}}
"""


def write(*lines):
    return STEP + "".join(f"      {line}\n" for line in lines)


def read(*lines):
    return load_definition(write(*lines)).steps[0].replicate


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        (["changes: cursor"], "needs the column to follow"),
        (["cursor: at"], "only with `changes: cursor`"),
        (["tables: [a, b]"], "inside `from`"),
        (["except: [a]"], "inside `from`"),
        (["mask: {a: hash}"], "an option of one table"),
        (["tables:", "  a.b.c: {}"], "not a table name"),
        (["tables:", "  a:", "    changes: cursor"], "needs the column to follow"),
        (["tables:", "  a:", "    cursor: at"], "only with `changes: cursor`"),
        (["tables:", "  a: {key: [id, ID]}"], "names a column twice"),
        (["tables:", "  a: {constants: {day: x}}"], "`scope` adds it"),
        (["tables:", "  a: {columns: a, exclude: b}"], "only one of"),
        (["tables:", "  a:", "    key: id", "    mask: {id: null}"], "cannot be NULL"),
        (["tables:", "  a:", "    mask: {day: hash}"], "cannot be masked"),
        (["tables:", "  a:", "    mask: {email: md5}"], "'hash' or 'null'"),
        (["changes: cursor", "cursor: at", "tables:", "  a:", "    mask: {AT: hash}"], "is the cursor"),
        (["tables:", "  a: {table: x}", "  b: {table: X}"], "a name of its own"),
        (["tables:", "  to:", "    exlude: a"], "Did you mean `exclude`"),
    ],
)
def test_a_mistake_is_refused_on_its_line(lines, advice):
    with pytest.raises(DefinitionError) as refusal:
        read(*lines)

    [problem] = refusal.value.problems
    assert advice in problem.message
    assert problem.line == 6 + len(lines)


@pytest.mark.parametrize(
    ("source", "target", "keys", "advice"),
    [
        ("file", "postgresql", ("from", "connection"), "no tables"),
        ("https", "mysql", ("from", "connection"), "no tables"),
        ("mssql", "clickhouse", ("to", "connection"), "PostgreSQL, MySQL, SQLite or DuckDB"),
        ("clickhouse", "s3", ("to", "connection"), "PostgreSQL, MySQL, SQLite or DuckDB"),
        ("duckdb", "sqlite", ("to", "schema"), "`prefix:"),
    ],
)
def test_connections_that_cannot_replicate_are_refused(source, target, keys, advice):
    kinds = {"shop": get_kind(source), "dw": get_kind(target)}

    [(location, message)] = find_faults(load_definition(STEP).steps[0], kinds)

    assert (location, advice in message) == (("replicate", *keys), True)


def test_a_table_overrides_the_step_and_the_editor_takes_the_shorthands():
    lines = ["cursor: at", "deletes: mark", "tables:", "  A: {changes: cursor, mask: {x: null, y: hash}}"]
    spec = read(*lines, "  b: {deletes: keep}")

    a, b = (spec.make_copy({"table": name, "target": name}) for name in ("s.a", "b"))

    assert (a.replica.cursor, a.deletes, a.mask) == (("at",), "mark", {"x": "null", "y": "hash"})
    assert (b.replica.cursor, b.deletes, b.mask) == ((), "keep", {})
    jsonschema.validate(yaml.safe_load(write(*lines)), make_schema())


def test_a_cursor_may_stay_beside_an_explicit_compare():
    lines = [
        "changes: compare",
        "cursor: [updated_at]",
        "deletes: remove",
        "max_delete_percent: 50",
        "tables:",
    ]
    spec = read(*lines, "  customer: {exclude: [card], mask: {email: hash}}", "  b: {cursor: at}")

    for name in ("customer", "b"):
        assert spec.make_copy({"table": name, "target": name}).replica.cursor == ()


@pytest.mark.parametrize("name", ["query", "run", "where", "table", "compute", "values", "tables"])
def test_a_table_may_be_named_like_a_key(name):
    options = """{where: "a <> '{{ x }}'", constants: {on_day: "{{ run.date }}"}, mask: {a: null}}"""
    spec = fill_spec(read("tables:", f"  {name}: {options}"), {"run": {"date": "2024-03-10"}})

    copy = spec.make_copy({"table": name, "target": name})

    assert (copy.where, copy.constants, copy.mask) == (
        "a <> '{{ x }}'",
        {"on_day": "2024-03-10"},
        {"a": "null"},
    )
    assert (spec.target.schema_, copy.target.scope) == ("d2024-03-10", {"day": "2024-03-10"})


def test_wildcards_match_as_a_shell_does():
    chance = random.Random(1)
    for _ in range(3000):
        pattern, name = ("".join(chance.choices(one, k=chance.randint(1, 6))) for one in ("aB+*?", "Ab+"))

        assert parse_pattern(pattern).matches("", name) == fnmatchcase(name.lower(), pattern.lower())


def test_a_step_that_would_copy_its_tables_onto_themselves_is_refused():
    with pytest.raises(DefinitionError, match="overwrite its own source"):
        load_definition(STEP.replace('dw, schema: "d{{ run.date }}"', "shop"))
