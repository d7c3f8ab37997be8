"""Lists the tables of a replicate step. The engine is imported late, since only workers need its drivers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from apps.cdc.register import explain_release, register_log
from apps.connections.endpoints import load_endpoints
from apps.engine.definition.placeholders import dump, fill_spec, find_formulas
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.execution.orchestration import loops
from apps.execution.orchestration.replicas import Listing
from apps.execution.orchestration.variables import gather_bound_values, gather_variables, name_stream
from apps.execution.orchestration.verify_runs import is_chosen
from apps.execution.worker import jobs, table_lists
from apps.execution.worker.heartbeat import Heartbeat
from apps.execution.worker.postponed_tables import postpone_failed
from apps.nodes.models import LISTING, Node
from apps.runs.models import DRY_SCOPES

Item = dict[str, Any]


def make_step_job(node: Node, heartbeat: Heartbeat) -> tuple[ReplicateSpec, Job]:
    """Return the filled-in step, and the job of its listing or of its log node."""
    assert node.spec.replicate
    variables = gather_variables(node)
    heartbeat.allow(node.spec.timeout)
    heartbeat.endpoints = load_endpoints(node.tenant_id, node.spec.replicate.connections)
    spec = fill_spec(node.spec.replicate, variables)
    bound = gather_bound_values(node, variables, with_own=node.is_log)
    job = jobs.make_job(node, heartbeat, stream=name_stream(node), parameters=bound)
    if not _follows_log(node, spec):
        heartbeat.monitor.pool = None  # Connecting once more matters only to runs as short as a log's.
        return spec, job
    job = replace(
        job,
        is_stream=node.run.is_poll,
        list_varying=partial(jobs.list_varying_constants, node.spec.replicate),
        register_log=partial(register_log, node, job),
        explain_release=partial(explain_release, node.workflow, job.stream),
    )
    return spec, jobs.equip_load(node, job, spec) if node.is_log else job


def list_tables(loop: Node, heartbeat: Heartbeat) -> Listing:
    """List the step's tables, and say which of them need a node of their own."""
    from apps.engine.cdc.joining import plan_items

    spec, job = make_step_job(loop, heartbeat)
    items = _list_all(loop, spec, job)
    loops.check_items(loop, items)
    is_changed = table_lists.store_listing(loop, items)
    if not _follows_log(loop, spec):
        return Listing([item for item in items if is_wanted(loop, item)])
    warned = len(job.monitor.warnings)
    *alone, last = plan_items(spec, items, job)
    if not (is_changed or any("log" in item for item in alone)):
        del job.monitor.warnings[:warned]  # They stay in the log. Otherwise every run would end as Warning.
    own = {item["table"] for item in alone}
    logged = {item["table"]: item for item in items if item["table"] not in own}
    alone = postpone_failed(loop, [item for item in alone if is_wanted(loop, item)])
    if loop.run.only_tables and not any(is_wanted(loop, item) for item in last["tables"]):
        return Listing(alone)
    if is_changed:
        table_lists.renew_uses(loop, spec, [item for item in logged.values() if not item.get("gone")], job)
    return Listing(alone, logged, table_lists.digest(items))


def recall_tables(log: Node, spec: ReplicateSpec, job: Job) -> list[Item]:
    """Return the tables that a log node's loop has listed. They are stored once, and not in each run."""
    items = table_lists.read_listing(log)
    if table_lists.digest(items) == log.context[LISTING]["digest"]:
        return items
    # Another run has listed other tables since, or this one has an earlier version.
    items = _list_all(log, spec, job)
    job.monitor.warnings.clear()  # The loop has them.
    return items


def is_wanted(node: Node, item: Mapping[str, Any]) -> bool:
    return not node.run.only_tables or is_chosen(item["target"], node.run.only_tables)


def _follows_log(node: Node, spec: ReplicateSpec) -> bool:
    return spec.follows_log and node.run.scope not in DRY_SCOPES


def _list_all(node: Node, spec: ReplicateSpec, job: Job) -> list[Item]:
    """Return the step's tables, having checked their names against other steps that load the target."""
    from apps.engine.replicate import tables

    variables, others, endpoints = gather_variables(node), dict[str, ReplicateSpec](), dict(job.endpoints)
    for name, step in node.definition.steps_by_id.items():
        if name == node.step or not step.replicate:
            continue
        # In another loop, a placeholder may mean something else. The first load's guard covers such a step.
        if node.definition.outline.places[name].items and find_formulas(dump(step.replicate)):
            continue
        with suppress(StepError):  # The other step will report it.
            endpoints |= load_endpoints(node.tenant_id, step.replicate.connections - endpoints.keys())
            others[name] = fill_spec(step.replicate, variables)
    items = tables.list_tables(spec, replace(job, endpoints=endpoints), others)
    _unmark_listed(node, job.stream, items)
    table_lists.refuse_contested(node, items)
    return items


def _unmark_listed(node: Node, stream: str, items: list[Item]) -> None:
    """Count no table as new that the first load listed, and then failed on or never reached."""
    if not any("new" in item for item in items):
        return
    lists = node.workflow.table_lists.filter(stream=stream.removeprefix(node.workflow.stream_prefix))
    known = {item["table"] for found in lists for item in found.items if "new" not in item}
    for item in items:
        if item["table"] in known:
            item.pop("new", None)
