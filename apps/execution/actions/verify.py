"""Verify compares a workflow's targets with their sources. Repair loads the differences."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Refused
from apps.engine.definition.placeholders import fill
from apps.engine.definition.replicate import ITEM
from apps.execution.actions.registry import RunAction, fingerprint_run
from apps.execution.actions.start import check_parameters, choose_steps, launch, name_run, reload_for
from apps.execution.orchestration.same_work import uses_date
from apps.execution.orchestration.variables import find_parameters, gather_variables
from apps.nodes.models import Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import SUCCEEDED, Status
from apps.workflows.confirmations import fingerprint, fingerprint_workflow
from apps.workflows.models import RUNS_ELSEWHERE, Workflow
from apps.workflows.nested import list_nested
from apps.workflows.validity import get_valid_definition


def explain_nothing_to_verify(workflow: Workflow, steps: Sequence[str] | None = None) -> str:
    """Return why none of the steps, by default all of the workflow's, can be verified, or ""."""
    if workflow.is_external:
        return RUNS_ELSEWHERE
    if (definition := get_valid_definition(workflow)) is None:
        return "Its definition is no longer valid. Fix it in the editor."
    plan, chosen = definition.verify_plan, set(steps or definition.steps_by_id)
    if not chosen.isdisjoint(plan.copies):
        return ""
    if not chosen.isdisjoint(plan.calls) and any(
        nested.definition.verify_plan.copies for nested in list_nested(workflow)
    ):
        return ""
    for step, reason in plan.refused.items():
        if step in chosen:
            return f"The step {step} cannot be verified. {reason}"
    return "There is nothing to verify: no step replicates, merges or replaces from a database."


@retry_on_deadlock
def start_verify(
    *,
    member: Member,
    workflow: Workflow,
    repair: bool = False,
    parameters: Mapping[str, object] | None = None,
    first_step: str | None = None,
    last_step: str | None = None,
    tables: Sequence[str] = (),
    for_date: date | None = None,
    foreground: bool = False,
    **origin: Any,
) -> Run:
    """Queue a verify run or, with `repair`, a repair. `tables` are names of target tables.

    A repair is followed by a verify run. In the foreground, the caller starts that with `verify_repair`.
    """
    with lock_tenant(member.tenant_id) as now:
        workflow = reload_for(member, Action.RUN, workflow)
        steps = None
        if first_step or last_step:
            steps = choose_steps(workflow.definition, first_step or "", last_step)
        if reason := explain_nothing_to_verify(workflow, steps):
            raise Refused(reason)
        values = check_parameters(workflow, parameters)
        if day := for_date or _find_loaded_date(workflow):
            origin["for_date"] = day
        run = launch(
            member,
            workflow,
            now,
            foreground=foreground,
            scope=Scope.REPAIR if repair else Scope.VERIFY,
            parameters=values,
            only_steps=steps,
            only_tables=sorted(set(tables)) or None,
            **origin,
        )
        if repair and not foreground:
            verify_repair(member=member, repair=run)
        return run


def verify_after(*, member: Member, run: Run, foreground: bool = False) -> Run | None:
    """Queue a verify run if the run is a repair, or undoes one, and the member may start it."""
    repair: Run | None = run
    if run.scope == Scope.UNDO:
        repair = Run.objects.filter(pk=run.system_steps[0]["undo"]["run"]).first()
    if repair is None or repair.scope != Scope.REPAIR or not member.may(Action.RUN, run.workflow.type_id):
        return None
    return verify_repair(member=member, repair=repair, after=run, foreground=foreground)


def verify_repair(*, member: Member, repair: Run, after: Run | None = None, foreground: bool = False) -> Run:
    """Queue the verify run that checks a repair's tables, once the repair, or `after`, has ended."""
    after = after or repair
    with lock_tenant(member.tenant_id) as now:
        return launch(
            member,
            reload_for(member, Action.RUN, repair.workflow),
            now,
            foreground=foreground,
            scope=Scope.VERIFY,
            follows_id=after.pk,
            caused_by=after,
            **{
                name: getattr(repair, name)
                for name in ("parameters", "only_steps", "only_tables", "for_date")
            },
        )


