"""Runs a node's step in the engine. Step modules are imported late, since only workers need their drivers."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from django.conf import settings

from apps.cdc.services import release_for_reset
from apps.connections.endpoints import find_access, load_endpoints
from apps.connections.mask_keys import load_mask_key
from apps.engine.columns import Reject
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.durations import to_seconds
from apps.engine.definition.flow import MAX_ITERATIONS
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.outline import selects_by_date
from apps.engine.definition.placeholders import fill, fill_spec, find_formulas
from apps.engine.definition.replicate import ITEM, ReplicateSpec
from apps.engine.definition.reset import ResetSpec
from apps.engine.endpoints import scrub
from apps.engine.errors import StepError
from apps.engine.job import Job, Reload, Table, TargetSession, UndoRetention, Window
from apps.engine.monitor import Monitor
from apps.execution.orchestration import loops
from apps.execution.orchestration.create_nodes import make_node
from apps.execution.orchestration.finish import Outcome, succeed
from apps.execution.orchestration.replicas import Listing
from apps.execution.orchestration.variables import gather_bound_values, gather_variables, name_stream
from apps.execution.triggers.webhook import open_endpoints
from apps.execution.worker.change_choices import add_choices
from apps.execution.worker.dbt_claims import claim_models, find_shared_tables
from apps.execution.worker.file_wait import look_for_files
from apps.execution.worker.heartbeat import PROBE_TIMEOUT, Heartbeat
from apps.execution.worker.openlineage import make_reporting_environment
from apps.execution.worker.postponed_tables import fail_if_postponed
from apps.execution.worker.recovery import settle_earlier_claims
from apps.execution.worker.reports import record_reports
from apps.execution.worker.table_loaders import find_loaders
from apps.nodes.models import Kind, Node, RejectPart
from apps.nodes.rejects import RejectWriter, read_rejects
from apps.runs.models import Scope
from apps.runs.status import Status
from apps.verification.models import DIFFERENCES
from apps.verification.records import identify_part

# What a formula may use that differs between a load and the run that verifies it.
_VARIES = re.compile(r"\brun\W+(id|date)\b|\bsteps\b")


def run_step(node: Node, heartbeat: Heartbeat, take_locks: Callable[[list[Table]], None]) -> Outcome:
    monitor, kind = heartbeat.monitor, load_step_kinds()["copy" if node.kind == Kind.VERIFY else node.kind]
    runner = import_module("apps.engine.steps.verify" if node.kind == Kind.VERIFY else kind.module)
    heartbeat.allow(node.spec.timeout)
    rejecter = _find_rejecter(node)
    origin = _find_origin(node)
    variables = gather_variables(origin)
    action = node.spec.action
    assert action is not None
    if not kind.system:
        action = fill_spec(action, variables, in_url=kind.escapes_urls)
    if isinstance(action, ReplicateSpec):
        if refusal := variables[ITEM].get("refusal"):
            raise StepError("table_refused", refusal)
        fail_if_postponed(variables[ITEM])
        action = action.make_copy(variables[ITEM])
    action = add_choices(action, origin, variables)
    access = find_access(node.tenant_id)
    with open_endpoints(node.run, action, access) as endpoints, TargetSession() as session:
        heartbeat.endpoints = endpoints
        job = make_job(
            node,
            heartbeat,
            stream=name_stream(origin),
            window=_find_window(node, action),
            target_session=session,
            programs=settings.TOWPATH_PROGRAMS.offer_to(node.run.tenant.slug),
        )
        if not (rejecter or node.doubted_claims):
            look_for_files(node, action, job)
        tables = runner.find_tables(action, job) if hasattr(runner, "find_tables") else []
        take_locks(tables)
        target = node.target_connection
        disconnect = partial(_disconnect, session, monitor)
        if target and (earlier := settle_earlier_claims(node, endpoints[target], tables, disconnect)):
            monitor.log("An earlier attempt had committed after all, so nothing was written again.")
            return earlier
        keeper = RejectWriter(node, keep_rows=getattr(action, "diagnostics", True))
        job = replace(
            equip_load(node, job, action),
            parameters=(node.run.parameters if rejecter else {}) | gather_bound_values(origin, variables),
            find_loaders=partial(find_loaders, node, tables),
            claim_models=partial(claim_models, node),
            find_shared_tables=partial(find_shared_tables, node),
            keep_rejects=keeper.add,
            keep_reports=partial(record_reports, node, monitor),
            prepare_commit=keeper.save,
            reload=_make_reload(rejecter) if rejecter else None,
            access=access,
            reporting=make_reporting_environment(node),
            is_repair=repairs(node),
            varying_constants=list_varying_constants(node.spec.action, action),
        )
        try:
            with session:  # Closing it rolls back, which must not wait for the rejected rows to be saved.
                result = runner.run(action, job)
        except StepError:
            with suppress(StepError):  # the step's own error matters more
                keeper.save()
            raise
    if isinstance(action, ResetSpec) and not action.table:
        for warning in release_for_reset(node.workflow):
            monitor.warn(warning)
    if isinstance(action, CopySpec) and (found := result.outputs.get("verification")):
        found |= identify_part(action, tables[0], job.stream)
        counts = ", ".join(f"{found[name]:,} {name}" for name in DIFFERENCES if found[name])
        return succeed(monitor.counts, [f"Rows differ from the source: {counts}."] if counts else [], result)
    return succeed(monitor.counts, [scrub(text, endpoints) for text in monitor.warnings], result)


def equip_load(node: Node, job: Job, action: object) -> Job:
    """Return the job with the settings that are the same for all that the node loads."""
    needs_mask_key = isinstance(action, CopySpec | ReplicateSpec) and action.needs_mask_key
    return replace(
        job,
        for_date=_find_date(node),
        keeping=_find_keeping(node),
        is_test_run=node.run.scope == Scope.TEST,
        mask_key=load_mask_key(node.tenant_id) if needs_mask_key else b"",
        may_be_idle=node.definition.compares,
    )


def repairs(node: Node) -> bool:
    """Return whether the node must compare all rows. That is how a replica loads rejected rows again."""
    return node.run.scope == Scope.REPAIR or (node.run.scope == Scope.RELOAD and node.is_replicate)


def list_items(node: Node, heartbeat: Heartbeat) -> Listing:
    """List the items of a loop over a query's rows, or over files."""
    from apps.engine.steps.items import list_files, list_query

    loop, variables = loops.get_loop(node), gather_variables(node)
    assert loop.connection is not None
    heartbeat.allow(node.spec.timeout)
    heartbeat.endpoints = load_endpoints(node.tenant_id, [loop.connection])
    bound = gather_bound_values(node, variables, with_own=False)
    job = make_job(node, heartbeat, stream=name_stream(node), parameters=bound)
    endpoint = heartbeat.endpoints[loop.connection]
    items: list[Any]
    if loop.query:
        items = list_query(endpoint, loop.query, job, MAX_ITERATIONS)
    else:
        items = list_files(endpoint, fill({"path": loop.path}, variables)["path"], job, MAX_ITERATIONS)
    loops.check_items(node, items)
    return Listing(items)


