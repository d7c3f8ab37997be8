"""Runs a dbt step."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from apps.engine.connectors import connect, find_endpoint
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.tables import TableName
from apps.engine.dbt.artifacts import Artifacts, read_artifacts
from apps.engine.dbt.invocation import Target, build_command, check_step, prepare_environment
from apps.engine.dbt.reports import BUILT, make_reports, shorten, summarise
from apps.engine.definition.dbt import DbtSpec
from apps.engine.errors import StepError, Stopped, cite
from apps.engine.job import Job, Report, Result, Table
from apps.engine.monitor import Monitor
from apps.engine.programs.catalog import DbtProject
from apps.engine.programs.process import make_scratch
from apps.engine.ssh.tunnel import Tunnel
from apps.engine.steps import program

END_SESSIONS_SECONDS = 3
LIVE_LINES = 50_000  # dbt prints two for each node


def find_tables(spec: DbtSpec, job: Job) -> list[Table]:
    """Return the step's `writes`, and a lock on its project in its schema. Only dbt knows its tables."""
    if _check(spec, job).profiles:
        return program.find_tables(spec, job)
    with _connect(spec, job, job.monitor) as database:
        tables = [database.identify(name) for name in spec.writes]
        # Tests need it too: a build drops views as it goes, and `store_failures` writes tables.
        if spec.command != "source freshness":
            tables.append(_identify_models(spec, database, _find_schema(spec, database)))
    return list({table.key: table for table in tables}.values())


def run(spec: DbtSpec, job: Job) -> Result:
    project = _check(spec, job)
    with program.open_tunnel(spec.connection, job) as tunnel:
        return _run(spec, project, tunnel, job)


def _run(spec: DbtSpec, project: DbtProject, tunnel: Tunnel | None, job: Job) -> Result:
    target, identify = (None, None) if project.profiles else _inspect(spec, job)
    if target and tunnel:
        target = replace(target, address=tunnel.address, endpoint=replace(target.endpoint, port=tunnel.port))
    with make_scratch() as folder:
        scratch = Path(folder)
        environment = program.make_environment(project, spec.connection, folder, job, tunnel)
        environment = prepare_environment(environment, project, target, scratch)
        command = build_command(spec, project, scratch)
        exit_code = program.supervise(
            command, "dbt", project, job, folder, environment, head=LIVE_LINES, tunnel=tunnel
        )
        if target and exit_code:
            _end_sessions(spec, target, job)
        is_freshness = spec.command == "source freshness"
        artifacts = read_artifacts(scratch, "sources.json" if is_freshness else "run_results.json")
    mask = program.make_mask(project, job)
    reports = make_reports(artifacts, mask)
    if target and identify:
        _add_tables(reports, artifacts, target, identify, job.monitor)
    job.keep_reports(list(reports.values()))
    _warn_of_shared_tables(list(reports.values()), job)
    if exit_code:
        job.monitor.check()
    return _conclude(spec, list(reports.values()), artifacts, exit_code, mask, job.monitor)


def _check(spec: DbtSpec, job: Job) -> DbtProject:
    scheme = find_endpoint(job.endpoints, spec.connection).scheme if spec.connection else None
    project = check_step(spec, job.programs, scheme, filled=True)
    if not (project.folder / "dbt_project.yml").is_file():
        message = f"This worker has no dbt_project.yml in the folder of {spec.project}."
        raise StepError("program_failed", f"{message} Ask a site admin to check how it is installed.")
    return project


@contextmanager
def _connect(spec: DbtSpec, job: Job, monitor: Monitor) -> Iterator[PostgreSQL]:
    assert spec.connection
    with connect(find_endpoint(job.endpoints, spec.connection), monitor) as database:
        assert isinstance(database, PostgreSQL)
        yield database


def _find_schema(spec: DbtSpec, database: PostgreSQL) -> str:
    return spec.schema_ or database.query("SELECT current_schema()")[0][0] or "public"


def _identify_models(spec: DbtSpec, database: PostgreSQL, schema: str) -> Table:
    key = database.endpoint.qualify(f"dbt:{database.name_server()}/{schema}/{spec.project}")
    return Table(key, f"{spec.connection}: the models of {spec.project} in {schema}")


def _claim_models(spec: DbtSpec, database: PostgreSQL, schema: str, job: Job) -> None:
    if spec.builds and not job.claim_models(_identify_models(spec, database, schema)):
        raise StepError(
            "shared_table",
            f"Another tenant builds {spec.project} in the schema {schema} of this database, so dbt was not "
            "started. Give this step its own `schema`, such as `schema: $(tenant)`.",
        )


