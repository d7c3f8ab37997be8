"""Sets a copy's watermark by hand."""

from apps.engine import ledger
from apps.engine.connectors import connect, find_endpoint
from apps.engine.definition.reset import WatermarkSpec
from apps.engine.errors import StepError
from apps.engine.incremental.rows import set_by_hand
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job, Result, Table
from apps.engine.steps import copy


def find_tables(spec: WatermarkSpec, job: Job) -> list[Table]:
    return copy.find_tables(spec.copy_, job)


def run(spec: WatermarkSpec, job: Job) -> Result:
    if not spec.copy_.takes_range:
        raise StepError("no_cursor", "This step follows no column, so it has no watermark to set.")
    with (
        job.share_target(copy.connect_target(spec.copy_, job)) as target,
        connect(find_endpoint(job.endpoints, spec.copy_.source.connection), job.monitor) as source,
        ledger.writing(target, job) as entry,
    ):
        stream = Stream(target, entry.ledger, spec.copy_, spec.stream)
        state = set_by_hand(source, spec.copy_, job, stream.state, stream.parts, spec.value, spec.time_zone)
        # A source in the target's own file would hold up the commit.
        source.close()
        stream.advance(entry, state)
        entry.notes["write"] = "watermark"
    job.monitor.log(f"The watermark of {stream.destination} is now {state['watermark']}.")
    return entry.result
