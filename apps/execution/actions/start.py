"""Start a run. The other actions that queue a run share `launch` and the checks here."""

from collections.abc import Container, Mapping, Sequence
from datetime import date, datetime
from itertools import takewhile
from typing import Any

from django.db.models import QuerySet

from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.db.prepared import prepared, store
from apps.core.errors import Invalid, Refused
from apps.engine.definition.base import suggest
from apps.engine.definition.parameters import read_parameters
from apps.engine.definition.workflow import Definition
from apps.execution.actions.delete import erase_idle_runs
from apps.execution.backfills.overlap import explain_day_taken, find_day_ahead
from apps.execution.orchestration import freshness
from apps.execution.orchestration.advance import advance
from apps.execution.orchestration.no_work import can_probe
from apps.execution.orchestration.same_work import make_work_key, uses_date
from apps.execution.outbox import publish_end
from apps.execution.worker.claims import lease_from
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel, Member
from apps.runs.models import Run, Scope, Trigger
from apps.runs.status import Status
from apps.workflows.agents import require_agent
from apps.workflows.models import RUNS_ELSEWHERE, Workflow
from apps.workflows.validity import get_valid_definition

MAX_ACTIVE_RUNS = 1_000  # of one workflow
MAX_GENERATIONS = 1_000
LOADING_SCOPES = (Scope.WORKFLOW, Scope.SINGLE_NODE, Scope.RELOAD, Scope.REPAIR)
WRITING_SCOPES = (*LOADING_SCOPES, Scope.RESET, Scope.UNDO)


@retry_on_deadlock
def start_run(
    *,
    member: Member,
    workflow: Workflow,
    parameters: Mapping[str, object] | None = None,
    foreground: bool = False,
    scope: str = Scope.WORKFLOW,
    first_step: str | None = None,
    last_step: str | None = None,
    body_digest: str = "",
    **origin: Any,
) -> Run:
    """Queue a run of the newest version. With `foreground`, workers leave it to `run_in_foreground`.

    `origin` may give the run's `for_date`, `trigger`, `slot`, `payload`, `external_id`, `is_poll`,
    `is_routine` and `backfill`.
    """
    with lock_tenant(member.tenant_id) as now:
        workflow = reload_for(member, Action.RUN, workflow)
        values = check_parameters(workflow, parameters)
        fields = {name: value for name, value in origin.items() if value is not None}
        if scope not in (Scope.WORKFLOW, Scope.SINGLE_NODE, Scope.TEST):
            raise Invalid("The scope is one of workflow, single_node and test.")
        if first_step or last_step or scope == Scope.SINGLE_NODE:
            fields["only_steps"] = choose_steps(workflow.definition, first_step or "", last_step)
            scope = Scope.SINGLE_NODE if scope == Scope.WORKFLOW else scope
        if scope == Scope.WORKFLOW:
            store(workflow, checked_at=now)
            fields["work_key"] = make_work_key(workflow.definition, values, body_digest)
            # Nothing new to load does not mean that the steps have run for a back-fill's date.
            has_work = "payload" in fields or "backfill" in fields
            fields["is_probing"] = not has_work and can_probe(workflow.definition)
            if fields["is_probing"] or workflow.definition.compares:
                erase_idle_runs(workflow, now)
        return launch(member, workflow, now, foreground=foreground, scope=scope, parameters=values, **fields)


def describe_step_origin(parent: Run, workflow: Workflow, day: date) -> dict[str, Any]:
    """Return the options for starting the run that a step of `parent` asks for.

    The permission was checked when the step was saved.
    """
    if parent.generation >= MAX_GENERATIONS:
        raise Refused(f"{MAX_GENERATIONS:,} runs have queued one another in a row, so no more is queued.")
    return {
        "member": make_trusted_member(parent.tenant, Channel.SYSTEM),
        "trigger": Trigger.WORKFLOW,
        "for_date": day,
        "caused_by": parent,
        # A workflow that queues itself runs one at a time, and so stops when it finds no work.
        "follows_id": parent.pk if parent.workflow_id == workflow.pk else None,
        "upstreams": parent.lineage,
        "generation": parent.generation + 1,
        "starter_id": parent.starter_id,
        "started_by": parent.started_by,
    }


