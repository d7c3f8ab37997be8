"""Change a column of a table that a workflow writes."""

from apps.connections.models import Connection
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.errors import Invalid, Refused
from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.placeholders import PLACEHOLDER, dump
from apps.engine.definition.system_steps import dump_system_step
from apps.engine.worker import handlers
from apps.execution.actions.start import launch, reload_for
from apps.execution.worker.rpc import ask
from apps.locks.models import Lock
from apps.locks.services import digest_key
from apps.locks.waits import describe_holder
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow
from apps.workflows.targets import list_written


class TableBusy(Refused):
    """Another run has locked the table. Pass `when_free` to queue the change behind that run."""


@retry_on_deadlock
def alter_table(
    *, member: Member, workflow: Workflow, change: AlterSpec, when_free: bool = False, confirmation: str = ""
) -> Run:
    workflow = reload_for(member, Action.EDIT, workflow)
    if (change.connection, change.table) not in list_tables(workflow):
        raise Invalid(f"{workflow} does not write {change.table} in {change.connection}.")
    connection = Connection.objects.restrict(member, Action.EDIT).filter(name=change.connection).first()
    if connection is None:
        member.deny(f"using the connection {change.connection}")
    agent = workflow.agent
    keys = [] if when_free else ask(member, connection, handlers.find_locks, agent=agent, change=change)
    with lock_tenant(member.tenant_id) as now:
        check_confirmation(confirmation, fingerprint_workflow(workflow))
        queue = Lock.objects.filter(key__in=map(digest_key, keys)).exclude(state=Lock.State.UNSETTLED)
        # A stream's poll soon ends, and the change then gets the lock before the next one.
        if ahead := queue.exclude(node__run__is_routine=True).first():
            raise TableBusy(f"{change.table} is busy: {describe_holder(member, ahead)}.")
        audit.record(member, "table.alter", f"{change.connection}: {change.table}", change=dump(change))
        system_steps = [dump_system_step("change", "alter", change)]
        return launch(member, workflow, now, foreground=False, scope=Scope.SCHEMA, system_steps=system_steps)


def list_tables(workflow: Workflow) -> list[tuple[str, str]]:
    """Return the (connection, table) pairs that the workflow writes, except names with placeholders."""
    return list(dict.fromkeys(pair for pair in list_written(workflow) if not PLACEHOLDER.search(pair[1])))