def _inspect(spec: DbtSpec, job: Job) -> tuple[Target, Callable[[TableName], Table]]:
    """Claim the models. Return what the profile needs, and a function that identifies a table offline."""
    with _connect(spec, job, job.monitor) as database:
        schema, notices_disconnects = _find_schema(spec, database), False
        _claim_models(spec, database, schema, job)
        database.identify_located(TableName(schema, ""))  # It asks for the server's id, and keeps that.
        with database.calling() as connection:
            address, user, is_pooled = connection.info.hostaddr, connection.info.user, connection.is_pooled
        # A pooler refuses the option, and so does a server that is before version 14 or on Windows.
        if not is_pooled:
            with suppress(StepError):
                database.query("SELECT set_config('client_connection_check_interval', '1000', true)")
                notices_disconnects = True
    target = Target(database.endpoint, address, user, schema, f"towpath dbt {job.claim}", notices_disconnects)
    return target, database.identify_located


def _end_sessions(spec: DbtSpec, target: Target, job: Job) -> None:
    """End the statements that dbt left running. The step's own monitor would refuse, after a Stop."""
    monitor = Monitor()
    try:
        with monitor.stopping_after(END_SESSIONS_SECONDS), _connect(spec, job, monitor) as database:
            database.end_session(target.tag)
    except (StepError, Stopped):
        message = f"Towpath could not end dbt's sessions, whose application name is “{target.tag}”."
        job.monitor.log(message, logging.WARNING)


def _add_tables(
    reports: dict[str, Report],
    artifacts: Artifacts,
    target: Target,
    identify: Callable[[TableName], Table],
    monitor: Monitor,
) -> None:
    """Give each model that ran its table, and note the tables that dbt read but did not build."""

    def find_table(unique_id: str) -> Table | None:
        relation = artifacts.get_resource(unique_id).relation
        is_here = relation and relation[0] == target.endpoint.database
        return identify(TableName(*relation[1:])) if relation and is_here else None

    # A unit test reads only its fixtures, and runs before its model exists.
    ran = [key for key, one in reports.items() if one.status != "skipped" and one.kind != "unit test"]
    built = {unique_id for unique_id in ran if artifacts.results[unique_id].kind in BUILT}
    for unique_id in built:
        reports[unique_id] = replace(reports[unique_id], table=find_table(unique_id))
    read = {unique_id for unique_id in ran if unique_id.startswith("source.")}
    while ran:
        fresh = set(artifacts.get_resource(ran.pop()).needs) - read - built
        read |= fresh
        # An ephemeral model has no table, so its own sources are read.
        ran += [unique_id for unique_id in fresh if not artifacts.get_resource(unique_id).relation]
    monitor.tables_read += filter(None, map(find_table, sorted(read)))


def _warn_of_shared_tables(reports: list[Report], job: Job) -> None:
    built = [one.table for one in reports if one.table and one.status in ("success", "warning")]
    if shared := job.find_shared_tables(built):
        more = f" and {len(shared) - 1:,} more" if shared[1:] else ""
        job.monitor.warn(
            f"Another tenant also writes {shared[0].name}{more}, so each overwrites the other's rows. Give "
            "this step its own `schema`, and check that the project's `generate_schema_name` uses it."
        )


def _conclude(
    spec: DbtSpec,
    reports: list[Report],
    artifacts: Artifacts,
    exit_code: int,
    mask: Callable[[str], str],
    monitor: Monitor,
) -> Result:
    statuses = Counter(report.status for report in reports)
    if failures := [report for report in reports if report.status == "failed"]:
        skips = f" dbt skipped {statuses['skipped']:,}." if statuses["skipped"] else ""
        raise StepError(failures[0].error_code, summarise(failures, "failed") + skips)
    if exit_code and artifacts.error:
        raise StepError("dbt_failed", f"dbt failed{cite(shorten(mask(artifacts.error)))}.")
    if exit_code:
        raise program.explain_exit("dbt", exit_code)
    problems = " ".join(artifacts.problems)
    if statuses["cancelled"] or not (artifacts.has_results or reports):
        raise StepError(
            "dbt_no_results", f"{problems} What it did is unknown. Its output is in the log.".strip()
        )
    if all(report.kind == "hook" for report in reports):
        chosen = f" for {' '.join(spec.select)}" if spec.select else ""
        message = f"dbt {spec.command} found nothing to run{chosen}. Check `select`, `exclude` and `command`."
        raise StepError("dbt_nothing_selected", message)
    if warned := [report for report in reports if report.status == "warning"]:
        monitor.warn(summarise(warned, "warned"))
    if unmatched := [word for word in " ".join(spec.select).split() if word in artifacts.unmatched]:
        monitor.warn(f"Nothing in the project matches {', '.join(unmatched)}.")
    if problems:
        monitor.warn(f"{problems} Its nodes and tables may be incomplete here.")
    outputs = {
        "succeeded": statuses["success"],
        "warned": statuses["warning"],
        "rows": sum(report.rows or 0 for report in reports),
    }
    return Result(outputs)
