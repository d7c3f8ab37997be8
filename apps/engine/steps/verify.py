"""Compares a copy's target with its source, and writes nothing."""

from dataclasses import replace

from apps.engine.compare.differences import Differences
from apps.engine.compare.report import Report
from apps.engine.compare.target_rows import begin_comparing
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.database import Database
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job, Result, Table
from apps.engine.load.plan import make_plan
from apps.engine.monitor import Activity
from apps.engine.transform.reader import TransformedReader


def find_tables(spec: CopySpec, job: Job) -> list[Table]:
    """Return the table to lock, so that no load of it commits while it is compared."""
    with _connect_target(spec, job) as target:
        return [target.identify(spec.target.table or "")]


def _connect_target(spec: CopySpec, job: Job) -> Database:
    if reason := spec.explain_unverifiable():
        raise StepError("cannot_verify", f"This copy cannot be verified. {reason}")
    target = connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor)
    target.set_read_only()
    return target


def run(spec: CopySpec, job: Job) -> Result:
    job.monitor.activity = Activity.EXTRACTING
    spec = spec.with_scope_columns()
    spec = spec.model_copy(update={"target": spec.target.model_copy(update={"new_columns": "report"})})
    with (
        _connect_target(spec, job) as target,
        connect(find_endpoint(job.endpoints, spec.source.connection), job.monitor) as source,
    ):
        begin_comparing(target)
        stream = Stream(target, target.open_ledger(), spec, job.stream)
        reader = TransformedReader(source.read(spec.source, job.parameters), spec, job)
        report = Report(stream.destination, spec.source.label)
        if not stream.has_table:
            reader.select(dict.fromkeys(reader.names))
            report.rows = report.missing = sum(len(batch.data) for batch in reader.batches())
            return Result({"verification": report.to_output()})
        plan = make_plan(reader, target, spec, stream.fed, stream.history)
        assert plan
        with Differences(target, plan, for_report=True) as found:
            found.compare(reader)
            report = replace(report, rows=found.source_rows, missing=found.missing, extra=found.extra)
            report.different = found.different
    return Result({"verification": report.to_output()})