def probe_for_work(probe: Node, heartbeat: Heartbeat) -> Outcome:
    """Ask each copy whether it has anything new. An error counts as work: the step will then report it."""
    from apps.engine.steps.copy import has_work

    for step, copy in probe.run.definition.copies.items():
        node = make_node(probe.run, None, step, "copy", probe.queued_at)
        heartbeat.allow(min(node.spec.timeout, PROBE_TIMEOUT, key=to_seconds))
        variables = gather_variables(node)
        copy = add_choices(fill_spec(copy, variables), node, variables)
        with open_endpoints(probe.run, copy, find_access(probe.tenant_id)) as heartbeat.endpoints:
            bound = gather_bound_values(node, variables)
            job = make_job(
                probe, heartbeat, stream=name_stream(node), parameters=bound, for_date=_find_date(node)
            )
            if copy.source.waits or has_work(copy, job):
                return Outcome(Status.SUCCESS)
    return Outcome(Status.NO_WORK)


def _disconnect(session: TargetSession, monitor: Monitor) -> None:
    session.close()
    if monitor.pool:
        monitor.pool.close()


def make_job(node: Node, heartbeat: Heartbeat, **extras: Any) -> Job:
    assert node.claim is not None
    return Job(heartbeat.endpoints, node.claim, heartbeat.monitor, run_id=node.run_id, **extras)


def list_varying_constants(written: object, filled: object) -> list[str]:
    """Return the constants of a copy that vary. `written` is its step's action, with the placeholders."""
    if isinstance(written, ReplicateSpec) and isinstance(filled, CopySpec) and filled.replica:
        written = written.tables.get(filled.replica.options)
    constants = written.constants if isinstance(written, ShapeOptions) else {}
    return [name for name, value in constants.items() if any(map(_VARIES.search, find_formulas(value)))]


def _find_date(node: Node) -> str:
    return str(node.for_date) if selects_by_date(node.spec) else ""


def _find_window(node: Node, action: object) -> Window | None:
    is_ranged = node.run.window and isinstance(action, CopySpec) and action.takes_range
    return Window(**node.run.window) if is_ranged else None


def _find_keeping(node: Node) -> UndoRetention | None:
    """Return the workflow's undo setting. A run does not undo a nested workflow's loads."""
    runs = 0 if node.is_nested else node.run.undo_runs
    return UndoRetention(node.workflow.stream_prefix, runs) if runs else None


def _find_rejecter(node: Node) -> Node | None:
    """Return the node whose rejected rows this one loads."""
    if node.run.reloads is None or node.is_table:  # A replica reads them from its source again.
        return None
    if rejecter := Node.objects.filter(pk=node.run.reloads).first():
        return rejecter
    raise StepError("rejects_gone", "The run that rejected these rows has been deleted.")


def _find_origin(node: Node) -> Node:
    """Return the node that first read the rejected rows. A reload uses its loop item and other values."""
    while rejecter := _find_rejecter(node):
        node = rejecter
    return node


def _make_reload(rejecter: Node) -> Reload:
    assert rejecter.claim is not None
    # Listed now, since the engine may read them on a thread that has no database connection.
    return Reload(rejecter.claim, partial(_read_rows, list(rejecter.reject_parts.all())))


def _read_rows(parts: list[RejectPart]) -> Iterator[Reject]:
    return (reject for _, reject in read_rejects(parts))
