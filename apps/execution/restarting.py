"""Resuming a run that has ended."""

from collections.abc import Container

from django.db.models import QuerySet, TextField, Value
from django.db.models.functions import Concat

from apps.engine.definition.ordering import name_handler
from apps.engine.definition.step import Step
from apps.engine.errors import StepError
from apps.execution import resuming
from apps.execution.advancing import advance
from apps.execution.creating import find_callee
from apps.execution.doubting import explain_doubt
from apps.execution.hints import DEFAULT_AGENT
from apps.execution.models import DoubtedRun, RunChange
from apps.execution.starting import check_parameters, name_run, reload_for
from apps.execution.transitions import lease_from, transition
from apps.nodes.logs import log
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.nodes.nesting import add_type
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, Status
from apps.tenants.errors import Refused
from apps.workflows.agents import require_agent
from apps.workflows.models import RUNS_ELSEWHERE, Version
from apps.workflows.streams import explain_moved

MAX_LISTED = 200
RESTARTED_FIELDS = (*resuming.OUTCOME_FIELDS, "restarts", "own_restarts", "attended_until")


def restart_run(
    *, member: Member, run: Run, node: Node | None = None, newest: bool = False, foreground: bool = False
) -> Run:
    """Go on from the run's failures. With `node`, that node and all that needs it run again as well."""
    member.require(Action.RUN, run)
    with transition() as now:
        run = Run.objects.get(pk=run.pk)
        chosen = run.nodes.restrict(member).filter(pk=node.pk).first() if node else None
        if node and not chosen:
            raise Refused("That node is not part of this run.")
        if reason := explain_no_restart(member, run, chosen):
            raise Refused(reason)
        for version in Version.objects.filter(
            pk__in=[
                run.version_id,
                *set(
                    run.nodes.filter(is_current=True).order_by().values_list("version", flat=True).distinct()
                ),
            ]
        ):
            if reason := explain_moved(version, newest=newest):
                raise Refused(reason)
        if chosen:
            _undo_success(run, chosen)
        if newest:
            _move_to_newest(member, run)
        require_agent(run.tenant_id, run.agent)
        run.status, run.finished_at, run.duration = (
            Status.RUNNING if run.started_at else Status.QUEUED,
            None,
            None,
        )
        run.error_step = run.error_code = run.error = run.trace = run.warning = ""
        run.restarts, run.own_restarts = run.restarts + 1, 0
        run.attended_until = lease_from(now) if foreground else None
        run.save(update_fields=RESTARTED_FIELDS)
        RunChange.objects.create(run_id=run.pk)
        DoubtedRun.objects.filter(run=run).delete()
        origin = chosen.path if chosen else "its failures"
        audit.record(member, "run.restart", run, origin=origin, version=str(run.version))
        told = "a step of a nested workflow" if chosen and chosen.nested_types else origin
        log(run.pk, None, f"{member} restarted the run from {told}, with {run.version}.")
        advance(run, now, [None, *resuming.resume(run, None, is_automatic=False)])
    return run


def explain_no_restart(member: Member, run: Run, node: Node | None = None) -> str:
    if not member.may(Action.RUN, run.type_id):
        return f"Your role may not run {run.type_id} workflows."
    if node and not member.may_all(Action.RUN, node.nested_types):
        return "Your role may not run the nested workflow that this step is part of."
    if run.is_external or (node and node.kind == Kind.EXTERNAL):
        return RUNS_ELSEWHERE
    if run.is_active:
        return "This run is still active."
    if run.workflow.archived_at:
        return "Its workflow is archived. Restore it first."
    if run.scope == Scope.SCHEMA:
        return "A schema change runs once, and is never restarted."
    if run.scope == Scope.RESET:
        return "A reset is not restarted. Ask for it again."
    if run.scope == Scope.UNDO:
        return "An undo is not restarted. Ask for it again."
    if run.undone_in:
        return "This run has been undone. Use Run Now."
    undos = run.workflow.runs.filter(scope=Scope.UNDO, pk__gt=run.pk)
    if undos.active().exists():
        return "A run of this workflow is being undone. Wait for that."
    if undos.filter(error_code=OUTCOME_UNKNOWN, chores__0__undo__run=run.pk).exists():
        return "This run may have been undone. Use Run Now."
    if run.version_id is None or run.status in (Status.SKIPPED, Status.NO_WORK):
        return "This run had nothing to do. Use Run Now."
    if run.window and not member.may(Action.RESET, run.type_id):
        return "It ran over a range, which needs the permission reset."
    if node is None and run.status not in resuming.UNFINISHED:
        return "Nothing failed in this run. Choose a step to run again from there."
    if node and not node.is_current:
        return "A later attempt has taken this one's place. Choose that."
    if node and node.is_blocked:
        return "This step never ran. Restart from the failures, and it follows."
    # The rows that its finished steps wrote may be gone, and their watermarks with them.
    if (
        reset := run.workflow.runs.filter(scope=Scope.RESET, pk__gt=run.pk)
        .exclude(status=Status.CANCELLED)
        .first()
    ):
        return f"The workflow has been reset since, by {name_run(member, reset)}. Use Run Now."
    return "" if node else explain_doubt(run)


