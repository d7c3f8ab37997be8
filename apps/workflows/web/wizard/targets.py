"""Find which target names are in use, and suggest unused ones."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

from apps.connections.models import Connection
from apps.engine.endpoints import Endpoint
from apps.engine.monitor import Monitor
from apps.execution.worker.rpc import ask
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.targets import list_written
from apps.workflows.validity import get_valid_definition

MAX_STEM = 58  # leaves room for a number, within PostgreSQL's 63 bytes


def fold_target(name: str) -> str:
    """Normalise a target's name for comparison. Names that may mean one target come out equal."""
    return posixpath.normpath(name.casefold().replace('"', "")).removeprefix("public.").removeprefix("main.")


def list_candidates(name: str) -> Iterator[str]:
    """Yield the name, then the name with _2, _3 and so on. The number goes before a closing quote."""
    yield name
    stem, quote = (name[:-1], '"') if name.endswith('"') else (name[:MAX_STEM], "")
    yield from (f"{stem}_{number}{quote}" for number in count(2))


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
    member: Member, connection: Connection, wanted: list[str], avoid: set[str], ending: str
) -> list[str]:
    """Have a worker choose an unused name for each in `wanted`. `ending` is the file extension, if any."""
    member.require(Action.EDIT, connection)
    return list(ask(member, connection, _find_free, wanted=wanted, avoid=sorted(avoid), ending=ending))


def choose_free(
    wanted: list[str], avoid: set[str], ending: str, is_taken: Callable[[str], bool] = lambda name: False
) -> list[str]:
    chosen, avoid = [], set(avoid)
    for name in wanted:
        unclaimed = (one for one in list_candidates(name) if fold_target(one + ending) not in avoid)
        chosen.append(next(one for one in unclaimed if not is_taken(one)))
        avoid.add(fold_target(chosen[-1] + ending))
    return chosen


def _find_free(
    endpoint: Endpoint, monitor: Monitor, wanted: list[str], avoid: list[str], ending: str
) -> list[str]:
    from apps.engine.connectors import connect
    from apps.engine.connectors.database import Database

    with connect(endpoint, monitor) as target:
        target.set_read_only()
        there = target.list_sources()
        if not there or not isinstance(target, Database):
            return choose_free(wanted, {*avoid, *map(fold_target, there)}, ending)

        def has_rows(name: str) -> bool:
            """Count an empty table as unused, since it was most likely created for this load."""
            table = target.locate(name)
            return target.has_table(table) and target.has_rows(table)

        return choose_free(wanted, set(avoid), ending, has_rows)
