import os
import pkgutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import benchmarks
from apps.engine.definition.copy import CopySpec
from benchmarks.loads.cases import COMPARISONS, EXTRAS, SURVEY, Load
from benchmarks.loads.data import Rows
from benchmarks.loads.databases import DuckDB, Folder, SQLite
from benchmarks.loads.loaders import LOADERS
from benchmarks.loads.parts import MEASURES
from benchmarks.report import Report, Result
from tests.support.waiting import wait_for


def test_every_benchmark_can_be_imported():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]

    assert "benchmarks.portal.viewers" in names
    for name in names:
        if name != "benchmarks.peers.dlt_load":  # It runs in dlt's own environment.
            import_module(name)


def test_every_load_is_a_valid_copy_whose_file_can_be_made(tmp_path):
    cases = [case for part in (COMPARISONS | EXTRAS).values() for case in part]
    loads = {load for part in SURVEY.values() for load in part}
    loads |= {one for case in cases for one in (case.load, case.beside) if isinstance(one, Load)}
    rows = Rows(tmp_path, 30)

    for load in loads:
        CopySpec.model_validate(load.define(30)[0]["copy"])
        if load.is_file:
            rows.write(load.source)
            assert list(tmp_path.glob(load.name_source(30)))
    assert {case.beside for case in cases if isinstance(case.beside, str)} == set(LOADERS)
    assert {case.measure for case in cases} == set(MEASURES)


@pytest.mark.parametrize(
    "wrong",
    [
        "FROM source WHERE id > 1",
        "FROM source UNION ALL FROM source WHERE id = 1",
        "SELECT * REPLACE (coalesce(tag, '') AS tag) FROM source",
        "SELECT * REPLACE (strip_accents(name) AS name) FROM source",
    ],
)
def test_a_checksum_tells_wrong_rows_from_right_ones(tmp_path, wrong):
    rows = Rows(tmp_path, 110)
    targets = {
        "plain": SQLite(tmp_path, "a.db"),
        "keyless": DuckDB(tmp_path, "b.db"),
        "c.csv": Folder(tmp_path),
    }

    for table, target in targets.items():
        for query in ("FROM source", wrong):
            target.create(table, rows, query)
            assert (rows.add_up(target.dump(table)) == rows.add_up("FROM source")) == (query != wrong)


def test_a_failed_case_stops_no_other_and_fails_the_command(capsys):
    report = Report("part: [abc]")
    cases = {
        "a": lambda: sys.exit("Rows differ."),
        "b": lambda: Result(3, "s", "pg_dump | psql", 1.5, max_ratio=1.5),
        "c": lambda: Result(250, "MB", max_figure=300),
        "d": lambda: sys.exit("Not wanted."),
    }

    report.print_results("part", cases.items())
    with pytest.raises(SystemExit, match=r"failed:\npart: a: Rows differ\.$"):
        report.finish()

    printed = capsys.readouterr().out
    assert "| a | FAILED |" in printed
    assert r"| b | 3 s | pg_dump \| psql | 1.5 s | 2.00 | at most ratio 1.5 | NO |" in printed
    assert "targets: 1 of 2 met" in printed


def test_a_terminated_benchmark_stops_its_server():
    def find_children(name):
        return subprocess.run(["pgrep", "-P", str(process.pid), name], capture_output=True).stdout.split()

    command = [sys.executable, "-m", "benchmarks", "--only", "^sources: CSV to", "--rows", "100"]
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env) as process:
        try:
            wait_for(lambda: find_children("towpath"), timeout=120)
            [server] = find_children("postgres")
        finally:
            process.send_signal(signal.SIGTERM)

    assert process.returncode != 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(server), 0)
