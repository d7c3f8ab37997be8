"""Runs a task's, a command's or dbt's process, with the step's connection in its environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from apps.engine import ledger
from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.database import Transactional
from apps.engine.connectors.store import FileStore
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.programs import ProgramSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Table
from apps.engine.monitor import Activity
from apps.engine.programs.catalog import Program
from apps.engine.programs.environment import build_environment
from apps.engine.programs.process import make_scratch, run_process
from apps.engine.programs.transcript import HEAD_LINES, Transcript, mask_lines
from apps.engine.ssh.tunnel import Tunnel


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
    return mask_lines([*known, *program.secrets.values()])


def run_program(
    command: Sequence[str], spec: ProgramSpec, program: Program, job: Job, *, files: Sequence[int] = ()
) -> None:
    """Return once the program has succeeded, and all that it started has ended."""
    with open_tunnel(spec.connection, job) as tunnel, make_scratch() as scratch:
        environment = make_environment(program, spec.connection, scratch, job, tunnel)
        exit_code = supervise(
            command, spec.name, program, job, scratch, environment, files=files, tunnel=tunnel
        )
        if exit_code:
            job.monitor.check()
            raise explain_exit(spec.name, exit_code)


@contextmanager
def open_tunnel(connection: str | None, job: Job) -> Iterator[Tunnel | None]:
    """Yield a tunnel for one program, if its connection has a bastion. An error gains the tunnel's own."""
    if not (connection and (endpoint := find_endpoint(job.endpoints, connection)).bastion):
        yield None
        return
    with closing(job.monitor.connect(partial(Tunnel, endpoint))) as tunnel:
        try:
            yield tunnel
        except StepError as error:
            if failure := tunnel.find_failure():
                raise StepError(failure.code, f"{failure.message} {error.message}") from None
            raise


def explain_exit(name: str, exit_code: int) -> StepError:
    return StepError("program_failed", f"{name} ended with exit code {exit_code}. Its output is in the log.")


def make_environment(
    program: Program, connection: str | None, scratch: str, job: Job, tunnel: Tunnel | None
) -> dict[str, str]:
    endpoint = find_endpoint(job.endpoints, connection) if connection else None
    return _add_reporting(build_environment(program, endpoint, scratch, job.run_id, tunnel), job)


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
    tunnel: Tunnel | None = None,
) -> int:
    """Log the program's output, and return its exit code once all that it started has ended."""
    job.monitor.activity = Activity.SCRIPT
    transcript = Transcript(job.monitor, make_mask(program, job), head)
    return run_process(command, name, program, scratch, environment, transcript, files=files, tunnel=tunnel)


def _add_reporting(environment: dict[str, str], job: Job) -> dict[str, str]:
    """Add the OpenLineage variables, unless the program reports to another server, which must get no key."""
    own = ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG", "OPENLINEAGE__TRANSPORT")
    return (
        environment if any(name.startswith(own) for name in environment) else {**job.reporting, **environment}
    )
