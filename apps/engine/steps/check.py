"""Runs a check step."""

from typing import cast

from apps.engine.columns import Reject
from apps.engine.connectors import connect_queried, find_endpoint
from apps.engine.connectors.reader import CursorReader
from apps.engine.definition.check import CheckSpec
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result
from apps.engine.monitor import Activity

SAMPLE_ROWS = 100


def run(spec: CheckSpec, job: Job) -> Result:
    job.monitor.activity = Activity.SQL
    reason = spec.message or "The check's query returned this row."
    found = 0
    sample: list[Reject] = []
    with connect_queried(find_endpoint(job.endpoints, spec.connection), job.monitor) as database:
        reader = database.read(SourceSpec(connection=spec.connection, query=spec.query), job.parameters)
        for batch in cast(CursorReader, reader).scan():
            found += len(batch)
            for row in batch.slice(0, SAMPLE_ROWS - len(sample)).to_pylist():
                sample.append(Reject("check_failed", reason, line=len(sample) + 1, row=row))
    if not found:
        job.monitor.log("The check passed: its query returned no rows.")
        return Result({"rows": 0})
    job.keep_rejects(sample)
    which = f"The first {SAMPLE_ROWS} are" if found > SAMPLE_ROWS else "It is" if found == 1 else "They are"
    message = f"The check found {found:,} {'row' if found == 1 else 'rows'}"
    message += f": {spec.message.rstrip('.')}." if spec.message else " where there should be none."
    message += f" {which} among the run's rejected rows."
    if spec.severity == "fail":
        raise StepError("check_failed", message)
    job.monitor.warn(message)
    job.prepare_commit()
    return Result({"rows": found})
