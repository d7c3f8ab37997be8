"""Runs the node that applies a source's log to the tables of a replicate step."""

from collections.abc import Callable
from dataclasses import replace

from apps.connections.endpoints import load_endpoints
from apps.connections.mask_keys import load_mask_key
from apps.engine.definition.placeholders import fill_spec
from apps.engine.definition.replicate import ITEM
from apps.engine.endpoints import scrub
from apps.engine.job import Table
from apps.execution.orchestration.finish import Outcome, succeed
from apps.execution.orchestration.variables import gather_bound_values, gather_variables, name_stream
from apps.execution.worker import jobs
from apps.execution.worker.heartbeat import Heartbeat
from apps.nodes.models import Node
from apps.nodes.rejects import RejectWriter


def apply_log(node: Node, heartbeat: Heartbeat, take_locks: Callable[[list[Table]], None]) -> Outcome:
    from apps.engine.steps import log

    assert node.spec.replicate and node.parent
    variables, monitor = gather_variables(node), heartbeat.monitor
    spec = fill_spec(node.spec.replicate, variables)
    heartbeat.allow(node.spec.timeout)
    heartbeat.endpoints = load_endpoints(node.tenant_id, spec.connections)
    keeper = RejectWriter(node, keep_rows=False)
    job = replace(
        jobs._make_job(node, heartbeat, stream=name_stream(node.parent)),
        parameters=gather_bound_values(node, variables),
        keep_rejects=keeper.add,
        prepare_commit=keeper.save,
        keeping=jobs._find_keeping(node),
        mask_key=load_mask_key(node.tenant_id) if spec.needs_mask_key else b"",
        may_be_idle=True,
    )
    result = log.run(spec, variables[ITEM]["tables"], job, take_locks)
    return succeed(monitor.counts, [scrub(text, heartbeat.endpoints) for text in monitor.warnings], result)
