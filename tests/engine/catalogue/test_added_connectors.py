import re
import sqlite3
import sys
import tomllib
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pytest

from apps.engine import guard, preview
from apps.engine.catalogue import find_kind, list_kinds, load_kinds
from apps.engine.columns import Column
from apps.engine.connectors import check_connection, find_connector
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import ScriptRunner, SqlSource
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.row_batches import FetchingReader
from apps.engine.connectors.tables import TableInfo, TableName
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.programs import ProgramSpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.monitor import Monitor
from apps.engine.steps import copy, program, sql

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


class PunchReader(FetchingReader):
    checked_kinds = frozenset()

    def __init__(self, cursor):
        super().__init__([Column(field[0]) for field in cursor.description])
        self.rows = cursor.fetchall()

    def fetch(self, names):
        columns = [[str(row[self.names.index(name)]) for row in self.rows] for name in names]
        yield pa.record_batch([pa.array(column, pa.string()) for column in columns], list(names))

    fetch_some = narrow = None

    def end_snapshot(self):
        pass


class PunchSource(SqlSource):
    """A system of its own, which keeps its tables in SQLite. Its comments start with a percent sign."""

    system = "punch"
    dialect = SqlDialect(tokens=r"(?P<comment> %[^\n]* )")

    @cached_property
    def connection(self):
        return sqlite3.connect(guard.resolve_path(self.endpoint), isolation_level=None)

    def close(self):
        self.connection.close()

    def describe(self):
        return "Punch"

    def query(self, sql, **parameters):
        return self.connection.execute(sql, parameters).fetchall()

    def read(self, source, parameters):
        return PunchReader(self.connection.execute(self.parse_query(source.query).text, parameters))

    def locate(self, table):
        return TableName.parse(table)

    def inspect(self, name):
        found = self.query("SELECT name FROM pragma_table_info(:name)", name=name.name)
        return TableInfo(name, [Column(column) for (column,) in found]) if found else None


class Punch(PunchSource, ScriptRunner):
    in_transaction = property(lambda self: self.connection.in_transaction)

    def execute(self, sql, **parameters):
        return max(self.connection.execute(sql, parameters).rowcount, 0)

    def begin(self, *, short_wait=False):
        self.execute("BEGIN")

    def commit(self):
        self.execute("COMMIT")

    def run_script_statement(self, statement, parameters):
        return self.execute(statement.text, **parameters)

    def fetch_first_row(self, statement, parameters):
        cursor = self.connection.execute(statement.text, parameters)
        return {field[0]: value for field, value in zip(cursor.description, cursor.fetchone(), strict=True)}


def test_a_new_system_runs_sql_steps_and_queries_by_its_own_lexing_rules(site):
    with (site / "towpath_toml/__init__.py").open("a") as module:
        for name in ("Punch", "PunchSource"):
            module.write(
                f'{name} = Kind(schemes=("{name.lower()}",), title="{name}", example="{name.lower()}:////a", '
                f'address="file", connector="{__name__}:{name}", sources=("table", "query"))\n'
            )
    with (site / "towpath_toml-1.0.dist-info/entry_points.txt").open("a") as points:
        points.write("a = towpath_toml:Punch\nb = towpath_toml:PunchSource\n")
    urls = {"cards": f"punch:///{site}/p", "reader": f"punchsource:///{site}/p", "db": f"sqlite:///{site}/db"}
    endpoints = {
        name: replace(parse_url(name, url), access=Access(trusted=True)) for name, url in urls.items()
    }
    script = "CREATE TABLE t (n); % it's empty; so far\nINSERT INTO t VALUES (7); SELECT n FROM t"
    source = {"connection": "reader", "query": "SELECT n FROM t; % that's all"}
    route = {"from": source, "to": {"connection": "db", "table": "t"}}

    assert sql.run(SqlSpec(connection="cards", run=script), Job(endpoints)).outputs == {"rows": 1, "n": 7}
    copy.run(CopySpec.model_validate(route), job := Job(endpoints))

    with closing(sqlite3.connect(site / "db")) as database:
        assert database.execute("SELECT * FROM t").fetchall() == [("7",)]
    assert [table.name for table in job.monitor.tables_read] == ["reader: t"]
    writer = ProgramSpec.model_construct(connection="cards", writes=("t",))
    assert [table.name for table in program.find_tables(writer, Job(endpoints))] == ["cards: t"]
    with pytest.raises(StepError, match="Connection reader cannot run sql steps"):
        sql.run(SqlSpec(connection="reader", run=script), Job(endpoints))
    with pytest.raises(StepError, match="Connection cards cannot be written to"):
        copy.run(
            CopySpec.model_validate(route | {"to": {"connection": "cards", "table": "t"}}), Job(endpoints)
        )


def test_a_broken_package_or_a_taken_scheme_costs_only_itself(site, caplog):
    with (site / "towpath_toml/__init__.py").open("a") as module:
        module.write('TAKEN = Kind(schemes=("sqlite",), title="Other", example="", connector="a:B")\n')
    with (site / "towpath_toml-1.0.dist-info/entry_points.txt").open("a") as points:
        points.write("a = not_there:KIND\nb = towpath_toml:TAKEN\nc = towpath_toml\n")

    assert (find_kind("toml").title, find_kind("sqlite").title) == ("TOML file", "SQLite")
    assert len(caplog.records) == 3


def test_a_package_may_say_that_its_kind_allows_test_runs(site):
    with (site / "towpath_toml/__init__.py").open("a") as module:
        module.write("from dataclasses import replace\nKIND = replace(KIND, rehearsal=True)\n")

    assert find_kind("toml").rehearsal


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
        assert connector.open_ledger is not Connector.open_ledger or not kind.target