def find_last_copy(member: Member, identity: str) -> Node | None:
    """Return the last copy that loaded a table, of those that the member may see."""
    copies = Node.objects.restrict(member).filter(table_loads__identity=identity, kind="copy")
    copies = copies.exclude(version=None)  # A reload of rejected rows has no loop item of its own.
    return copies.filter(status__in=SUCCEEDED, error_code="").order_by("-pk").first()


def explain_no_table_verify(member: Member, load: Node | None) -> str:
    """Return why the table that `find_last_copy` found this node for cannot be verified, or ""."""
    if load is None:
        return "No copy into this table is on record. Use Verify on the page of its workflow."
    workflow = load.workflow
    if denial := member.explain_denial(Action.RUN, workflow.type_id):
        return denial
    definition = get_valid_definition(workflow)
    if definition and (load.step not in definition.steps_by_id or not get_valid_definition(load)):
        return "The step that loaded it has changed. Use Verify on the page of its workflow."
    return explain_nothing_to_verify(workflow, [load.step])


def verify_table(*, member: Member, identity: str) -> Run:
    """Queue a verify run of one table, by the step that loaded it last and with that load's parameters."""
    if load := find_last_copy(member, identity):
        member.require(Action.RUN, load.workflow)
    if reason := explain_no_table_verify(member, load):
        raise Refused(reason)
    assert load is not None
    variables, declared = gather_variables(load), load.workflow.definition.parameters
    if copy := load.spec.copy_:
        table = fill({"table": copy.target.table}, variables)["table"]
    else:
        table = variables[ITEM]["target"]
    return start_verify(
        member=member,
        workflow=load.workflow,
        parameters={name: value for name, value in find_parameters(load).items() if name in declared},
        first_step=load.step,
        tables=[table],
        for_date=load.run.for_date,
    )


def _find_loaded_date(workflow: Workflow) -> date | None:
    """Return the day of the last load, if the workflow reads its date. Today may not be loaded yet."""
    loads = workflow.runs.whole().filter(status__in=SUCCEEDED, undone_at=None)
    return loads.values_list("for_date", flat=True).first() if uses_date(workflow.version) else None


def explain_no_repair(member: Member, run: Run) -> str:
    if run.scope != Scope.VERIFY:
        return "Only what a verify run found can be repaired."
    if run.is_active:
        return "This run is still active."
    if run.workflow.archived_at:
        return "Its workflow is archived. Restore it first."
    if denial := member.explain_denial(Action.RUN, run.workflow.type_id):
        return denial
    if not run.verifications.differing().exists():
        return "This run found no differences."
    if not run.verifications.outstanding().exists():
        return "Its tables have been verified again since. Repair from that run, if they still differ."
    if active := run.workflow.runs.active().filter(scope=Scope.REPAIR).first():
        return f"A repair is already active, in {name_run(member, active)}."
    return ""


REPAIR = RunAction(
    name="repair",
    label="Repair",
    done="Repaired",
    icon="build",
    order=20,
    permission=Action.RUN,
    explain_state=explain_no_repair,
    explanation="The tables that differ are compared with their source again, and the differences are "
    "loaded: missing rows are added, different rows are overwritten, and extra rows are deleted. "
    "Then they are verified. In PostgreSQL and SQLite, Undo takes a repair back.",
    applies_to=lambda run: run.scope == Scope.VERIFY and run.status != Status.SUCCESS,
    fingerprint=lambda run: fingerprint(fingerprint_run(run), fingerprint_workflow(run.workflow)),
)


@REPAIR.register
def repair_differences(*, member: Member, run: Run, foreground: bool = False, confirmation: str = "") -> Run:
    """Queue a repair of the tables in which a verify run found differences."""
    with lock_tenant(member.tenant_id) as now:
        run = Run.objects.get(pk=run.pk)
        REPAIR.check(member, run, confirmation)
        workflow = reload_for(member, Action.RUN, run.workflow)
        if reason := explain_nothing_to_verify(workflow, run.only_steps):
            raise Refused(reason)
        declared = workflow.definition.parameters
        given = {name: value for name, value in run.parameters.items() if name in declared}
        repair = launch(
            member,
            workflow,
            now,
            foreground=foreground,
            scope=Scope.REPAIR,
            parameters=check_parameters(workflow, given),
            only_steps=run.only_steps,
            only_tables=sorted(set(run.verifications.outstanding().values_list("table", flat=True))),
            for_date=run.for_date,
            caused_by=run,
        )
        if not foreground:
            verify_repair(member=member, repair=repair)
        return repair
