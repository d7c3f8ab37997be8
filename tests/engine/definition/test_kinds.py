import subprocess
import sys
from types import SimpleNamespace

import pytest

from apps.engine.definition.base import ReadOnly
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.kinds import RESERVED_NAMES, StepKind, load_step_kinds
from apps.engine.definition.parser import load_definition
from apps.engine.definition.schema import make_schema
from apps.engine.definition.step import BaseStep, add_kinds
from apps.engine.steps import kinds
from apps.nodes.models import Kind


@pytest.mark.parametrize("name", ["reset", "watermark", "alter", "undo"])
def test_users_cannot_write_a_system_step(name):
    assert load_step_kinds()[name].system
    assert name not in make_schema()["$defs"]["Step"]["properties"]
    with pytest.raises(DefinitionError, match=f"`{name}` is not a key"):
        load_definition(f"name: w\nsteps:\n  - id: a\n    {name}: {{connection: c}}")


@pytest.mark.parametrize("name", ["sql", "loop", "timeout", "if", "action", "Rows", "sixteen_letters_"])
def test_a_kind_cannot_have_a_taken_or_unstorable_name(name, monkeypatch, tmp_path, request):
    (tmp_path / "extra.py").touch()
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.setitem(
        sys.modules, f"{kinds.__name__}.extra", SimpleNamespace(KINDS=[StepKind(name, ReadOnly, "")])
    )
    load_step_kinds.cache_clear()
    request.addfinalizer(load_step_kinds.cache_clear)

    with pytest.raises(ValueError, match=f"step kind `{name}`"):
        add_kinds("Step", BaseStep, system=False)


def test_the_portals_own_kinds_of_node_are_reserved():
    assert {value for name, value in vars(Kind).items() if name.isupper()} == set(RESERVED_NAMES)


def test_the_registry_loads_no_connectors():
    script = "import sys, apps.engine.definition.system_steps; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "apps.engine.steps.kinds.builtin" in loaded
    assert {"apps.engine.connectors", "duckdb", "httpx", "psycopg"}.isdisjoint(loaded)