def list_redone(run: Run, node: Node | None = None) -> list[Node]:
    """The nodes that a restart would run again: the failures and, with `node`, it and what needs it."""
    current = run.nodes.filter(is_current=True)
    redone = list(
        current.filter(status__in=resuming.UNFINISHED, is_excused=False).exclude(
            kind__in=CONTAINERS, has_begun=True
        )[:MAX_LISTED]
    )
    if node:
        redone.append(node)
        for one in [*run.nodes.filter(pk__in=node.ancestors), node]:
            redone += _find_dependents(run, one).filter(is_blocked=False)
    return list(dict.fromkeys(redone))


def _undo_success(run: Run, chosen: Node) -> None:
    """Make a node, what depends on it and the nodes above it look unfinished, so that resuming finds them."""
    above = run.nodes.filter(pk__in=chosen.ancestors)
    for node in [*above, chosen]:
        for dependent in _find_dependents(run, node):
            resuming.retire(dependent)
    above.update(status=Status.CANCELLED)
    if chosen.iteration:
        Node.objects.filter(pk=chosen.pk).update(awaits_redo=True, has_begun=False)
    else:
        resuming.retire(chosen)


def _find_dependents(run: Run, node: Node) -> QuerySet[Node]:
    if node.iteration or node.kind == Kind.HANDLER:
        return run.nodes.none()
    flow = node.definition.outline.places[node.step].chain[-1][0]
    later = flow.find_downstream(node.step)
    names = {*later, *map(name_handler, [node.step, *later])}
    return run.nodes.filter(parent=node.parent_id, is_current=True, step__in=names)


def _move_to_newest(member: Member, run: Run) -> None:
    """Keep the nodes whose steps still stand where they stood, and retire the others."""
    if run.chores:
        raise Refused("This run has no definition of its own to replace. Start it again.")
    workflow = reload_for(member, Action.RUN, run.workflow)
    kept = {name: value for name, value in run.parameters.items() if name in workflow.definition.parameters}
    if workflow.type_id != run.type_id:
        # What was nested in it keeps the type that the run now leaves.
        nested = run.nodes.filter(context__has_key="parameters")
        nested.update(nested_types=Concat("nested_types", Value(f"{run.type_id} "), output_field=TextField()))
    run.version, run.type_id, run.parameters = (
        workflow.version,
        workflow.type_id,
        check_parameters(workflow, kept),
    )
    run.agent = workflow.definition.agent or DEFAULT_AGENT
    run.save(update_fields=["version", "type", "parameters", "agent"])
    current = run.nodes.filter(is_current=True)
    # Finished nodes keep the version that they ran with. Parents move on, since they may get more children.
    going_on = current.filter(kind__in=CONTAINERS, has_begun=True, status__in=resuming.UNFINISHED).in_bulk()
    for scope in [None, *(going_on[pk] for pk in sorted(going_on))]:
        if scope and not current.filter(pk=scope.pk).exists():
            continue
        if scope:
            _update_scope(scope)
        if scope is None or scope.kind != Kind.LOOP:
            _retire_misfits(run, scope, going_on)


def _update_scope(scope: Node) -> None:
    assert scope.version is not None
    scope.version = scope.version.workflow.version
    if scope.is_nested and (parent := scope.parent):
        add_type(scope, scope.definition.type)
        scope.context = {
            **scope.context,
            "parameters": parent.context["call" if parent.callee else "parameters"],
        }
    if scope.callee:
        scope.callee = scope.callee.workflow.version
        try:
            scope.context = {**scope.context, "call": find_callee(scope)[1]}
        except StepError as error:
            hidden = "A nested workflow can no longer be started. Restart with the run's own version."
            raise Refused(hidden if scope.nested_types else error.message) from None
    scope.save(update_fields=["version", "callee", "context", "nested_types"])


def _retire_misfits(run: Run, scope: Node | None, going_on: Container[int]) -> None:
    definition = scope.inner_definition if scope else run.definition
    flow = definition.outline.flows[scope.step if scope and not scope.callee else ""]
    for node in run.nodes.filter(parent=scope, is_current=True, is_blocked=False):
        if node.step not in flow.needs and node.step not in flow.handlers:
            resuming.retire(node)
        elif node.kind != Kind.HANDLER and node.pk in going_on:
            _check_same_shape(node, definition.steps_by_id[node.step])


def _check_same_shape(node: Node, new: Step) -> None:
    """Starting such a node afresh would repeat the part of it that succeeded."""
    shapes = [
        (step.kind, step.for_each and step.for_each.name, step.workflow and step.workflow.name)
        for step in (node.spec, new)
    ]
    if shapes[0] != shapes[1]:
        name = "A step of a nested workflow" if node.nested_types else f"The step {node.step}"
        raise Refused(
            f"{name} has partly run, and is another kind of step in the newest version. "
            "Restart with the run's own version, or use Run Now."
        )