def record_skipped_slot(
    workflow: Workflow, slot: datetime, now: datetime, reason: str, code: str = ""
) -> Run:
    """Record a schedule slot as a Skipped run. The caller holds the tenant's lock."""
    run = Run.objects.create(
        tenant=workflow.tenant,
        workflow=workflow,
        version_id=workflow.version_id,
        type_id=workflow.type_id,
        trigger=Trigger.SCHEDULE,
        status=Status.SKIPPED,
        slot=slot,
        for_date=slot.astimezone(workflow.tenant.zone).date(),
        queued_at=now,
        finished_at=now,
        warning=reason,
        error_code=code,
        work_key="",
        is_unresolved=uses_date(workflow.version),
    )
    freshness.record_end(run)
    publish_end(run.pk, run.status)
    return run


def find_active_run(
    workflow: Workflow,
    scopes: Sequence[str] = Scope.values,
    *,
    with_polls: bool = True,
    besides: Container[int] = (),
) -> Run | None:
    """Return an active run of the workflow, or a run that is executing it as a nested workflow."""
    own = [
        pk
        for scope, pk, is_poll in _list_active_runs(workflow.pk)
        if scope in scopes and (with_polls or not is_poll) and pk not in besides
    ]
    nesting = [] if own else _list_nesting_runs(workflow.tenant_id, workflow.pk)
    ids = own or [pk for scope, pk in nesting if scope in scopes and pk not in besides]
    return Run.objects.filter(pk=max(ids)).first() if ids else None


def explain_busy(member: Member, workflow: Workflow) -> str:
    # A stream nearly always has an active poll, so `launch` queues the action behind it.
    if active := find_active_run(workflow, with_polls=False):
        may_stop = Run.objects.restrict(member, Action.STOP).contains(active)
        advice = "Wait for it, or stop it." if may_stop else "Wait for it to end."
        return f"This workflow is still active, in {name_run(member, active)}. {advice}"
    return ""


def name_run(member: Member, run: Run) -> str:
    """Return "run 12" for a message, or "another run" if the member may not see the run."""
    return f"run {run.pk}" if Run.objects.restrict(member).contains(run) else "another run"


def reload_for(member: Member, action: str, workflow: Workflow) -> Workflow:
    """Check the member's permission, and return the workflow freshly read from the database."""
    member.require(action, workflow)
    if workflow.is_external:
        raise Refused(RUNS_ELSEWHERE)
    return _read_workflow(workflow.pk)[0]


def check_parameters(workflow: Workflow, given: Mapping[str, object] | None) -> dict[str, Any]:
    try:
        return read_parameters(workflow.definition.parameters, given or {})
    except ValueError as error:
        raise Invalid(str(error)) from None


def check_startable(workflow: Workflow) -> None:
    workflow.tenant.require_active()
    if workflow.archived_at:
        raise Refused(f"{workflow} is archived. Restore it first.")
    require_agent(workflow.tenant_id, workflow.agent)


def launch(member: Member, workflow: Workflow, now: datetime, *, foreground: bool, **fields: Any) -> Run:
    """Create a run and queue its first steps. The caller has the tenant's lock, and used `reload_for`."""
    check_startable(workflow)
    active = _list_active_runs(workflow.pk)
    if len(active) >= MAX_ACTIVE_RUNS:
        raise Refused(
            f"The workflow already has {MAX_ACTIVE_RUNS:,} active runs. Wait for some, or stop them."
        )
    defaults = {
        "follows_id": _find_run_ahead(workflow, fields.get("scope", Scope.WORKFLOW), active),
        "trigger": member.channel,
        "starter_id": member.user_id,
        "started_by": str(member),
        "for_date": now.astimezone(member.tenant.zone).date(),
    }
    fields = defaults | fields
    if active and fields.get("scope", Scope.WORKFLOW) in LOADING_SCOPES and "backfill" not in fields:
        fields["follows_id"] = _find_place_beside_backfill(workflow, fields)
    run = Run.objects.create(
        tenant=member.tenant,
        workflow=workflow,
        version=workflow.version,
        type_id=workflow.type_id,
        agent=workflow.agent,
        queued_at=now,
        attended_until=lease_from(now) if foreground else None,
        **fields,
    )
    if member.channel != Channel.SYSTEM:  # Scheduled starts would flood the audit trail, which only grows.
        audit.record(member, "run.start", run, **({"what": run.purpose} if run.purpose else {}))
    log(run.pk, None, f"{member} started {workflow} {workflow.version}. {run.purpose}".strip())
    if run.follows:
        log(
            run.pk,
            None,
            "It starts when the run ahead of it, such as a reset or a back-fill's day, has ended.",
        )
    advance(run, now)
    return run


