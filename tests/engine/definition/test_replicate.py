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
        (["log: {slot: shop}"], "only with `changes: log`"),
        (["log: true"], "write `changes: log`"),
        (["changes: log", "slot: shop"], "inside `log`"),
        (["changes: log", "log:", "  slot: Shop"], "lower-case letters"),
        (["changes: log", "log:", "  slot: 'a{{ run.id }}'"], "takes no placeholder"),
        (["changes: log", "log:", "  publication: $(tenant)"], "Only `towpath apply` fills in $(tenant)"),
        (["changes: log", "log:", f"  publication: {'é' * 32}"], "up to 63 bytes"),
        (["changes: log", "log:", "  max_retained: 10000000000"], "with its unit"),
        (["changes: log", "log:", "  max_retained: lots"], "with its unit"),
        (["changes: log", "log:", "  max_retained: 10MB"], "100MB or more"),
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


@pytest.mark.parametrize(
    ("source", "lines", "refused"),
    [
        ("sqlite", ["changes: log"], [("changes",)]),
        ("mssql", ["tables: {a: {}, b: {changes: log}}"], [("tables", "b", "changes")]),
        (
            "mysql",
            ["changes: log", "log: {slot: a, publication: b}"],
            [("log", "slot"), ("log", "publication")],
        ),
        ("mysql", ["changes: log"], []),
        ("postgresql", ["changes: log", "log: {slot: a, publication: b}"], []),
    ],
)
def test_only_postgresql_and_mysql_have_a_log_and_only_postgresql_has_slots(source, lines, refused):
    faults = find_faults(load_definition(write(*lines)).steps[0], {"shop": get_kind(source)})

    assert [location[1:] for location, _ in faults] == refused


@pytest.mark.parametrize(("text", "size"), [("10GB", 10**10), ("500 MB", 5 * 10**8), ("2GiB", 2**31)])
def test_the_limit_on_retained_wal_is_a_size_that_outlasts_filling_in(text, size):
    lines = ["changes: log", f"log: {{max_retained: {text}}}"]

    assert fill_spec(read(*lines), {"run": {"date": "2024-03-10"}}).log.max_retained == size
    jsonschema.validate(yaml.safe_load(write(*lines)), make_schema())


def test_a_named_slot_has_one_reader():
    text = write("changes: log", "log: {slot: shop}")
    second = text.partition("steps:\n")[2].replace("id: shop", "id: more")
    by_value = "parameters: {region: {default: eu, own_watermark: true}}\n"
    mistakes = {
        text + second: (14, "the step `shop`"),
        text.replace("steps:\n", "steps:\n- id: each\n  for_each: [a, b]\n  steps:\n"): (
            11,
            "each item of the loop",
        ),
        text + by_value: (8, "each value of `region`"),
    }
    for source, (line, reader) in mistakes.items():
        with pytest.raises(DefinitionError) as refusal:
            load_definition(source)
        assert [(one.line, reader in one.message) for one in refusal.value.problems] == [(line, True)]
    load_definition(text + second.replace("connection: shop", "connection: other"))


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
