import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from apps.core.errors import Refused
from apps.engine.definition.document import DefinitionError, read_document
from apps.engine.definition.parser import load_definition
from apps.engine.definition.variables import fill_variables
from apps.ops.cli import main
from apps.permissions.provision import create_tenant
from apps.workflows.models import Schedule, Version, Workflow
from tests.support.cast import apply, connect
from tests.support.running import run_now, start

ROOT = Path(__file__).parents[2]
ORDERS = """name: orders
schedule: {every: 1h, enabled: true}
steps:
  - id: load
    copy:
      from: {connection: $(shop), table: orders}
      to: {connection: $(shop), table: $(table), mode: replace}
"""
SHORTHANDS = """
name: 2024
description:
listener: true
parameters: {day: 3, label: x, empty: , full: {type: date}}
steps:
  - {id: 1, workflow: other, for_each: [a, b], if: true, retries: "2", ignore_errors: yes}
  - {id: b, needs: "1", for_each: range(3), http: {url: "https://example.com", method: post, expect: 200}}
  - {id: c, file: {operation: move, connection: x, path: a, to: done/}}
  - {id: d, sql: {connection: x, run: SELECT 1, writes: t}, with: }
  - id: e
    copy:
      from: {connection: x, table: t}
      to: {connection: x, table: u, mode: merge, key: id}
      columns: id
      constants: {one: 1}
      incremental: {column: id, lookback: 100}
"""


def cli(line, expect=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


@pytest.fixture
def flows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flows").mkdir()
    return tmp_path / "flows"


def test_one_definition_serves_fifty_tenants(db, flows):
    slugs = [f"t{number:02}" for number in range(50)]
    for slug in slugs:
        connect(tenant := create_tenant(slug=slug), f"shop-{slug}", f"sqlite:///{flows.parent}/{slug}.db")
    apply(tenant, "name: own\nsteps: [{id: a, sql: {connection: shop-t49, run: SELECT 1}}]")
    values = "defaults: {table: copied}\ntenants:\n" + "".join(
        f"  {one}: {{shop: shop-{one}}}\n" for one in slugs
    )
    (flows / "vars.yaml").write_text(values.removesuffix("  t49: {shop: shop-t49}\n"))
    (flows / "orders.yaml").write_text(ORDERS)
    (flows / "extra.yml").write_text(ORDERS.replace("name: orders", "name: extra"))
    command = "apply flows --all-tenants --vars flows/vars.yaml --prune"

    assert re.search(r"orders.yaml:6: The variable `shop` has no value.*t49", cli(command, 1))
    assert Workflow.objects.count() == 1

    (flows / "vars.yaml").write_text(values)
    assert cli(command).count("created") == 100
    assert Workflow.objects.get(tenant__slug="t07", name="orders").definition.connections == {"shop-t07"}

    (flows / "orders.yaml").write_text(ORDERS.replace("1h", "2h"))
    (flows / "extra.yml").unlink()
    checked = cli(f"{command} --check", 1)
    assert (checked.count("+schedule: {every: 2h"), checked.count("would be archived")) == (50, 50)
    assert (Version.objects.count(), Workflow.objects.exclude(archived_at=None).count()) == (101, 0)

    cli(command)
    assert list(Workflow.objects.exclude(archived_at=None).values_list("name", flat=True)) == ["extra"] * 50
    assert Schedule.objects.exclude(next_slot=None).count() == 50
    assert cli(f"{command} --check") == "No difference.\n"
    with pytest.raises(Refused, match="archived"):
        start(Workflow.objects.get(tenant=tenant, name="extra"))
    cli("workflow restore extra --tenant t49")
    assert Schedule.objects.exclude(next_slot=None).count() == 51


def test_files_must_say_what_becomes_of_a_watermark(transactional_db, flows, orders):
    file, source = flows / "orders.yaml", orders.version.source
    file.write_text(source)
    cli("apply flows --tenant acme")
    run_now(orders)

    file.write_text(source.replace("name: orders", "name: sales"))
    assert "Add `renamed_from: orders`" in cli("apply flows --tenant acme --prune", 1)
    file.write_text(source.replace("orders, mode", "moved, mode"))
    assert "--watermarks keep or reset" in cli("apply flows --tenant acme", 1)
    cli("apply flows --tenant acme --watermarks keep")
    assert run_now(orders).loaded == 0


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
    | st.sampled_from(["a, b: c}", "null", "#"])
)
def test_a_value_changes_neither_structure_nor_lines(value):
    text = "é: {b: x$(v), c: 'x$(v)'}\nd: |\n  $(v)\n  $$(v)\ne: one\n  $(v) # $(none)\nf: 1\n"

    document = read_document(fill_variables(text, {"v": value}))

    inner = {"b": f"x{value}", "c": f"x{value}"}
    assert document.data == {"é": inner, "d": f"{value}\n$(v)\n", "e": f"one {value}", "f": 1}
    assert document.lines == read_document(text).lines


def test_the_schema_takes_what_the_parser_takes(client, db):
    schema = client.get("/schema/workflow.json").json()
    assert schema == json.loads(cli("schema"))
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    texts = [SHORTHANDS, *(file.read_text() for file in (ROOT / "apps/portal/demo").rglob("*.yaml"))]
    assert all(map(load_definition, texts))
    for page in (ROOT / "docs").glob("*.md"):
        for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
            for text in (block, f"name: x\n{block}", f"name: x\nsteps:\n{block}"):
                try:
                    load_definition(text)
                except DefinitionError:
                    continue
                texts.append(text)

    assert len(texts) > 10
    for text in [*texts, ORDERS]:
        validator.validate(read_document(text).data)
    for typo in (ORDERS.replace("mode", "mod"), ORDERS.replace("replace", "swap")):
        assert not validator.is_valid(read_document(typo).data)
