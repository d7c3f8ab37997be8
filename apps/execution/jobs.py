"""Handing a node's step to the engine."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from apps.connections.endpoints import load_endpoints
from apps.engine.columns import Reject
from apps.engine.endpoints import scrub
from apps.engine.errors import StepError
from apps.engine.job import Job, Reload, Table, Window
from apps.execution.ending import Outcome, succeed
from apps.execution.heartbeat import Heartbeat
from apps.execution.settling import settle_earlier_claims
from apps.nodes.models import Node
from apps.nodes.rejects import RejectKeeper, read_rejects
from apps.runs.status import Status


def run_step(node: Node, heartbeat: Heartbeat, take_locks: Callable[[list[Table]], None]) -> Outcome:
    action, monitor = node.spec.action, heartbeat.monitor
    kind = _import_kind(node.kind)
    endpoints = heartbeat.endpoints = load_endpoints(node.tenant_id, action.connections)
    take_locks(kind.find_tables(action, endpoints))
    if action.target_connection:
        settle_earlier_claims(node, endpoints[action.target_connection])
    keeper = RejectKeeper(node, keep_rows=getattr(action, "diagnostics", True))
    job = _make_job(
        node,
        heartbeat,
        node.step,
        keep_rejects=keeper.add,
        prepare_commit=keeper.save,
        reload=_find_reload(node),
    )
    try:
        result = kind.run(action, job)
    except StepError:
        with suppress(StepError):  # the step's own error matters more
            keeper.save()
        raise
    return succeed(monitor.counts, [scrub(text, endpoints) for text in monitor.warnings], result)


def probe_for_work(node: Node, heartbeat: Heartbeat) -> Outcome:
    """Ask each copy whether it has anything new. An error counts as work: the step will then report it."""
    for step, copy in node.run.definition.copies.items():
        heartbeat.endpoints = load_endpoints(node.tenant_id, copy.connections)
        if _import_kind("copy").has_work(copy, _make_job(node, heartbeat, step)):
            return Outcome(Status.SUCCESS)
    return Outcome(Status.NO_WORK)


def _import_kind(kind: str) -> Any:
    # Late, because the drivers are slow to load and only workers need them.
    return import_module(f"apps.engine.steps.{kind}")


def _make_job(node: Node, heartbeat: Heartbeat, step: str, **extras: Any) -> Job:
    assert node.claim is not None
    run = node.run
    copy = run.definition.copies.get(step)
    return Job(
        heartbeat.endpoints,
        node.claim,
        heartbeat.monitor,
        stream=run.workflow.stream_prefix + step,
        run_id=run.pk,
        parameters=run.parameters,
        window=Window(**run.window) if run.window and copy and copy.takes_range else None,
        **extras,
    )


def _find_reload(node: Node) -> Reload | None:
    if node.run.reloads is None:
        return None
    earlier = Node.objects.filter(pk=node.run.reloads).first()
    if earlier is None or earlier.claim is None:
        raise StepError("rejects_gone", "The run that rejected these rows has been deleted.")
    # Listed now, since the engine may read them on a thread that has no database connection.
    return Reload(earlier.claim, partial(_read_rows, list(earlier.reject_parts.all())))


def _read_rows(parts: list[Any]) -> Iterator[Reject]:
    return (reject for _, reject in read_rejects(parts))
