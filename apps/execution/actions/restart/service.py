"""The Restart action: when it is allowed, and how it reopens a run."""

from datetime import datetime

from django.db.models import Q, QuerySet

from apps.core.db.locks import lock_tenant
from apps.core.errors import Refused
from apps.engine.definition.dependencies import name_handler
from apps.engine.errors import StepError
from apps.execution.actions.registry import RunAction, fingerprint_run
from apps.execution.actions.restart.restored import explain_restore_risk
from apps.execution.actions.restart.version import move_to_newest
from apps.execution.actions.start import name_run
from apps.execution.actions.verify import verify_after
from apps.execution.backfills.overlap import explain_day_taken
from apps.execution.models import DoubtedRun
from apps.execution.orchestration import retry
from apps.execution.orchestration.advance import advance, start_followers
from apps.execution.orchestration.create_nodes import check_callee
from apps.execution.outbox import publish_recount
from apps.execution.worker.claims import lease_from
from apps.nodes.logs import log
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, SUCCEEDED, Status
from apps.workflows.agents import require_agent
from apps.workflows.confirmations import fingerprint, fingerprint_workflow
from apps.workflows.models import RUNS_ELSEWHERE, Version
from apps.workflows.streams import explain_unsafe_restart

MAX_LISTED = 200
RESTARTED_FIELDS = (*retry.OUTCOME_FIELDS, "restarts", "own_restarts", "attended_until", "found_no_work")


def explain_no_restart(member: Member, run: Run, node: Node | None = None) -> str:
    if node and not member.may_all(Action.RUN, node.nested_types):
        return "Your role may not run the nested workflow that this step is part of."
    if run.is_external:
        return RUNS_ELSEWHERE
    if node and node.kind == Kind.EXTERNAL:
        return "This is part of what a step's program did. Restart that step."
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
    if undos.filter(error_code=OUTCOME_UNKNOWN, system_steps__0__undo__run=run.pk).exists():
        return "This run may have been undone. Use Run Now."
    if run.version_id is None or run.status in (Status.SKIPPED, Status.NO_WORK):
        return "This run had nothing to do. Use Run Now."
    if run.window and not member.may(Action.RESET, run.type_id):
        return "It ran over a range, which needs the permission reset."
    if node is None and run.status not in retry.UNFINISHED:
        return "Nothing failed in this run. Choose a step to run again from there."
    if node and not node.is_current:
        return "A later attempt has taken this one's place. Choose that."
    if node and node.is_blocked and not explain_restore_risk(run):
        return "This step never ran. Restart from the failures, and it follows."
    # The rows that its finished steps wrote may be gone, and their watermarks with them.
    if reset := _find_later_reset(run):
        return f"The workflow has been reset since, by {name_run(member, reset)}. Use Run Now."
    return "" if node else explain_restore_risk(run)


def fingerprint_restart(run: Run) -> str:
    """Include whether a later run succeeded, since the dialog then warns that work may be done twice."""
    later = run.workflow.runs.filter(
        pk__gt=run.pk, scope=Scope.WORKFLOW, status__in=SUCCEEDED, undone_at=None, parameters=run.parameters
    )
    return fingerprint(fingerprint_run(run), fingerprint_workflow(run.workflow), later.exists())


RESTART = RunAction(
    name="restart",
    label="Restart",
    done="Restarted",
    icon="replay",
    order=10,
    permission=Action.RUN,
    explain_state=explain_no_restart,
    explanation="What did not succeed runs again, followed by the steps that it held up. "
    "Finished steps stay as they are.",
    bulk_explanation="What did not succeed runs again. Finished steps stay.",
    fingerprint=fingerprint_restart,
)


@RESTART.register
def restart_run(
    *,
    member: Member,
    run: Run,
    node: Node | None = None,
    newest: bool = False,
    foreground: bool = False,
    confirmation: str = "",
) -> Run:
    """Resume the run from its failures. With `node`, that node and its dependents run again as well."""
    with lock_tenant(member.tenant_id) as now:
        run = Run.objects.select_related("tenant").get(pk=run.pk)
        run.tenant.require_active()
        chosen = run.nodes.restrict(member).filter(pk=node.pk).first() if node else None
        if node and not chosen:
            raise Refused("That node is not part of this run.")
        RESTART.check(member, run, confirmation, node=chosen)
        _check_date(run)
        _check_routes(run, newest=newest)
        if run.found_no_work:
            # The steps after a check may rely on those that were left out before it.
            for step in _find_top_steps(run):
                retry.retire(step)
        elif chosen:
            _mark_for_rerun(run, chosen)
        if newest:
            move_to_newest(member, run)
        require_agent(run.tenant_id, run.agent)
        _check_callees(run)
        origin = "its start" if run.found_no_work else chosen.path if chosen else "its failures"
        start_followers(run.tenant_id, now)
        _reopen_run(run, now, lease_from(now) if foreground else None)
        audit.record(member, "run.restart", run, origin=origin, version=str(run.version))
        shown = "a step of a nested workflow" if chosen and chosen.nested_types else origin
        log(run.pk, None, f"{member} restarted the run from {shown}, with {run.version}.")
        advance(run, now, [None, *retry.resume(run, None, now, is_automatic=False)])
        if not foreground:
            verify_after(member=member, run=run)
    return run


