"""Test a definition before it is saved."""

from collections.abc import Mapping

from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.execution.actions.start import check_parameters, launch, reload_for
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.workflows.models import Workflow
from apps.workflows.services import save_draft


@retry_on_deadlock
def start_test_run(
    *,
    member: Member,
    workflow: Workflow,
    source: str,
    watermarks: str = "",
    parameters: Mapping[str, object] | None = None,
) -> Run:
    """Queue a test run of the definition in `source`. No other run ever uses that draft."""
    workflow = reload_for(member, Action.RUN, workflow)
    # Before the tenant is locked, since no run should wait for a definition to be validated.
    if workflow.version and source != workflow.version.source:
        workflow.version = save_draft(member=member, workflow=workflow, source=source, watermarks=watermarks)
        workflow.type_id = workflow.definition.type
    if not member.may(Action.RUN, workflow.type_id):
        member.deny(f"run on {workflow.type_id} workflows")
    values = check_parameters(workflow, parameters)
    with lock_tenant(member.tenant_id) as now:
        return launch(member, workflow, now, foreground=False, scope=Scope.TEST, parameters=values)
