from collections.abc import Mapping
from datetime import datetime
from typing import Any

from apps.engine.definition.parameters import read_parameters
from apps.execution.advancing import advance
from apps.execution.transitions import lease_from, transition
from apps.nodes.logs import log
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import ACTIVE, ENDED_WELL
from apps.tenants.errors import Invalid, Refused
from apps.workflows.models import Workflow

MAX_BOUND_LENGTH = 200


def start_run(
    *,
    member: Member,
    workflow: Workflow,
    parameters: Mapping[str, object] | None = None,
    foreground: bool = False,
) -> Run:
    """Queue a run of the newest version. With `foreground`, workers leave it to `run_in_foreground`."""
    with transition() as now:
        workflow = reload_for(member, Action.RUN, workflow)
        values = check_parameters(workflow, parameters)
        Workflow.objects.filter(pk=workflow.pk).update(checked_at=now)
        is_probing = _may_be_idle(workflow, values)
        return launch(member, workflow, now, foreground=foreground, parameters=values, is_probing=is_probing)


def start_range(
    *,
    member: Member,
    workflow: Workflow,
    start: str | None,
    end: str | None,
    parameters: Mapping[str, object] | None = None,
    foreground: bool = False,
) -> Run:
    """Queue a run over a window of cursor values, from `start` up to but not including `end`."""
    window = {"start": (start or "").strip() or None, "end": (end or "").strip() or None}
    with transition() as now:
        workflow = reload_for(member, Action.RESET, workflow)
        member.require(Action.RUN, workflow)
        if reason := explain_no_range(workflow):
            raise Refused(reason)
        if not any(window.values()):
            raise Invalid("Give the range a start, an end, or both.")
        if any(
            bound and (len(bound) > MAX_BOUND_LENGTH or not bound.isprintable()) for bound in window.values()
        ):
            raise Invalid("Each end of the range must be one date, time, number or row version.")
        values = check_parameters(workflow, parameters)
        return launch(member, workflow, now, foreground=foreground, parameters=values, window=window)


def explain_no_range(workflow: Workflow) -> str:
    """Why Set Range cannot be used, or nothing if it can."""
    copies = workflow.definition.copies
    if not any(copy.takes_range for copy in copies.values()):
        return "No step of this workflow reads by a date, number or row version, so it has no range to set."
    if replacing := [step for step, copy in copies.items() if copy.target.mode == "replace"]:
        return f"The step {replacing[0]} replaces its target, so this workflow cannot run over a range."
    return ""


def reload_for(member: Member, action: str, workflow: Workflow) -> Workflow:
    """The workflow as it is now, if the member may take the action on it."""
    member.require(action, workflow)
    return Workflow.objects.select_related("version").get(pk=workflow.pk)


def check_parameters(workflow: Workflow, given: Mapping[str, object] | None) -> dict[str, Any]:
    try:
        return read_parameters(workflow.definition.parameters, given or {})
    except ValueError as error:
        raise Invalid(str(error)) from None


def launch(member: Member, workflow: Workflow, now: datetime, *, foreground: bool, **fields: Any) -> Run:
    """Create a run and queue its first steps. Call it inside a transition, having checked the permission."""
    run = Run.objects.create(
        tenant=member.tenant,
        workflow=workflow,
        version=workflow.version,
        type_id=workflow.type_id,
        trigger=member.channel,
        starter_id=member.user_id,
        started_by=str(member),
        queued_at=now,
        attended_until=lease_from(now) if foreground else None,
        follows=workflow.runs.filter(status__in=ACTIVE, scope=Scope.RESET).first(),
        **fields,
    )
    audit.record(member, "run.start", run, **({"what": run.purpose} if run.purpose else {}))
    log(run.pk, None, f"{member} started {workflow} {workflow.version}. {run.purpose}".strip())
    if run.follows:
        log(run.pk, None, f"It starts when the reset, run {run.follows_id}, has ended.")
    advance(run, now)
    return run


def _may_be_idle(workflow: Workflow, parameters: dict[str, Any]) -> bool:
    """Whether only new rows could give this run anything to do."""
    copies = workflow.definition.copies.values()
    if not copies or not all(copy.incremental for copy in copies):
        return False
    last = workflow.runs.history().filter(scope__in=[Scope.WORKFLOW, Scope.RESET]).first()
    return (
        last is not None
        and last.status in ENDED_WELL
        and (last.scope, last.version_id, last.parameters)
        == (Scope.WORKFLOW, workflow.version_id, parameters)
    )
