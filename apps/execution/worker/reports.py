"""Records what a step's program says it did as nodes under the step, which have ended already.

Like jobs that come through OpenLineage, they are never current: the planner and Restart know only the step.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from apps.core.db.locks import lock_run
from apps.core.db.prepared import store
from apps.engine.job import Report
from apps.engine.limits import make_storable
from apps.execution.models import TableLoad
from apps.execution.orchestration.create_nodes import make_node
from apps.execution.worker.claims import reload_held
from apps.nodes.logs import write_each
from apps.nodes.models import Kind, Node
from apps.runs.status import Status
from apps.workflows.watermarks import record_table_uses

MAX_NEEDS = 20
MAX_STEP_LENGTH = 300


def record_reports(step: Node, start: int, reports: Sequence[Report]) -> None:
    """Record one batch. `start` is how many of the step's reports came before it."""
    with lock_run(step.tenant_id, step.run_id) as now:
        step = reload_held(step)
        if step.children.filter(run=step.run_id, iteration=start + 1).exists():
            return  # An earlier try did commit.
        nodes = [_make_node(step, report, place, now) for place, report in enumerate(reports, start + 1)]
        Node.objects.bulk_create(nodes)
        store(step, has_reports=True, is_counted=False)
        pairs = list(zip(nodes, reports, strict=True))
        written = [(node, report.table) for node, report in pairs if report.table]
        if step.version:
            record_table_uses(step.version, [table for _, table in written], now)
        TableLoad.objects.bulk_create(TableLoad(node=node, identity=table.digest) for node, table in written)
        write_each(step, [(node, report.message) for node, report in pairs])


def _make_node(step: Node, report: Report, place: int, now: datetime) -> Node:
    name = make_storable(report.name).replace("/", "∕")[:MAX_STEP_LENGTH]
    node = make_node(step.run, step, name, Kind.EXTERNAL, report.started_at or step.started_at or now)
    node.version, node.is_current, node.worker = None, False, step.worker
    node.iteration, node.label = place, make_storable(report.kind)
    node.context = {"needs": [*map(make_storable, report.needs[:MAX_NEEDS])]}
    node.status, node.finished_at = Status(report.status), report.finished_at or now
    if report.started_at and node.status != Status.SKIPPED:
        node.started_at = report.started_at
        node.duration = max(node.finished_at - report.started_at, timedelta())
    node.is_counted, node.received, node.loaded = report.rows is not None, report.rows or 0, report.rows or 0
    message = make_storable(report.message)
    if node.status == Status.FAILED:
        node.error_code, node.error, node.trace = report.error_code, message, make_storable(report.detail)
    elif node.status == Status.SKIPPED:
        node.skip_reason = message
    elif node.status != Status.SUCCESS:
        node.warning = message
    elif report.table:
        node.new_data_at = now
    return node
