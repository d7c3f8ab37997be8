"""Find which target names are in use, and suggest unused ones."""

from collections import defaultdict
from collections.abc import Iterator

from apps.connections.models import Connection
from apps.engine.free_names import fold_target
from apps.engine.worker import handlers
from apps.engine.worker.requests import MALFORMED
from apps.execution.worker.rpc import Unanswered, ask
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.targets import list_written
from apps.workflows.validity import get_valid_definition


def find_writers(member: Member, connection: Connection) -> dict[str, list[str]]:
    """Return the workflows that write each target of a connection, by folded name, even if never run."""
    connections = Connection.objects.filter(tenant=member.tenant_id)
    alike = {one.name for one in connections if one.location == connection.location}
    visible = set(Workflow.objects.restrict(member, Action.VIEW_OBJECTS).values_list("pk", flat=True))
    writers = defaultdict(list)
    for workflow in Workflow.objects.filter(tenant=member.tenant_id).select_related("version"):
        for name in {fold_target(name) for into, name in _list_targets(workflow) if into in alike}:
            writers[name].append(workflow.name if workflow.pk in visible else "hidden from you")
    return dict(writers)


def _list_targets(workflow: Workflow) -> Iterator[tuple[str, str]]:
    yield from list_written(workflow)
    if definition := get_valid_definition(workflow):
        targets = (copy.target for copy in definition.copies.values())
        yield from ((target.connection, target.path) for target in targets if target.path)


def find_free(
    member: Member, connection: Connection, wanted: list[str], avoid: set[str], ending: str, agent: str
) -> list[str]:
    """Have a worker choose an unused name for each in `wanted`. `ending` is the file extension, if any."""
    member.require(Action.EDIT, connection)
    free = ask(
        member, connection, handlers.find_free, agent=agent, wanted=wanted, avoid=sorted(avoid), ending=ending
    )
    if len(free) != len(wanted):
        raise Unanswered(MALFORMED)
    return free
