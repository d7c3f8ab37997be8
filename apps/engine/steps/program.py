"""Runs a task's, a command's or dbt's process under the reaper, which ends whatever it leaves running."""

import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from apps.engine import ledger, programs
from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.database import Transactional
from apps.engine.connectors.store import FileStore
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.programs import ProgramSpec
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.job import Job, Table
from apps.engine.monitor import Activity, Monitor
from apps.engine.programs.catalog import Program
from apps.engine.programs.environment import build_environment
from apps.engine.programs.transcript import HEAD_LINES, Transcript

REAPER = str(Path(programs.__file__).with_name("reaper.py"))
POLL_SECONDS = 0.05


def find_tables(spec: ProgramSpec | DbtSpec, job: Job) -> list[Table]:
    if not spec.connection:
        return []
    with connect(find_endpoint(job.endpoints, spec.connection), job.monitor) as target:
        if not isinstance(target, Transactional | FileStore):
            return []
        one_writer = isinstance(target, Transactional) and target.one_writer
        names = spec.writes or ((ledger.NAME,) if one_writer else ())
        return list({table.identity: table for table in map(target.identify, names)}.values())


def make_mask(program: Program, job: Job) -> Callable[[str], str]:
    known = [secret for endpoint in job.endpoints.values() for secret in endpoint.secrets.values()]
    known += [value for name, value in job.reporting.items() if name.endswith("_KEY")]
    # Output is masked a line at a time, and a key may have many.
    lines = [line for secret in (*known, *program.secrets.values()) for line in secret.splitlines()]
    return partial(scrub, endpoints=[Endpoint("", "", secrets={line: line for line in lines})])


def run_program(
    command: Sequence[str], spec: ProgramSpec, program: Program, job: Job, *, files: Sequence[int] = ()
) -> None:
    """Return once the program has succeeded, and all that it started has ended."""
    with make_scratch() as scratch:
        environment = make_environment(program, spec.connection, scratch, job)
        exit_code = supervise(command, spec.name, program, job, scratch, environment, files=files)
    if exit_code:
        job.monitor.check()
        raise explain_exit(spec.name, exit_code)


def explain_exit(name: str, exit_code: int) -> StepError:
    return StepError("program_failed", f"{name} ended with exit code {exit_code}. Its output is in the log.")


def make_scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="towpath-", ignore_cleanup_errors=True)


def make_environment(program: Program, connection: str | None, scratch: str, job: Job) -> dict[str, str]:
    endpoint = find_endpoint(job.endpoints, connection) if connection else None
    return _add_reporting(build_environment(program, endpoint, scratch, job.run_id), job)


def supervise(
    command: Sequence[str],
    name: str,
    program: Program,
    job: Job,
    scratch: str,
    environment: dict[str, str],
    *,
    files: Sequence[int] = (),
    head: int = HEAD_LINES,
) -> int:
    """Log the program's output, and return its exit code once all that it started has ended."""
    monitor = job.monitor
    monitor.check()
    monitor.activity = Activity.SCRIPT
    try:
        reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", REAPER, scratch, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=program.folder or scratch,
            env=environment,
            pass_fds=files,
            # A signal to the worker's whole group must leave the reaper alive to clear up.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        message = f"{name} cannot be started: {cause}. Ask a site admin to check how it is installed."
        raise StepError("program_failed", message) from None
    with reaper:
        _log_output(reaper, monitor, Transcript(monitor, make_mask(program, job), head))
        return reaper.wait()


def _add_reporting(environment: dict[str, str], job: Job) -> dict[str, str]:
    """Add the OpenLineage variables, unless the program reports to another server, which must get no key."""
    own = ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG", "OPENLINEAGE__TRANSPORT")
    return (
        environment if any(name.startswith(own) for name in environment) else {**job.reporting, **environment}
    )


def _log_output(reaper: "subprocess.Popen[bytes]", monitor: Monitor, transcript: Transcript) -> None:
    assert reaper.stdin
    assert reaper.stdout
    output = select.poll()
    output.register(reaper.stdout, select.POLLIN)
    is_told = False
    while True:
        if monitor.stopped.is_set() and not is_told:
            is_told = True
            with suppress(BrokenPipeError):
                reaper.stdin.write(b"stop")
        ended = reaper.poll() is not None
        if output.poll(POLL_SECONDS * 1000):
            if not (chunk := os.read(reaper.stdout.fileno(), 65536)):
                break
            transcript.add(chunk)
        elif ended:
            break
    transcript.close()