def _find_place_beside_backfill(workflow: Workflow, fields: Mapping[str, Any]) -> int | None:
    """Return the id of the run to wait for, or refuse a second run of a date that a back-fill is loading."""
    parent: Run | None = fields["caused_by"] if fields["trigger"] == Trigger.WORKFLOW else None
    ahead: int | None = fields["follows_id"]
    is_sequel = parent is not None and parent.workflow_id == workflow.pk
    is_whole = "work_key" in fields and not is_sequel
    if is_whole and (reason := explain_day_taken(workflow.pk, fields["for_date"], fields["work_key"])):
        raise Refused(reason)
    if ahead or (parent and parent.backfill_id):
        return ahead
    return find_day_ahead(workflow.tenant_id, workflow.pk)


def _find_run_ahead(workflow: Workflow, scope: str, active: Sequence[tuple[str, int, bool]]) -> int | None:
    """Return the id of the active run that a new run must wait for. A stream's loads go one at a time."""
    has_poll = any(is_poll for _, _, is_poll in active)  # The definition may have changed since it began.
    definition = get_valid_definition(workflow)
    if scope in WRITING_SCOPES and (has_poll or (definition and definition.is_stream)):
        return max((pk for own, pk, _ in active if own in WRITING_SCOPES), default=None)
    return next((pk for own, pk, _ in active if own in (Scope.RESET, Scope.UNDO)), None)


def choose_steps(definition: Definition, first: str, last: str | None) -> list[str]:
    """Return the ids of one step or a range of siblings, with their ancestors and descendants.

    Without `first`, the range begins where the workflow does.
    """
    places = definition.outline.places
    if not (last := last or first):
        raise Invalid("Name the step to run, or the last of those to run.")
    for step in (first or last, last):
        if step not in places:
            raise Invalid(f"The workflow has no step `{step}`. {suggest(step, list(places))}")
    if places[first or last].handles:
        raise Invalid(f"`{first or last}` handles an error, so it cannot run by itself.")
    chain = places[first or last].chain
    if first:
        siblings = list(chain[-1][0].needs)
        if last not in siblings[siblings.index(first) :]:
            raise Invalid(f"A range ends at a step that comes after `{first}`, in the same list of steps.")
        chosen = set(siblings[siblings.index(first) : siblings.index(last) + 1])
    else:
        chosen = {last, *(step for flow, own in chain for step in takewhile(own.__ne__, flow.needs))}
    inside = {step for step, place in places.items() if any(own in chosen for _, own in place.chain)}
    return sorted({step for _, step in chain} | inside)


@prepared
def _read_workflow(pk: int) -> QuerySet[Workflow]:
    return Workflow.objects.select_related("version", "tenant").filter(pk=pk)


@prepared
def _list_active_runs(workflow_id: int) -> QuerySet[Run, tuple[str, int, bool]]:
    return Run.objects.filter(workflow=workflow_id).active().order_by().values_list("scope", "pk", "is_poll")


@prepared
def _list_nesting_runs(tenant_id: int, workflow_id: int) -> QuerySet[Node, tuple[str, int]]:
    calls = Node.objects.filter(
        run__in=Run.objects.active().filter(tenant=tenant_id),
        status__in=(Status.RUNNING, Status.STOPPING),
        callee__workflow=workflow_id,
    )
    return calls.order_by().values_list("run__scope", "run")