def list_redone(run: Run, node: Node | None = None) -> list[Node]:
    """Return the nodes that a restart would run again: the failures, and `node` with its dependents."""
    if run.found_no_work:
        return list(_find_top_steps(run).exclude(kind=Kind.HANDLER)[:MAX_LISTED])
    current = run.nodes.filter(is_current=True)
    redone = list(
        current.filter(status__in=retry.UNFINISHED, is_excused=False).exclude(
            kind__in=CONTAINERS, has_begun=True
        )[:MAX_LISTED]
    )
    if node:
        redone.append(node)
        for one in [*run.nodes.filter(pk__in=node.ancestors), node]:
            redone += _find_dependents(run, one).filter(is_blocked=False)
    return list(dict.fromkeys(redone))


def _find_top_steps(run: Run) -> QuerySet[Node]:
    return run.nodes.filter(parent=None, is_current=True, is_blocked=False)


def _find_later_reset(run: Run) -> Run | None:
    """Return a later reset that took effect or still may. With a step per connection, it can end halfway."""
    took_effect = ~Q(status__in=[Status.CANCELLED, Status.FAILED]) | Q(
        nodes__status__in=[*SUCCEEDED, Status.ERROR]
    )
    return run.workflow.runs.filter(took_effect, scope=Scope.RESET, pk__gt=run.pk).first()


def _check_date(run: Run) -> None:
    is_a_day = run.backfill_id is not None
    if run.is_whole and (
        reason := explain_day_taken(run.workflow_id, run.for_date, run.work_key, by_any_run=is_a_day)
    ):
        raise Refused(reason)


def _check_routes(run: Run, *, newest: bool) -> None:
    used = run.nodes.filter(is_current=True).order_by().values_list("version", flat=True).distinct()
    for version in Version.objects.filter(pk__in=[run.version_id, *used]):
        if reason := explain_unsafe_restart(version, newest=newest):
            raise Refused(reason)


def _check_callees(run: Run) -> None:
    """Repeat the start checks for each nested workflow that resumes, since resuming skips them."""
    calls = run.nodes.filter(is_current=True, kind=Kind.WORKFLOW, status__in=retry.UNFINISHED)
    for node in retry.pick_one_of_each_step(calls.exclude(callee=None)):
        assert node.callee is not None
        try:
            check_callee(node, node.callee)
        except StepError as error:
            raise Refused(error.message) from None


def _reopen_run(run: Run, now: datetime, attended_until: datetime | None) -> None:
    run.mark_resumed(Status.RUNNING if run.started_at else Status.QUEUED, now)
    run.error_step = run.error_code = run.error = run.trace = run.warning = ""
    run.restarts, run.own_restarts, run.attended_until = run.restarts + 1, 0, attended_until
    run.found_no_work = False
    run.save(update_fields=RESTARTED_FIELDS)
    # Its followers started when the run first ended, and would pause halfway to wait for it again.
    run.followers.update(follows=None)
    publish_recount(run.pk)
    DoubtedRun.objects.filter(run=run).delete()


def _mark_for_rerun(run: Run, chosen: Node) -> None:
    """Mark a node, its dependents and its ancestors as unfinished, so that `retry.resume` finds them."""
    above = run.nodes.filter(pk__in=chosen.ancestors)
    for node in [*above, chosen]:
        for dependent in _find_dependents(run, node):
            retry.retire(dependent)
    above.update(status=Status.CANCELLED)
    if chosen.iteration:
        Node.objects.filter(pk=chosen.pk).update(awaits_redo=True, has_begun=False)
    else:
        retry.retire(chosen)


def _find_dependents(run: Run, node: Node) -> QuerySet[Node]:
    if node.iteration or node.kind == Kind.HANDLER:
        return run.nodes.none()
    flow = node.definition.outline.places[node.step].chain[-1][0]
    later = flow.find_downstream(node.step)
    names = {*later, *map(name_handler, [node.step, *later])}
    return run.nodes.filter(parent=node.parent_id, is_current=True, step__in=names)
