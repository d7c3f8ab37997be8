import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine.definition.programs import CommandSpec, TaskSpec
from apps.engine.endpoints import Access, parse_url
from apps.engine.errors import StepError, Stopped
from apps.engine.programs.catalog import check_program, load_programs
from apps.engine.steps import command, task
from tests.support.waiting import wait_for

SITE_CODE = """
import decimal, json, os, signal, sys, time

def total(n):
    print("adding up")
    return {"total": decimal.Decimal("1.10") * n, "password": os.environ.get("PGPASSWORD")}

def trusts():
    return [os.environ["PGSSLMODE"], open(os.environ["PGSSLROOTCERT"]).read()]

def fail():
    raise KeyError("private")

def chatter():
    print("x" * 5_000_000, *range(20_000), sep="\\n")

def breed(stay=True):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(2):
        if os.fork():
            break
        os.setsid()
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)
    while stay or os.getpid() == os.getsid(0) or len(open("pids").readlines()) < 3:
        time.sleep(0.02)

if __name__ == "__main__":
    if sys.argv[1] == "breed":
        breed()
    print(json.dumps([sys.argv[2:], dict(os.environ)]))
    sys.exit(3 if "bad" in sys.argv else 0)
"""
SITE_FILE = """
[commands.show]
run = ["{python}", "{folder}/jobs.py", "show"]
secrets = {{API_KEY = "site-secret"}}
arguments.select = {{option = "--select", many = true, pattern = ".+"}}
arguments.full = {{option = "--full", type = "flag"}}
arguments.target = {{option = "--target=", choices = ["dev", "prod"]}}
arguments.word = {{}}
[commands.breed]
run = ["{python}", "jobs.py", "breed"]
folder = "{folder}"
[commands.gone]
run = ["{folder}/gone"]
tenants = ["acme"]
"""
SITE_TASK = '[tasks.{0}]\nfunction = "jobs:{0}"\nfolder = "{1}"\nenvironment = {{PYTHONPATH = "{1}"}}\n'
WORKER = """
import pathlib, sys
from apps.engine.definition.programs import ProgramSpec, TaskSpec, CommandSpec
from apps.engine.job import Job
from apps.engine.programs.catalog import load_programs
from apps.engine.steps import command, task
kind, spec = (task, TaskSpec) if sys.argv[1] == "TaskSpec" else (command, CommandSpec)
kind.run(spec(name="breed"), Job({}, programs=load_programs(pathlib.Path(sys.argv[2]))))
"""
BOTH = pytest.mark.parametrize("kind", [TaskSpec, CommandSpec])


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "jobs.py").write_text(SITE_CODE)
    tasks = "".join(
        SITE_TASK.format(name, tmp_path) for name in ("total", "trusts", "fail", "chatter", "breed")
    )
    (tmp_path / "programs.toml").write_text(SITE_FILE.format(python=sys.executable, folder=tmp_path) + tasks)
    return load_programs(tmp_path / "programs.toml")


@pytest.fixture
def start(steps, programs):
    endpoint = parse_url("dw", "postgresql://ann:hunter22@127.0.0.1/dw")
    steps.endpoints["dw"] = replace(endpoint, access=Access(trusted=True))

    def run(kind, name, connection=None, **arguments):
        spec = kind(name=name, connection=connection, arguments=arguments)
        return steps.do(task if kind is TaskSpec else command, spec, programs=programs)

    return run


def wait_for_family(folder):
    pids = folder / "pids"
    wait_for(lambda: pids.exists() and len(pids.read_text().split()) == 3)
    return [Path("/proc", pid) for pid in pids.read_text().split()]


def test_a_task_returns_outputs_and_prints_to_the_log(steps, start):
    assert start(TaskSpec, "total", "dw", n=3) == {"total": "3.30", "password": "***"}
    assert steps.log == "adding up"
    assert start(TaskSpec, "wait", seconds=0) == {}
    with pytest.raises(StepError, match="argument: 'n'"):
        start(TaskSpec, "total")
    with pytest.raises(StepError, match=r"raised KeyError\. The log"):
        start(TaskSpec, "fail")
    assert "KeyError: 'private'" in steps.log


