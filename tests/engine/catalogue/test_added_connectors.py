import re
import sqlite3
import sys
import tomllib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine import preview
from apps.engine.catalogue import find_kind, list_kinds, load_kinds
from apps.engine.connectors import check_connection, find_connector
from apps.engine.connectors.base import Connector
from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.monitor import Monitor
from apps.engine.steps import copy

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, in which the manual's example is installed."""
    page = (DOCS / "connectors/writing.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    [(group, points)] = project["entry-points"].items()
    (about := tmp_path / "towpath_toml-1.0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items())
    )
    monkeypatch.syspath_prepend(tmp_path)
    load_kinds.cache_clear()
    yield tmp_path
    load_kinds.cache_clear()
    for module in ("towpath_toml", "towpath_toml.connector"):
        sys.modules.pop(module, None)


def test_the_manuals_example_is_tested_previewed_and_copied(site):
    (site / "fleet.toml").write_text('[[boats]]\nname = "Ada"\nlength = 17.30\n[[boats]]\nname = "Bea"\n')
    urls = {"fleet": f"toml:///{site}/fleet.toml", "db": f"sqlite:///{site}/db"}
    endpoints = {
        name: replace(parse_url(name, url), access=Access(trusted=True)) for name, url in urls.items()
    }
    route = {"from": {"connection": "fleet", "table": "boats"}, "to": {"connection": "db", "table": "boats"}}

    assert check_connection(endpoints["fleet"]) == "A TOML file with 1 table(s)"
    assert len(preview.preview(endpoints["fleet"], Monitor(), {"table": "boats"})["rows"]) == 2
    copy.run(CopySpec.model_validate(route), Job(endpoints))

    with closing(sqlite3.connect(site / "db")) as database:
        assert database.execute("SELECT * FROM boats").fetchall() == [("Ada", "17.30"), ("Bea", None)]
    with pytest.raises(StepError, match="outside the folders"):
        check_connection(parse_url("fleet", urls["fleet"]))


def test_a_broken_package_or_a_taken_scheme_costs_only_itself(site, caplog):
    with (site / "towpath_toml/__init__.py").open("a") as module:
        module.write('TAKEN = Kind(schemes=("sqlite",), title="Other", example="", connector="a:B")\n')
    with (site / "towpath_toml-1.0.dist-info/entry_points.txt").open("a") as points:
        points.write("a = not_there:KIND\nb = towpath_toml:TAKEN\nc = towpath_toml\n")

    assert (find_kind("toml").title, find_kind("sqlite").title) == ("TOML file", "SQLite")
    assert len(caplog.records) == 3


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(StepError, match=re.escape('pip install ".[s3]"')):
        check_connection(parse_url("lake", find_kind("s3").example))


@pytest.mark.parametrize("kind", list_kinds(), ids=lambda kind: kind.scheme)
def test_each_kind_has_its_class_a_readable_example_and_a_row_in_the_manual(kind):
    endpoint = parse_url("", kind.example)
    assert parse_url("", endpoint.display_url) == replace(endpoint, secrets={})
    assert f"`{kind.scheme}://" in (DOCS / "connectors.md").read_text()
    try:
        connector = find_connector(kind.scheme)
    except StepError as error:
        assert "pip install" in error.message
    else:
        assert issubclass(connector, Connector)
        assert connector.is_writable() or not kind.target
