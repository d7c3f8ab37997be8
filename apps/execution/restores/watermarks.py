"""Refresh the portal's copy of the watermarks from the targets' ledgers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from apps.connections.endpoints import load_endpoints
from apps.core.db.locks import (
    lock_tenant,
)
from apps.engine.connectors import connect
from apps.engine.errors import StepError
from apps.engine.job import Mark
from apps.engine.ledger import Ledger
from apps.workflows.models import Workflow
from apps.workflows.streams import filter_watermarks, name_in_ledger
from apps.workflows.validity import get_valid_definition
from apps.workflows.watermarks import store_watermarks


def refresh_watermarks() -> Iterator[str]:
    """Refresh every watermark, and yield a message for each target that could not be read.

    No load reads the copy, but people do, and so does the check on a step's rename.
    """
    readers: defaultdict[tuple[int, str], list[tuple[Workflow, str]]] = defaultdict(list)
    for workflow in Workflow.objects.select_related("version", "tenant"):
        if definition := get_valid_definition(workflow):
            for step in definition.steps_with_watermarks:
                readers[workflow.tenant_id, definition.loads[step].target.connection].append((workflow, step))
    for (tenant_id, name), steps in readers.items():
        try:
            with connect(load_endpoints(tenant_id, [name])[name]) as target:
                target.set_read_only()
                ledger = target.open_ledger()
                for workflow, step in steps:
                    _refresh_step(ledger, workflow, step)
        except StepError as error:
            yield (
                f"{steps[0][0].tenant.slug}/{name} could not be read ({error.code}). Its loads go on from "
                "the right place, but the portal shows older watermarks until they do."
            )


def _refresh_step(ledger: Ledger, workflow: Workflow, step: str) -> None:
    copies = filter_watermarks(workflow, step).values_list("pk", "value", "moved_at")
    before, marks = list(copies.all()), list(_read_marks(ledger, workflow, step))
    with lock_tenant(workflow.tenant_id) as now:
        if list(copies.all()) != before:
            return  # A load has just reported newer ones.
        store_watermarks(workflow, marks, now)
        for pk, value, moved_at in before:
            workflow.watermarks.filter(pk=pk, value=value).update(moved_at=moved_at)


def _read_marks(ledger: Ledger, workflow: Workflow, step: str) -> Iterator[Mark]:
    start = workflow.stream_prefix + name_in_ledger(workflow.version, step)
    states: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for name in ledger.list_streams(start):
        if name.removeprefix(start).startswith((" > ", "[")) and (latest := ledger.read_latest(name)):
            state = latest.state or {}
            states[state.get("step") or name.rpartition(" > ")[0]].append(state)
    for stream, found in states.items():
        # A step that has changed its target has left a stream behind.
        state = max(found, key=lambda one: one.get("epoch", 0))
        yield Mark(stream, state.get("target", ""), 0, state.get("column", ""), None, state.get("watermark"))