def test_long_output_keeps_its_start_and_its_end(steps, start):
    start(TaskSpec, "chatter")
    assert steps.log.endswith("19999")
    assert "14,801 lines of output are left out" in steps.log
    assert len(steps.log) < 50_000


def test_a_command_gets_its_arguments_and_credentials_and_nothing_of_the_server(steps, start, monkeypatch):
    monkeypatch.setenv("SECRET_KEY", "the server's")
    start(CommandSpec, "show", "dw", word="w", select=["a b; $(c)", "d"], full=True, target="dev")
    arguments, environment = json.loads(steps.log.splitlines()[0])
    assert arguments == ["--select", "a b; $(c)", "--select", "d", "--full", "--target=dev", "w"]
    assert environment.items() >= {"PGPASSWORD": "***", "API_KEY": "***", "PGHOSTADDR": "127.0.0.1"}.items()
    assert "SECRET_KEY" not in environment
    assert not Path(environment["HOME"]).exists()
    with pytest.raises(StepError, match="exit code 3"):
        start(CommandSpec, "show", word="bad")
    with pytest.raises(StepError, match="exit code 127"):
        start(CommandSpec, "gone")
    assert "cannot be started" in steps.log


@pytest.mark.parametrize(
    "arguments",
    [{"select": "--help"}, {"word": "../x"}, {"word": ["a"]}, {"target": "x"}, {"full": "y"}, {"other": 1}],
)
def test_arguments_that_the_site_did_not_allow_are_refused(programs, arguments):
    with pytest.raises(StepError, match=f"`{min(arguments)}`"):
        check_program(CommandSpec(name="show", arguments=arguments), programs)


def test_placeholders_are_checked_once_filled_and_programs_by_tenant(programs, start):
    check_program(CommandSpec(name="show", arguments={"word": "{{ item }}"}), programs)
    with pytest.raises(StepError, match="must match"):
        start(CommandSpec, "show", word="{{ item }}")
    check_program(CommandSpec(name="gone"), programs.offer_to("acme"))
    with pytest.raises(StepError, match=r"Choose from: breed, show\."):
        check_program(CommandSpec(name="gone"), programs.offer_to("globex"))


def test_packages_install_tasks_and_a_bad_site_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "x-1.dist-info").mkdir()
    (tmp_path / "x-1.dist-info/entry_points.txt").write_text("[towpath.tasks]\nscore = x.jobs:score\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "programs.toml"
    assert load_programs(path).tasks["score"].function == "x.jobs:score"
    path.write_text("[commands.dbt]\nrun = 'dbt build'")
    with pytest.raises(ValueError, match=r"commands\.dbt\.run"):
        load_programs(path)


@BOTH
def test_stop_ends_children_and_grandchildren(steps, start, background, tmp_path, kind):
    running = background(start, kind, "breed")
    try:
        family = wait_for_family(tmp_path)
    finally:
        steps.job.monitor.stop()
    with pytest.raises(Stopped):
        running.result(10)
    assert not any(map(Path.exists, family))


@BOTH
def test_they_die_with_a_killed_worker(programs, tmp_path, kind):
    arguments = [sys.executable, "-c", WORKER, kind.__name__, tmp_path / "programs.toml"]
    with subprocess.Popen(arguments, start_new_session=True, env=os.environ | {"TMPDIR": tmp_path}) as worker:
        try:
            family = wait_for_family(tmp_path)
            [scratch] = tmp_path.glob("towpath-*")
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(Path.exists, [*family, scratch])), 10)


def test_nothing_outlives_a_task_that_succeeds(start, tmp_path):
    start(TaskSpec, "breed", stay=False)
    assert not any(map(Path.exists, wait_for_family(tmp_path)))


def test_a_program_is_given_the_connections_ca_as_a_file(steps, start):
    steps.endpoints["dw"] = replace(steps.endpoints["dw"], options={"ca_certificate": "the authority"})
    start(TaskSpec, "trusts", "dw")
    assert steps.result.outputs == {"result": ["verify-full", "the authority"]}
