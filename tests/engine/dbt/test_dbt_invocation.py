import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from apps.engine.dbt.invocation import check_step
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.placeholders import fill_spec
from apps.engine.endpoints import Access
from apps.engine.errors import StepError
from apps.engine.programs.catalog import load_programs
from apps.engine.steps import dbt
from tests.support.dbt import install_stand_in, make_artifacts

SITE_FILE = """
[dbt.shop]
folder = "/srv/shop"
[dbt.own]
folder = "/srv/own"
profiles = "/srv/own"
vars.day = {pattern = '[0-9-]+'}
[dbt.private]
folder = "/srv/private"
tenants = ["globex"]
"""


@pytest.fixture
def look(steps, tmp_path):
    """Run a step, and return dbt's arguments, its environment and the files that it was given."""

    def run(**keys):
        programs = install_stand_in(tmp_path / "shop", make_artifacts(("model.orders", "success")))
        steps.do(
            dbt, DbtSpec.model_validate({"project": "shop", "connection": "pg", **keys}), programs=programs
        )
        return json.loads((tmp_path / "shop/seen.json").read_text())

    return run


def test_dbt_gets_the_choices_and_a_profile_without_the_password(postgres, postgres_server, look):
    values = {"big": 1e20, "word": "no", "list": [{"a": "b\nc"}]}
    arguments, environment, files = look(
        command="run",
        select=["a+ tag:x", "@b"],
        exclude="path:m/*",
        vars=values,
        full_refresh=True,
        threads=2,
    )

    options = dict(one.split("=", 1) for one in arguments if "=" in one)
    assert arguments[0] == "run"
    assert arguments[-5:] == ["--select", "a+ tag:x @b", "--exclude", "path:m/*", "--full-refresh"]
    assert (yaml.safe_load(options["--vars"]), options["--threads"]) == (values, "2")
    assert postgres_server.password not in repr([arguments, files])
    holders = [name for name, value in environment.items() if postgres_server.password in value]
    assert holders == ["DBT_ENV_SECRET_TOWPATH_PASSWORD"]
    assert (environment["PGHOSTADDR"], environment["TOWPATH_DBT_SCHEMA"]) == ("127.0.0.1", "public")
    assert environment["DBT_SEND_ANONYMOUS_USAGE_STATS"] == "false"
    assert "DBT_VERSION_CHECK" not in environment  # The project's require-dbt-version holds.
    assert "client_connection_check_interval" in environment["PGOPTIONS"]
    assert not Path(options["--target-path"]).parent.exists()


def test_a_pooler_gets_no_option_that_it_would_refuse(make_store, look):
    make_store("pg", "pgbouncer")
    assert "PGOPTIONS" not in look()[1]


def test_dbt_does_not_start_for_an_address_that_the_guard_refuses(steps, postgres, look, tmp_path):
    steps.endpoints["pg"] = replace(postgres.endpoint, access=Access())
    with pytest.raises(StepError, match="private"):
        look()
    assert not (tmp_path / "shop/seen.json").exists()


def test_a_schema_cannot_ask_the_profile_for_a_secret(postgres, look):
    with pytest.raises(StepError, match="would not take it as text"):
        look(schema="DBT_ENV_SECRET_KEY")


def test_builds_of_one_project_in_one_schema_share_a_lock(steps, postgres, tmp_path):
    job = steps.prepare(programs=install_stand_in(tmp_path / "shop", {}))

    def find_keys(**keys):
        return [one.key for one in dbt.find_tables(DbtSpec(project="shop", connection="pg", **keys), job)]

    assert find_keys() == find_keys(schema="public", command="seed") != find_keys(schema="other")
    assert find_keys(command="test") == find_keys()
    assert find_keys(command="source freshness") == []


@pytest.mark.parametrize(
    "keys",
    [
        {"select": "--profiles-dir"},
        {"select": "a --target-path=x"},
        {"exclude": "path:../other"},
        {"select": "a,path:/srv/*"},
        {"select": " "},
        {"schema": 'a"b'},
        {"command": "run-operation"},
        {"command": "test", "full_refresh": True},
        {"full_refresh": "perhaps"},
        {"threads": 1000},
        {"vars": {"a": "x" * 20_001}},
    ],
)
def test_bad_choices_are_refused(keys):
    with pytest.raises(ValidationError):
        DbtSpec.model_validate({"project": "shop", **keys})


@pytest.mark.parametrize(
    ("keys", "value", "scheme", "message"),
    [
        ({"vars": {"a": ["{{ params.x }}"]}}, "{{ env_var('HOME') }}", "postgresql", "`vars` holds Jinja"),
        ({"vars": {"a": {"b": "{{ params.x }}"}}}, "{% do x %}", "postgresql", "`vars` holds Jinja"),
        ({"schema": "{{ params.x }}"}, "{{ x }}", "postgresql", "`schema` holds Jinja"),
        ({"select": "{{ params.x }}"}, "--debug {{", "postgresql", "`select` holds Jinja"),
        ({"select": "{{ params.x }}"}, "--debug", "postgresql", "Write a dbt selector"),
        ({"full_refresh": "{{ params.x }}"}, "{{ x }}", "postgresql", "`full_refresh` holds Jinja"),
        ({}, "", "mysql", "only for PostgreSQL"),
        ({"connection": None}, "", None, "needs the `connection`"),
        ({"project": "private"}, "", "postgresql", "no dbt project named private. Choose from: own, shop."),
        ({"project": "own", "schema": "x"}, "", "mysql", "its own profile"),
        ({"project": "own", "vars": {"other": 1}}, "", "mysql", "It takes: day."),
        ({"project": "own", "vars": {"day": "{{ params.x }}"}}, "1' OR", "mysql", "must match"),
    ],
)
def test_a_step_is_checked_with_its_placeholders_filled_in(tmp_path, keys, value, scheme, message):
    (tmp_path / "programs.toml").write_text(SITE_FILE)
    programs = load_programs(tmp_path / "programs.toml").offer_to("acme")
    spec = DbtSpec.model_validate({"project": "shop", "connection": "dw", **keys})
    with pytest.raises(StepError, match=message):
        check_step(fill_spec(spec, {"params": {"x": value}}), programs, scheme, filled=True)


@pytest.mark.parametrize("value", [True, False])
def test_a_parameter_can_ask_for_a_full_refresh(value):
    spec = DbtSpec(project="shop", full_refresh="{{ params.x }}")
    assert fill_spec(spec, {"params": {"x": value}}).full_refresh is value
