"""Load a step's rejected rows again, once their cause has been fixed."""

from typing import Any

from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Refused
from apps.engine.definition.replicate import ITEM
from apps.engine.definition.system_steps import dump_system_step
from apps.execution.actions.start import check_parameters, choose_steps, launch, name_run, reload_for
from apps.execution.orchestration.variables import find_parameters
from apps.nodes.models import Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import ACTIVE, ENDED_WELL


@retry_on_deadlock
def reload_rejects(*, member: Member, node: Node) -> Run:
    """Queue a run that puts the rows through the step's newest version. Bad rows are rejected again."""
    member.require(Action.RUN, node)
    with lock_tenant(member.tenant_id) as now:
        workflow = reload_for(member, Action.RUN, node.workflow)
        if reason := explain_no_reload(member, node):
            raise Refused(reason)
        declared = workflow.definition.parameters
        given = {name: value for name, value in find_parameters(node).items() if name in declared}
        if node.is_table:
            # Comparing the table finds the rows, with their present values.
            steps, table = choose_steps(workflow.definition, node.step, None), node.context["items"][ITEM]
            work: dict[str, Any] = {"only_steps": steps, "only_tables": [table["target"]]}
        else:
            work = {
                "system_steps": [dump_system_step(node.step, "copy", workflow.definition.copies[node.step])]
            }
        return launch(
            member,
            workflow,
            now,
            foreground=False,
            scope=Scope.RELOAD,
            parameters=check_parameters(workflow, given),
            for_date=node.for_date,
            reloads=node.pk,
            **work,
        )


def explain_no_reload(member: Member, node: Node) -> str:
    """Return the reason to show on the disabled button, or "". The target's ledger can still refuse."""
    if not member.may_all(Action.RUN, f"{node.workflow.type_id} {node.run.type_id} {node.nested_types}"):
        return "Your role may not run this workflow."
    workflow = node.workflow
    copy = workflow.definition.copies.get(node.step)
    if node.run.undone_in:
        return "This run has been undone, so the next run reads these rows again."
    if node.status not in ENDED_WELL or node.error_code or node.run.scope == Scope.TEST:
        return "This step loaded nothing. Fix the cause and run the workflow again."
    if node.is_table:
        if node.step not in workflow.definition.replicates:
            return f"The workflow no longer has a replicate step named {node.step}."
        return "" if node.failed else "This table rejected no rows."
    if not node.reject_parts.exclude(file="").exists():
        if node.run.rejects_removed_at:
            return "Retention has removed this run's rejected rows. Load them from the source with Set Range."
        return "No rejected rows were kept for this step."
    if copy is None:
        return f"The workflow no longer has a copy step named {node.step}."
    if copy.target.mode == "replace":
        return "This step replaces its target. Fix the cause and run the workflow again."
    reloads = workflow.runs.filter(reloads=node.pk, status__in=[*ACTIVE, *ENDED_WELL], undone_at=None)
    if earlier := reloads.first():
        return f"{name_run(member, earlier).capitalize()} has already reloaded these rows."
    return ""
