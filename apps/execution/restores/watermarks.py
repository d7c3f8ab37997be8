"""Refresh the portal's copy of the watermarks from the targets' ledgers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from apps.cdc.review import digest
from apps.connections.calls import Call
from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant
from apps.engine.errors import StepError
from apps.engine.job import Mark
from apps.engine.worker import handlers
from apps.engine.worker.answers import Watermark
from apps.engine.worker.requests import MALFORMED, Reply, read_answer
from apps.execution.restores.lookups import look_up
from apps.workflows.models import Workflow
from apps.workflows.streams import filter_watermarks, name_in_ledger
from apps.workflows.validity import get_valid_definition
from apps.workflows.watermarks import store_watermarks


def refresh_watermarks() -> Iterator[str]:
    """Refresh every watermark, and yield a message for each target that could not be read yet.

    No load reads the copy, but people do, and so does the check on a step's rename.
    """
    readers: defaultdict[tuple[int, str, str], list[tuple[Workflow, str]]] = defaultdict(list)
    for workflow in Workflow.objects.select_related("version", "tenant"):
        if definition := get_valid_definition(workflow):
            for step in definition.steps_with_watermarks:
                name = definition.loads[step].target.connection
                readers[workflow.tenant_id, name, workflow.agent].append((workflow, step))
    for (tenant_id, name, agent), steps in readers.items():
        place = f"{steps[0][0].tenant.slug}/{name}"
        if (connection := Connection.objects.filter(tenant=tenant_id, name=name).first()) is None:
            yield _explain_unread(place, "connection_missing")
            continue
        context = {
            "place": place,
            "steps": [[one.pk, step, _digest_copies(one, step)] for one, step in steps],
        }
        streams = [_name_stream(workflow, step) for workflow, step in steps]
        call = Call(connection, handlers.read_watermarks, {"steps": streams}, context=context)
        yield from look_up(call, agent, store_refreshed, "watermarks")


def store_refreshed(reply: Reply, place: str, steps: list[list[Any]]) -> Iterator[str]:
    try:
        found = read_answer(handlers.read_watermarks, reply)
        if len(found) != len(steps):
            raise StepError("malformed_answer", MALFORMED)
    except StepError as error:
        yield _explain_unread(place, error.code)
        return
    for (pk, step, before), marks in zip(steps, found, strict=True):
        if workflow := Workflow.objects.select_related("version").filter(pk=pk).first():
            _refresh_step(workflow, step, before, marks)


def _refresh_step(workflow: Workflow, step: str, before: str, found: list[Watermark]) -> None:
    stream = _name_stream(workflow, step)
    own = [one for one in found if one["stream"].partition("[")[0] == stream]
    marks = [Mark(one["stream"], one["target"], 0, one["column"], None, one["value"]) for one in own]
    with lock_tenant(workflow.tenant_id) as now:
        if _digest_copies(workflow, step) != before:
            return  # A load has reported newer ones.
        copies = list(filter_watermarks(workflow, step).values_list("pk", "value", "moved_at"))
        store_watermarks(workflow, marks, now)
        for pk, value, moved_at in copies:
            workflow.watermarks.filter(pk=pk, value=value).update(moved_at=moved_at)


def _name_stream(workflow: Workflow, step: str) -> str:
    return workflow.stream_prefix + name_in_ledger(workflow.version, step)


def _digest_copies(workflow: Workflow, step: str) -> str:
    copies = filter_watermarks(workflow, step).order_by("pk").values_list("pk", "value", "moved_at")
    return digest(workflow.version_id, [(pk, value, moved_at.timestamp()) for pk, value, moved_at in copies])


def _explain_unread(place: str, code: str) -> str:
    return (
        f"{place} could not be read ({code}). Its loads go on from the right place, but the portal shows "
        "older watermarks until they do."
    )
